use harness::{Proxy, eventually};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rabbit_listener::{Delivery, Destination, Failure, Message, Partitioned, Queue, RetryPolicy};
use tracing_subscriber::{fmt::format::FmtSpan, prelude::*};

use super::{lines::Lines, process::own_process, sample, send};
use crate::support::{builder, connect, ms};

fn install() -> PrometheusHandle {
    PrometheusBuilder::new().install_recorder().unwrap()
}

async fn until(metrics: &PrometheusHandle, series: &str, value: u32) {
    eventually(&format!("{series} is {value}"), || async {
        sample(&metrics.render(), series) == Some(value.into())
    })
    .await;
}

#[tokio::test]
async fn deliveries_are_counted_by_queue_and_outcome() {
    let Some(url) = own_process().await else { return };
    let (metrics, broker) = (install(), connect(url).await);
    let container = builder(&broker)
        .queue(Queue::classic("q"))
        .retry(RetryPolicy::no_retries().in_process([ms(1), ms(1)]).delayed([ms(20)]))
        .handler(|text: String, delivery: Delivery| async move {
            match &*text {
                "fail" => Err(Failure::retry("no")),
                "reject" => Err(Failure::reject("no")),
                "requeue" if !delivery.redelivered() => Err(Failure::requeue("no")),
                _ => Ok(()),
            }
        });
    let _container = container.start().await.unwrap();
    for text in ["fine", "fine", "fail", "reject", "requeue"] {
        send(&broker, Message::text(text)).await;
    }

    for (outcome, count) in [
        ("parked", 1),
        ("acked", 3),
        ("retried", 2),
        ("delayed", 1),
        ("rejected", 1),
        ("requeued", 1),
    ] {
        until(&metrics, &format!(r#"outcomes_total{{queue="q",outcome="{outcome}"}}"#), count)
            .await;
    }
    until(&metrics, r#"received_total{queue="q"}"#, 7).await;
    until(&metrics, r#"parked{queue="q"}"#, 1).await;
    until(&metrics, r#"delayed{queue="q"}"#, 0).await;
    assert!(sample(&metrics.render(), r#"message_age_seconds_count{queue="q"}"#) >= Some(1.0));
    until(&metrics, r#"call_duration_seconds_count{queue="q"}"#, 9).await;
}

#[tokio::test]
async fn gauges_follow_the_workers_and_their_calls_through_an_outage_and_a_stop() {
    let Some(url) = own_process().await else { return };
    let (metrics, proxy) = (install(), Proxy::start(&url));
    let broker = connect(proxy.url()).await;
    let container = builder(&broker).queue(Queue::classic("q")).consumers(2);
    let container =
        container.handler(|delivery: Delivery| async move { delivery.cancelled().await });
    let container = container.start().await.unwrap();
    let (workers, in_flight) = (r#"workers{queue="q"}"#, r#"in_flight{queue="q"}"#);
    until(&metrics, workers, 2).await;

    proxy.refuse_new();
    proxy.cut();
    until(&metrics, workers, 0).await;
    assert!(sample(&metrics.render(), r#"consumer_failures_total{queue="q"}"#) >= Some(2.0));
    proxy.accept_new();
    until(&metrics, workers, 2).await;

    send(&broker, Message::text("")).await;
    until(&metrics, in_flight, 1).await;
    container.stop().await;
    until(&metrics, in_flight, 0).await;
    until(&metrics, workers, 0).await;
}

#[tokio::test]
async fn sends_are_counted_by_outcome() {
    let Some(url) = own_process().await else { return };
    let (metrics, proxy) = (install(), Proxy::start(&url));
    let broker = connect(proxy.url()).await;
    broker.declare(Queue::classic("q")).await.unwrap();
    let (publisher, empty) = (broker.publisher(), || Message::text(""));
    let hasty = broker.publisher().with_destination(Destination::queue("q")).with_timeout(ms(1500));

    publisher.send(Destination::queue("typo"), empty()).await.unwrap_err();
    publisher.send(Destination::exchange("typo", ""), empty()).await.unwrap_err();
    send(&broker, empty()).await;
    hasty.request(None, empty()).await.unwrap_err();
    proxy.stall();
    hasty.send(None, empty()).await.unwrap_err();
    drop(proxy);
    broker.close().await;
    hasty.send(None, empty()).await.unwrap_err();

    let text = metrics.render();
    for outcome in ["confirmed", "unroutable", "refused", "unanswered", "unknown", "not_sent"] {
        let series = format!(r#"sends_total{{outcome="{outcome}"}}"#);
        assert_eq!(sample(&text, &series), Some(1.0), "{outcome} in {text}");
    }
}

#[tokio::test]
async fn no_label_comes_from_a_message_or_a_generated_name() {
    let Some(url) = own_process().await else { return };
    let (metrics, broker) = (install(), connect(url).await);
    let queue = Queue::temporary().subscribe("#");
    let name = queue.name().to_owned();
    let _container = builder(&broker).queue(queue).handler(|| async {}).start().await.unwrap();
    let message = Message::text("varies").with_id("varies").with_message_type("varies");
    broker.publisher().send(Destination::topic("varies"), message).await.unwrap();

    until(&metrics, r#"outcomes_total{queue="(temporary)",outcome="acked"}"#, 1).await;
    let text = metrics.render();
    assert!(!text.contains("varies") && !text.contains(&name), "{text}");
}

#[tokio::test]
async fn replies_that_go_nowhere_are_all_counted_and_a_few_are_logged() {
    let Some(url) = own_process().await else { return };
    let (metrics, lines, broker) = (install(), Lines::new(), connect(url).await);
    tracing_subscriber::registry().with(lines.layer(FmtSpan::NONE)).init();
    let container = builder(&broker).queue(Queue::classic("q")).handler(async || "pong");
    let _container = container.start().await.unwrap();
    let (acked, nowhere) =
        (r#"outcomes_total{queue="q",outcome="acked"}"#, r#"unroutable_replies_total{queue="q"}"#);

    broker.publisher().request(Destination::queue("q"), Message::text("")).await.unwrap();
    until(&metrics, acked, 1).await;
    assert_eq!(sample(&metrics.render(), nowhere), Some(0.0), "a direct reply has arrived");

    let gone = [
        Destination::queue("gone"),
        Destination::exchange("amq.direct", "gone"),
        Destination::topic("gone"),
    ];
    for address in gone.iter().cycle().take(30) {
        send(&broker, Message::text("").with_id("m-1").with_reply_to(address.clone())).await;
    }
    until(&metrics, acked, 31).await;
    until(&metrics, nowhere, 30).await;
    let logged = lines.with("a reply went nowhere");
    assert!((1..=10).contains(&logged.len()), "{logged:?}");
    let named = |line: &String| line.contains(r#"queue="q" message_id="m-1" reply_to=""#);
    assert!(logged.iter().all(|line| named(line) && line.contains("gone")), "{logged:?}");
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn a_relay_counts_its_sends_and_shows_the_backlog_and_its_age() {
    use rabbit_listener::outbox::{Outbox, sqlx};
    let Some(url) = own_process().await else { return };
    let (metrics, broker) = (install(), connect(url).await);
    broker.declare(Queue::classic("q")).await.unwrap();
    let (pool, _folder) = <sqlx::Sqlite as crate::outbox::rig::Database>::empty().await;
    let outbox = Outbox::new(pool.clone());
    outbox.set_up().await.unwrap();
    let mut connection = pool.acquire().await.unwrap();
    for queue in ["q", "q", "missing", "q"] {
        let message = Message::text("").with_key("k");
        outbox.send(&mut connection, Destination::queue(queue), message).await.unwrap();
    }

    let _relay = outbox.relay(&broker).start().await.unwrap();

    let confirmed = r#"sends_total{outcome="confirmed"}"#;
    for (series, value) in [(confirmed, 2), ("refused", 1), ("backlog", 2), ("shards", 64)] {
        until(&metrics, &format!("outbox_{series}"), value).await;
    }
    for series in [r#"outbox_sends_total{outcome="refused"}"#, "outbox_oldest_seconds"] {
        assert!(sample(&metrics.render(), series) > Some(0.0), "{series}");
    }
    broker.declare(Queue::classic("missing")).await.unwrap();
    for (series, value) in [(confirmed, 4), ("refused", 0), ("backlog", 0), ("oldest_seconds", 0)] {
        until(&metrics, &format!("outbox_{series}"), value).await;
    }
}

#[tokio::test]
async fn each_partition_shows_its_backlog_and_whether_this_replica_serves_it() {
    let Some(url) = own_process().await else { return };
    let (metrics, broker, accounts) = (install(), connect(url).await, Partitioned::new("a", 2));
    broker.declare(accounts.group("g")).await.unwrap();
    for _ in 0..5 {
        broker.publisher().send(Destination::queue("a.g.1"), Message::text("")).await.unwrap();
    }
    let replica = builder(&broker).partitions(accounts.group("g")).prefetch(2);
    let replica = replica.handler(async |delivery: Delivery| delivery.cancelled().await);
    let replica = replica.start().await.unwrap();

    for (partition, backlog) in [(0, 0), (1, 3)] {
        until(&metrics, &format!(r#"partition_serving{{queue="a.g.{partition}"}}"#), 1).await;
        until(&metrics, &format!(r#"backlog{{queue="a.g.{partition}"}}"#), backlog).await;
    }
    replica.pause().await;
    until(&metrics, r#"partition_serving{queue="a.g.0"}"#, 0).await;
}
