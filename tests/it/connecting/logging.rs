//! An application that has a `log` logger, such as env_logger, and no tracing subscriber.

use harness::{PATIENCE, Proxy, eventually, within};
use log::{Level, LevelFilter, Log, Metadata, Record};
use rabbit_listener::{Broker, BrokerSettings, Destination, Message, Queue, QueueState};

use crate::{
    container::script::Script,
    support::{Seen, connect, ms, until_state},
    telemetry::process::own_process,
};

/// lapin opens it for each connection, before we can step in.
const LAPINS_SPAN: &str = "tracing::span: io_loop;";

#[derive(Clone)]
struct Logger(Seen<(Level, String)>);

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        self.0.push((record.level(), format!("{}: {}", record.target(), record.args())));
    }

    fn flush(&self) {}
}

impl Logger {
    fn install() -> Self {
        let logger = Self(Seen::new());
        log::set_logger(Box::leak(Box::new(logger.clone()))).unwrap();
        log::set_max_level(LevelFilter::Trace);
        logger
    }

    /// At `INFO` and above, without lapin's span.
    fn lines(&self) -> Vec<String> {
        let lines = self.0.all().into_iter().filter(|(level, _)| *level <= Level::Info);
        lines.map(|(_, line)| line).filter(|line| line != LAPINS_SPAN).collect()
    }

    fn count(&self, text: &str) -> usize {
        self.lines().iter().filter(|line| line.contains(text)).count()
    }

    /// lapin has had its last word once its threads are gone.
    async fn last_lines(&self) -> Vec<String> {
        let is_lapins = |thread: std::fs::DirEntry| {
            std::fs::read(thread.path().join("comm")).is_ok_and(|name| name.starts_with(b"lapin"))
        };
        let threads = || std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        eventually("lapin's threads end", || async { !threads().any(is_lapins) }).await;
        self.lines()
    }
}

async fn send(broker: &Broker) {
    broker.publisher().send(Destination::queue("q"), Message::text("")).await.unwrap();
}

#[tokio::test]
async fn the_applications_lines_still_arrive_and_none_is_added_while_all_is_well() {
    let Some(url) = own_process().await else { return };
    let (logger, script, broker) = (Logger::install(), Script::new(), connect(url).await);
    broker.declare(Queue::quorum("q")).await.unwrap();
    broker.queue_info("missing").await.unwrap_err();
    // What a bare name is, only the broker's refusals tell.
    let container = script.start(&broker, "q").await;
    for _ in 0..20 {
        send(&broker).await;
    }
    script.handled.at_least(20).await;
    tracing::info!(target: "app", "running");
    container.stop().await;
    broker.close().await;
    tracing::info!(target: "app", "stopped");
    assert_eq!(logger.last_lines().await, ["app: running", "app: stopped"]);
}

#[tokio::test]
async fn an_outage_takes_a_few_lines_which_are_all_ours() {
    let Some(url) = own_process().await else { return };
    let (logger, proxy) = (Logger::install(), Proxy::start(&url));
    let broker = connect(proxy.url()).await;
    let container = Script::new().on(&broker, Queue::classic("q")).consumers(4);
    let container = container.start().await.unwrap();
    send(&broker).await;

    proxy.refuse_new();
    proxy.cut();
    tokio::join!(send(&broker), async {
        eventually("many attempts fail", || async { proxy.total_connections() >= 12 }).await;
        proxy.accept_new();
    });
    until_state(&container, QueueState::Consuming).await;
    broker.close().await;

    let lines = logger.last_lines().await;
    assert!(logger.count("not being consumed") > 0, "{lines:#?}");
    assert!(lines.iter().all(|line| line.starts_with("rabbit_listener::")), "{lines:#?}");
    assert!(lines.len() <= 20, "{lines:#?}");
    let spans = logger.0.all().into_iter().filter(|(_, line)| line == LAPINS_SPAN).count();
    assert_eq!(spans, proxy.received("connection.start").len(), "a failed attempt adds none");
}

#[tokio::test]
async fn a_connection_that_dies_while_a_channel_opens_logs_nothing() {
    let Some(url) = own_process().await else { return };
    let (logger, proxy) = (Logger::install(), Proxy::start(&url));
    let broker = connect(proxy.url()).await;
    proxy.cut_before("channel.open");
    broker.queue_info("q").await.unwrap_err();
    broker.close().await;
    assert_eq!(logger.last_lines().await, [""; 0]);
}

#[tokio::test]
async fn a_failed_handshake_logs_nothing_and_no_level_shows_a_password() {
    const SECRET: &str = "hunter2";
    let Some(url) = own_process().await else { return };
    let (logger, proxy) = (Logger::install(), Proxy::start(&url));
    let mut settings = BrokerSettings::from(proxy.url());
    settings.password = Some(SECRET.into());
    Broker::connect(settings.clone()).await.unwrap_err();
    let stalled = proxy.stall_before_receiving("connection.tune");
    settings.connect_timeout = ms(1000);
    settings.password = None;
    Broker::connect(settings).await.unwrap_err();
    stalled.fired().await;

    assert_eq!(logger.last_lines().await, [""; 0]);
    let as_numbers = format!("{:?}", SECRET.as_bytes());
    for (_, line) in logger.0.all() {
        assert!(!line.contains(SECRET), "{line}");
        assert!(!line.contains(as_numbers.trim_matches(['[', ']'])), "{line}");
    }
}

#[tokio::test]
async fn a_service_that_only_sends_logs_each_outage_and_its_end_but_no_refusal() {
    let Some(url) = own_process().await else { return };
    let (logger, proxy) = (Logger::install(), Proxy::start(&url));
    let broker = connect(proxy.url()).await;
    broker.declare(Queue::classic("q")).await.unwrap();
    let nowhere = Destination::exchange("missing", "key");
    broker.publisher().send(nowhere, Message::text("")).await.unwrap_err();
    send(&broker).await;
    assert_eq!(logger.lines(), [""; 0]);

    for outage in 1..=2 {
        let (attempts, warnings) = (proxy.total_connections(), logger.count("cannot connect"));
        proxy.refuse_new();
        proxy.cut();
        let sends = futures::future::join_all((0..50).map(|_| send(&broker)));
        tokio::join!(within(PATIENCE, sends), async {
            let failed = || async { proxy.total_connections() >= attempts + 3 };
            eventually("some attempts fail", failed).await;
            assert!(logger.count("cannot connect") > warnings, "{:#?}", logger.lines());
            proxy.accept_new();
        });
        assert_eq!(logger.count("the publisher is sending again"), outage);
        assert!(logger.lines().len() <= 5 * outage, "{:#?}", logger.lines());
    }
}
