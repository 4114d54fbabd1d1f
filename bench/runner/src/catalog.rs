//! Who runs what. A contestant or a scenario is added here, and nowhere else in the runner.
//!
//! Counts are sized so that a run takes a second or two on two cores, or a few for an outbox.

use contest::{Job, Work};

use crate::peer::{Peer, Program};
use crate::scenario::Scenario;
use crate::scenario::Server::{Classic, Far, Quorum, Scripted, Tls};

const OURS: Peer = cargo("ours", "ours");
const OURS_FULL: Peer = cargo("ours-full", "ours-full");
const SOCKET: Peer = cargo("socket", "peer-socket");
const LAPIN: Peer = cargo("lapin", "peer-lapin");
const AMQPRS: Peer = cargo("amqprs", "peer-amqprs");
const RUSTSTREAM: Peer = cargo("ruststream", "peer-ruststream");
const SHOVE: Peer = cargo("shove", "peer-shove");
const BARE: Peer = cargo("bare", "peer-bare-outbox");
const WATERMILL: Peer = Peer { name: "watermill", program: Program::Go("peers/watermill") };
/// On two cores the optimising compiler takes more than it gives in runs this short.
const MODULITH: Peer = Peer {
    name: "modulith",
    program: Program::Java {
        folder: "peers/modulith",
        options: &["-XX:+UseParallelGC", "-XX:TieredStopAtLevel=1"],
    },
};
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
    let drain = |name, title, server, job, fast, slow| {
        Scenario::new(name, title, server, job)
            .with(OURS,       "default",    fast)
            .with(OURS,       "prefetch-1000", fast)
            .with(SOCKET,     "default",    fast)
            .with(SOCKET,     "prefetch-1000", fast)
            .with(LAPIN,      "ack-64th",   fast / 2)
            .with(LAPIN,      "ack-each",   slow)
            .with(AMQPRS,     "ack-64th",   fast / 2)
            .with(SPRING,     "default",    fast / 4)
            .with(SPRING,     "batch",      fast / 2)
            .with(SPRING,     "direct",     fast / 2)
            .with(SPRING,     "direct-1000", fast / 2)
            .with(RUSTSTREAM, "default",    slow)
            .with(RUSTSTREAM, "workers",    fast / 4)
            .with(SHOVE,      "concurrent", slow)
            .with(SHOVE,      "batch",      fast / 4)
    };
    let send = |name, server, count| {
        Scenario::new(name, "Confirmed sends, 256 at a time", server, Job { work: Work::Send, concurrency: 256, ..job() })
            .with(OURS,   "default",     count)
            .with(OURS,   "send-all",    count)
            .with(LAPIN,  "pipeline",    count)
            .with(SPRING, "default",     count / 3)
            .with(SPRING, "one-channel", count)
    };
    let empty = "An empty listener";
    let request = Job { work: Work::Request, concurrency: 64, ..job() };
    let keyed = Job { work: Work::Keyed, concurrency: 256, wait_ms: 10, properties: true, ..job() };
    let retry = Job { work: Work::Retry, wait_ms: 1_000, ..job() };
    let latency = Job { work: Work::Latency, ..job() };
    vec![
        drain("classic",      empty, Classic,  job(),   120_000, 25_000),
        drain("quorum",       empty, Quorum,   job(),   120_000, 25_000),
        drain("client-bound", empty, Scripted, job(), 2_000_000, 30_000),
        drain("client-bound-properties", "An empty listener, and typical properties", Scripted, Job { properties: true, ..job() }, 1_500_000, 30_000),
        Scenario::new("far", "An empty listener with 32 calls in flight", Far, Job { concurrency: 32, ..job() })
            .with(OURS,   "default",       120_000)
            .with(OURS,   "prefetch-1000", 120_000)
            .with(OURS,   "prefetch-4000", 120_000)
            .with(SOCKET, "prefetch-4000", 120_000)
            .with(SPRING, "default",        30_000)
            .with(SPRING, "direct-1000",    90_000),
        send("send",              Classic,   60_000),
        send("send-client-bound", Scripted, 600_000),
        Scenario::new("request", "Request and reply, 64 callers", Classic, request)
            .with(OURS,   "default",   30_000)
            .with(OURS,   "transient", 30_000)
            .with(SOCKET, "confirmed", 30_000)
            .with(SPRING, "default",   20_000),
        Scenario::new("keyed", "A 10 ms listener, 256 in flight, ordered over 1,000 keys", Classic, keyed)
            .with(OURS, "default", 40_000),
        Scenario::new("retry", "1% of messages fail once and retry after 1 s", Classic, retry)
            .with(OURS,   "default", 20_000)
            .with(SPRING, "default", 500),
        Scenario::new("latency", "Latency at 1,000 messages a second", Classic, latency)
            .with(OURS,       "default",  2_000)
            .with(LAPIN,      "ack-each", 2_000)
            .with(SPRING,     "default",  2_000)
            .with(RUSTSTREAM, "default",  2_000),
        Scenario::new("memory-100k", "Memory over 100,000 messages", Scripted, job())
            .with(OURS,         "default",  100_000)
            .with(LAPIN,        "ack-64th", 100_000)
            .with(SPRING,       "default",  100_000)
            .with(SPRING_SMALL, "default",  100_000),
        Scenario::new("memory-1m", "Memory over 1,000,000 messages", Scripted, job())
            .with(OURS,   "default",  1_000_000)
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
    let ours = |scenario: Scenario, peer, variants: &[&'static str], count| {
        variants.iter().fold(scenario, |scenario, variant| scenario.with(peer, variant, count))
    };
    let shape = |name, title, job, count| {
        Scenario::new(name, title, Scripted, job).with(OURS, "default", count).with(LAPIN, "ack-64th", count)
    };
    let interfaces = [
        "json", "router", "middleware", "batch", "batch-middleware", "manual", "on-receipt", "expedite",
        "in-flight", "keyed", "blocking", "idempotent",
    ];
    let telemetry = ["no-telemetry", "metrics", "tracing", "opentelemetry"];
    let big_sends = Job { work: Work::Send, concurrency: 16, body_size: 1 << 20, ..job() };
    vec![
        ours(Scenario::new("interfaces", "JSON bodies with properties", Scripted, json.clone()), OURS, &interfaces, 500_000)
            .with(LAPIN, "ack-64th", 100_000),
        ours(Scenario::new("telemetry", "JSON bodies with properties", Scripted, json.clone()), OURS_FULL, &telemetry, 150_000),
        Scenario::new("stores", "Idempotency stores, 32 in flight", Classic, json.clone())
            .with(OURS,      "in-flight", 20_000)
            .with(OURS_FULL, "memory",    20_000)
            .with(OURS_FULL, "redis",     20_000)
            .with(OURS_FULL, "postgres",   5_000)
            .with(OURS_FULL, "sqlite",     2_500)
            .with(OURS_FULL, "postgres-batch", 20_000)
            .with(OURS_FULL, "sqlite-batch",   20_000),
        ours(Scenario::new("parking", "Parking every message, and replaying", Classic, json), OURS, &["park", "replay"], 10_000),
        Scenario::new("tls", "An empty listener", Tls, job())
            .with(OURS, "default", 40_000),
        shape("body-16b",   "Bodies of 16 bytes", Job { body_size: 16, ..job() },      250_000),
        shape("body-4kb",   "Bodies of 4 KB",     Job { body_size: 4 << 10, ..job() }, 100_000),
        shape("body-1mb",   "Bodies of 1 MB",     Job { body_size: 1 << 20, ..job() },   1_000),
        shape("queues-100", "100 queues",         Job { queues: 100, ..job() },        500_000),
        Scenario::new("send-1mb", "Confirmed sends of 1 MB, 16 at a time", Scripted, big_sends)
            .with(OURS,  "default",  1_000)
            .with(LAPIN, "pipeline", 1_000),
    ]
}

/// The transactional outbox. These run when named, or all together as `outbox`.
#[rustfmt::skip]
pub fn outbox() -> Vec<Scenario> {
    let job = Job::default;
    let backlog = Job { work: Work::Backlog, concurrency: 4, batch: 500, ..job() };
    let writers = Job { work: Work::Live, concurrency: 16, ..job() };
    let paced = Job { work: Work::Live, wait_ms: 10, ..job() };
    let apart = Job { work: Work::Apart, ..paced.clone() };
    // Further apart than the relay looks ahead, so that each finds it idle.
    let scheduled = Job { wait_ms: 73, delay_ms: 200, ..paced.clone() };
    let ours = |name, title, job, count| {
        Scenario::new(name, title, Quorum, job).with(OURS_FULL, "postgres", count).with(OURS_FULL, "sqlite", count)
    };
    let shape = |name, title, body_size, count| {
        ours(name, title, Job { body_size, ..backlog.clone() }, count).with(BARE, "loop", count)
    };
    vec![
        ours("outbox-drain", "Draining a backlog over 1,000 keys", backlog.clone(), 40_000)
            .with(BARE,      "loop",          40_000)
            .with(WATERMILL, "1-forwarder",    2_000)
            .with(WATERMILL, "16-forwarders", 12_000)
            .with(MODULITH,  "confirmed",      4_000),
        Scenario::new("outbox-writers", "16 writers, end to end", Quorum, writers)
            .with(OURS_FULL, "postgres",      12_000)
            .with(OURS_FULL, "sqlite",         3_000)
            .with(BARE,      "loop",          12_000)
            .with(WATERMILL, "1-forwarder",    2_000)
            .with(WATERMILL, "16-forwarders",  6_000)
            .with(MODULITH,  "confirmed",      4_000),
        ours("outbox-latency", "Write to listener at 100 a second", paced, 400)
            .with(BARE,      "loop",        400)
            .with(WATERMILL, "1-forwarder", 400)
            .with(MODULITH,  "confirmed",   400),
        Scenario::new("outbox-apart", "Write to listener at 100 a second, relayed by another process", Quorum, apart)
            .with(OURS_FULL, "postgres", 400),
        Scenario::new("outbox-burdens", "Draining beside dead or scheduled rows", Quorum, backlog.clone())
            .with(OURS_FULL, "postgres",           40_000)
            .with(OURS_FULL, "postgres-snapshot",  40_000)
            .with(OURS_FULL, "postgres-scheduled", 40_000),
        ours("outbox-late", "How late a scheduled message arrives", scheduled, 40),
        ours("outbox-hot-key", "Draining one key", Job { keys: 1, ..backlog.clone() }, 1_500),
        shape("outbox-16b", "Draining bodies of 16 bytes", 16,      30_000),
        shape("outbox-1mb", "Draining bodies of 1 MB",     1 << 20,    100),
    ]
}
