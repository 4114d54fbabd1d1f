//! Who runs what. A contestant or a scenario is added here, and nowhere else in the runner.
//!
//! Counts are sized so that a run takes a second or less on two cores.

use contest::{Job, Work};

use crate::peer::{Peer, Program};
use crate::scenario::Scenario;
use crate::scenario::Server::{Classic, Quorum, Scripted};

const LAPIN: Peer = cargo("lapin", "peer-lapin");
const AMQPRS: Peer = cargo("amqprs", "peer-amqprs");
const RUSTSTREAM: Peer = cargo("ruststream", "peer-ruststream");
const SHOVE: Peer = cargo("shove", "peer-shove");
const SPRING: Peer = spring("spring", &[]);
/// A JVM sizes its heap by the machine; this shows how much of that Spring needs.
const SPRING_SMALL: Peer = spring("spring-small-heap", &["-Xmx32m", "-XX:+UseSerialGC"]);

const fn cargo(name: &'static str, package: &'static str) -> Peer {
    Peer { name, program: Program::Cargo(package) }
}

const fn spring(name: &'static str, options: &'static [&'static str]) -> Peer {
    Peer { name, program: Program::Java { folder: "peers/spring", options } }
}

/// Against the peers. These run by default.
#[rustfmt::skip]
pub fn comparisons() -> Vec<Scenario> {
    let job = Job::default;
    let drain = |name, server, fast, slow| {
        Scenario::new(name, "An empty listener", server, job())
            .with(LAPIN,      "ack-64th",   fast)
            .with(LAPIN,      "ack-each",   slow)
            .with(AMQPRS,     "ack-64th",   fast)
            .with(SPRING,     "default",    fast / 2)
            .with(SPRING,     "batch",      fast)
            .with(SPRING,     "direct",     fast)
            .with(RUSTSTREAM, "default",    slow)
            .with(RUSTSTREAM, "workers",    fast / 2)
            .with(SHOVE,      "concurrent", slow)
            .with(SHOVE,      "batch",      fast)
    };
    let send = |name, server, count| {
        Scenario::new(name, "Confirmed sends, 256 at a time", server, Job { work: Work::Send, concurrency: 256, ..job() })
            .with(LAPIN,  "pipeline",    count)
            .with(SPRING, "default",     count / 3)
            .with(SPRING, "one-channel", count)
    };
    let request = Job { work: Work::Request, concurrency: 64, ..job() };
    let keyed = Job { work: Work::Keyed, concurrency: 256, wait_ms: 10, properties: true, ..job() };
    let retry = Job { work: Work::Retry, wait_ms: 1_000, ..job() };
    let latency = Job { work: Work::Latency, ..job() };
    vec![
        drain("classic",      Classic,   40_000, 15_000),
        drain("quorum",       Quorum,    30_000, 15_000),
        drain("client-bound", Scripted, 250_000, 25_000),
        send("send",              Classic,   30_000),
        send("send-client-bound", Scripted, 100_000),
        Scenario::new("request", "Request and reply, 64 callers", Classic, request)
            .with(SPRING, "default", 7_500),
        Scenario::new("keyed", "A 10 ms listener, 256 in flight, ordered over 1,000 keys", Classic, keyed),
        Scenario::new("retry", "1% of messages fail once and retry after 1 s", Classic, retry)
            .with(SPRING, "default", 500),
        Scenario::new("latency", "Latency at 1,000 messages a second", Classic, latency)
            .with(LAPIN,      "ack-each", 2_000)
            .with(SPRING,     "default",  2_000)
            .with(RUSTSTREAM, "default",  2_000),
        Scenario::new("memory-100k", "Memory over 100,000 messages", Scripted, job())
            .with(LAPIN,        "ack-64th", 100_000)
            .with(SPRING,       "default",  100_000)
            .with(SPRING_SMALL, "default",  100_000),
        Scenario::new("memory-1m", "Memory over 1,000,000 messages", Scripted, job())
            .with(LAPIN,  "ack-64th", 1_000_000)
            .with(SPRING, "default",  1_000_000),
    ]
}

/// The library's other interfaces and other shapes of message, each beside a floor. These run when
/// named, or all together as `wide`. An interface is a variant, entered where its messages suit it.
#[rustfmt::skip]
pub fn wide() -> Vec<Scenario> {
    let job = Job::default;
    let json = Job { json: true, properties: true, ..job() };
    vec![
        Scenario::new("interfaces", "JSON bodies with properties", Scripted, json.clone())
            .with(LAPIN, "ack-64th", 100_000),
        Scenario::new("interfaces-classic", "JSON bodies with properties", Classic, json)
            .with(LAPIN, "ack-64th", 20_000),
        Scenario::new("body-16b", "Bodies of 16 bytes", Scripted, Job { body_size: 16, ..job() })
            .with(LAPIN, "ack-64th", 200_000),
        Scenario::new("body-4kb", "Bodies of 4 KB", Scripted, Job { body_size: 4 << 10, ..job() })
            .with(LAPIN, "ack-64th", 100_000),
        Scenario::new("body-1mb", "Bodies of 1 MB", Scripted, Job { body_size: 1 << 20, ..job() })
            .with(LAPIN, "ack-64th", 1_000),
        Scenario::new("queues-100", "100 queues", Scripted, Job { queues: 100, ..job() })
            .with(LAPIN, "ack-64th", 200_000),
    ]
}
