use std::io::Write;

use harness::{Proxy, eventually};
use rabbit_listener::{
    Broker, BrokerSettings, Delivery, Destination, Failure, Json, Message, Partitioned, Queue,
    QueueState, RetryPolicy, State,
};
use tracing::Level;
use tracing_subscriber::fmt::format::FmtSpan;

use super::{parked, process::own_process, send};
use crate::support::{Seen, builder, connect, ms, record, until_state};

impl Write for Seen<String> {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// What the whole process logs, dependencies included.
fn capture(level: Level, spans: FmtSpan) -> Seen<String> {
    let lines = Seen::new();
    let writer = lines.clone();
    let format = tracing_subscriber::fmt().with_ansi(false).with_span_events(spans);
    format.with_max_level(level).with_writer(move || writer.clone()).init();
    lines
}

fn count(lines: &Seen<String>, text: &str) -> usize {
    lines.all().iter().filter(|line| line.contains(text)).count()
}

#[tokio::test]
async fn nothing_is_logged_while_all_is_well() {
    let Some(url) = own_process().await else { return };
    let (lines, seen) = (capture(Level::INFO, FmtSpan::NONE), Seen::new());
    let broker = connect(url).await;
    let container = builder(&broker).queue(Queue::quorum("q")).state(seen.clone());
    let container = container.handler(record::<String>).start().await.unwrap();
    for _ in 0..20 {
        send(&broker, Message::text("")).await;
    }
    seen.at_least(20).await;
    container.stop().await;
    broker.close().await;
    assert_eq!(lines.all(), [""; 0]);
}

#[tokio::test]
async fn an_outage_is_logged_in_a_few_lines_however_many_workers_and_attempts() {
    let Some(url) = own_process().await else { return };
    let (lines, proxy) = (capture(Level::INFO, FmtSpan::NONE), Proxy::start(&url));
    let broker = connect(proxy.url()).await;
    let container = builder(&broker).queue(Queue::classic("q")).consumers(40).handler(|| async {});
    let container = container.start().await.unwrap();

    proxy.refuse_new();
    proxy.cut();
    let outage = async {
        eventually("many attempts fail", || async { proxy.total_connections() >= 18 }).await;
        proxy.accept_new();
    };
    tokio::join!(outage, send(&broker, Message::text("")));
    until_state(&container, QueueState::Consuming).await;

    let log = lines.all().concat();
    assert!(count(&lines, "not being consumed") > 0, "{log}");
    assert!(count(&lines, "cannot connect") > 0, "the lasting cause is missing: {log}");
    assert!(count(&lines, "consuming again") > 0, "the end of the outage is missing: {log}");
    assert!(lines.len() <= 25, "{} lines: {log}", lines.len());
}

#[tokio::test]
async fn a_run_of_failures_is_logged_in_a_few_lines_of_inert_text() {
    let Some(url) = own_process().await else { return };
    let (lines, broker) = (capture(Level::INFO, FmtSpan::CLOSE), connect(url).await);
    let container = builder(&broker).queue(Queue::classic("q"));
    let container =
        container.handler(|text: String| async { Err::<(), _>(Failure::permanent(text)) });
    let container = container.start().await.unwrap();

    let (all_parked, text) = (parked(&broker, 50), "one\ntwo\x1b[2J");
    for _ in 0..50 {
        send(&broker, Message::text(text).with_id(text).with_correlation_id(text)).await;
    }
    all_parked.await;
    container.stop().await;
    eventually("the other lines are counted", || async {
        let held_back =
            |line: &String| line.split_once("suppressed=")?.1.trim().parse::<usize>().ok();
        count(&lines, "was parked") + lines.all().iter().filter_map(held_back).sum::<usize>() == 50
    })
    .await;
    assert!(count(&lines, "was parked") < 50);
    for line in lines.all() {
        assert!(!line.trim_end().contains(char::is_control), "{line:?}");
    }
}

#[tokio::test]
async fn a_failed_message_is_followed_through_its_delay_to_its_parking_queue() {
    let Some(url) = own_process().await else { return };
    let (lines, broker) = (capture(Level::INFO, FmtSpan::NONE), connect(url).await);
    let policy = RetryPolicy::no_retries().in_process([ms(1)]).delayed([ms(20)]);
    let container = builder(&broker).queue(Queue::classic("q")).retry(policy);
    let container = container.handler(|| async { Err::<(), _>(Failure::retry("out of tea")) });
    let (_container, done) = (container.start().await.unwrap(), parked(&broker, 1));
    send(&broker, Message::text("").with_id("order-1").with_message_type("placed")).await;
    done.await;

    let message = r#"queue="q" message_id="order-1" message_type="placed" routing_key="q""#;
    let [delayed, parked] = &lines.all()[..] else { panic!("{:?}", lines.all()) };
    let end = format!(r#"delayed for a retry {message} attempts=2 wait=20ms error="out of tea""#);
    assert!(delayed.trim_end().ends_with(&end), "{delayed}");
    let end = format!(r#"parked {message} attempts=3 parking_queue="q.dlq" error="out of tea""#);
    assert!(parked.trim_end().ends_with(&end), "{parked}");
}

#[tokio::test]
async fn a_throttle_and_the_start_and_the_end_of_an_outage_each_get_a_line() {
    let Some(url) = own_process().await else { return };
    let (lines, broker) = (capture(Level::INFO, FmtSpan::NONE), connect(url).await);
    let answer = |State(lines): State<Seen<String>>| async move {
        match lines.len() {
            0 => Err(Failure::throttled(ms(100), "429")),
            1 => Err(Failure::retry("no database")),
            _ => Ok(()),
        }
    };
    let container = builder(&broker).queue(Queue::classic("q")).in_flight(8).state(lines.clone());
    let _container = container.handler(answer).start().await.unwrap();
    for _ in 0..8 {
        send(&broker, Message::text("")).await;
    }

    let expected = [
        r#"throttled, and the queue's calls wait queue="q" wait=100ms error="429""#,
        r#"error="the circuit breaker is open: no database""#,
        r#"consuming again queue="q""#,
    ];
    for (line, end) in lines.at_least(3).await.iter().zip(expected) {
        assert!(line.trim_end().ends_with(end), "{line}");
    }
}

#[tokio::test]
async fn no_password_or_body_reaches_logs_errors_or_debug_at_any_level() {
    const SECRET: &str = "hunter2";
    let Some(url) = own_process().await else { return };
    let lines = capture(Level::TRACE, FmtSpan::FULL);
    let login = format!("guest:{SECRET}@");
    let refused = harness::refused_url().replace("guest:guest@", &login);
    for bad in [url.replace("guest:guest@", &login), format!("{refused}?x=1"), refused] {
        let mut settings = BrokerSettings::from(bad);
        settings.password = Some(SECRET.into());
        let error = Broker::connect(settings.clone()).await.unwrap_err();
        lines.push(format!("{settings:?} {error} {error:?}"));
    }

    let broker = connect(url).await;
    let container = builder(&broker).queue(Queue::classic("q")).state(lines.clone()).handler(
        |State(lines): State<Seen<String>>, delivery: Delivery, json: Result<Json<u8>, Failure>| {
            lines.push(format!("{delivery:?} {:?} {json:?}", delivery.message()));
            async { json.map(drop) }
        },
    );
    let (container, done) = (container.start().await.unwrap(), parked(&broker, 1));
    let message = Message::json(SECRET).unwrap().with_header("token", SECRET);
    send(&broker, message.clone()).await;
    done.await;
    let error = broker.publisher().send(Destination::queue("typo"), message).await.unwrap_err();
    lines.push(format!("{error} {error:?} {broker:?} {container:?} {:?}", container.health()));
    broker.close().await;

    assert!(count(&lines, "was parked") > 0);
    let as_numbers = format!("{:?}", SECRET.as_bytes());
    for line in lines.all() {
        assert!(!line.contains(SECRET), "{line}");
        assert!(!line.contains(as_numbers.trim_matches(['[', ']'])), "{line}");
    }
}

#[tokio::test]
async fn a_cut_is_logged_in_a_few_lines_however_many_partitions() {
    let Some(url) = own_process().await else { return };
    let (lines, proxy) = (capture(Level::INFO, FmtSpan::NONE), Proxy::start(&url));
    let broker = connect(proxy.url()).await;
    let replica = builder(&broker).partitions(Partitioned::new("accounts", 32).group("billing"));
    let replica = replica.handler(|| async {}).start().await.unwrap();

    proxy.cut();
    eventually("it is logged", || async { count(&lines, "not being consumed") > 0 }).await;
    eventually("all are back", || async { replica.health().is_ready() }).await;

    assert!(lines.len() <= 25, "{}", lines.all().concat());
}
