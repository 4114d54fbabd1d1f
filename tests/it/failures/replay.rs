//! Sending parked messages back.

use harness::{Rabbit, json, lapin::BasicProperties, table};
use rabbit_listener::{
    Broker, Delivery, Destination, ErrorKind, Exhausted, Message, Priority, Queue, RetryPolicy,
};

use super::{bodies, distinct, failing, listed, numbers, park, until_ready};
use crate::support::{Seen, builder, connect, ms, record, setup};

/// Replays the one parked message of `orders`, and returns what a listener gets.
async fn replay_one(broker: &Broker) -> Delivery {
    assert_eq!(broker.parked("orders").replay().await.unwrap().matched, 1);
    let seen = Seen::<Delivery>::new();
    let container = builder(broker).queue("orders").state(seen.clone()).handler(record::<Delivery>);
    let container = container.start().await.unwrap();
    let delivery = seen.at_least(1).await.remove(0);
    container.stop().await;
    delivery
}

#[tokio::test]
async fn a_replayed_message_starts_afresh_with_its_properties_in_its_own_queue_only() {
    let (rabbit, broker) = setup().await;
    for queue in ["orders", "audit"] {
        broker.declare(Queue::quorum(queue).bind("amq.direct", "eu")).await.unwrap();
    }
    let (container, _) = failing(&broker, RetryPolicy::no_retries().delayed([ms(1)])).await;
    let message = Message::text("tea")
        .with_id("o-1")
        .with_correlation_id("c-1")
        .with_priority(Priority::EXPEDITED)
        .with_reply_to(Destination::queue("replies"))
        .with_ttl(ms(600_000))
        .with_header("CC", vec![rabbit_listener::HeaderValue::from("elsewhere")])
        .with_header("shard", 7_i16);
    let origin = Destination::exchange("amq.direct", "eu");
    broker.publisher().send(origin.clone(), message.clone()).await.unwrap();
    until_ready(&rabbit, "orders.dlq", 1).await;
    container.stop().await;
    rabbit.declare_classic("elsewhere").await;
    // A renewal must change nothing either.
    for _ in 0..2 {
        listed(&broker.parked("orders")).await;
    }

    let again = replay_one(&broker).await;

    assert_eq!((again.attempt(), again.destination()), (1, &origin));
    assert_eq!((again.id(), again.correlation_id()), (Some("o-1"), Some("c-1")));
    assert_eq!((again.priority(), again.reply_to()), (message.priority(), message.reply_to()));
    assert_eq!((again.body(), again.content_type()), (message.body(), message.content_type()));
    let headers = again.headers();
    assert_eq!(headers.get("shard"), message.headers().get("shard"));
    assert_eq!(headers.get("x-original-cc"), message.headers().get("CC"));
    assert_eq!((again.ttl(), headers.get_str("x-original-expiration")), (None, Some("600000")));
    for gone in ["CC", "x-exception-message", "retry-count", "x-delayed-retries", "x-failed-at"] {
        assert_eq!(headers.get(gone), None, "{gone}");
    }
    for (queue, count) in [("orders.dlq", 0), ("audit", 1), ("elsewhere", 0)] {
        assert_eq!(rabbit.ready(queue).await, count, "{queue}");
    }
}

#[tokio::test]
async fn a_filtered_replay_keeps_the_order_of_what_goes_and_what_stays() {
    let (rabbit, broker) = setup().await;
    park(&rabbit, 300).await;

    let done = broker.parked("orders").with_error("even").replay().await.unwrap();

    assert_eq!((done.total, done.scanned, done.matched), (300, 300, 150));
    let every_other = |first| numbers(first..300).into_iter().step_by(2).collect::<Vec<_>>();
    assert_eq!(rabbit.drain_text("orders").await, every_other(0));
    assert_eq!(bodies(&broker.parked("orders")).await, every_other(1));
}

#[tokio::test]
async fn a_replay_whose_messages_fail_again_ends() {
    let (rabbit, broker) = setup().await;
    park(&rabbit, 200).await;
    let (_container, seen) = failing(&broker, RetryPolicy::no_retries()).await;

    assert_eq!(broker.parked("orders").replay().await.unwrap().matched, 200);

    let calls = seen.at_least(200).await;
    until_ready(&rabbit, "orders.dlq", 200).await;
    assert_eq!(calls.iter().map(super::text).collect::<Vec<_>>(), numbers(0..200));
    assert!(
        listed(&broker.parked("orders")).await.iter().all(|parked| parked.attempts() == Some(1))
    );
}

#[tokio::test]
async fn a_replay_that_loses_its_connections_at_any_step_loses_no_message() {
    let rabbit = Rabbit::shared().await;
    park(&rabbit, 120).await;
    for step in ["basic.consume", "basic.cancel", "basic.publish", "basic.ack"] {
        for before in [true, false] {
            let proxy = std::sync::Arc::new(rabbit.proxy());
            let (broker, armed) = (connect(proxy.url()).await, Seen::new());
            let (trap, triggers) = (proxy.clone(), armed.clone());
            let parked = broker.parked("orders").on_progress(move |progress| {
                if progress.scanned == 1 {
                    let trigger = if before { trap.cut_before(step) } else { trap.cut_after(step) };
                    triggers.push(std::sync::Arc::new(trigger));
                    trap.refuse_new();
                }
            });
            let replay = tokio::spawn(async move { parked.replay().await });
            armed.at_least(1).await[0].fired().await;
            proxy.cut();
            replay.abort();
        }
    }
    let broker = connect(rabbit.url()).await;
    let replayed = Seen::new();
    harness::eventually("every message has been replayed", || async {
        broker.parked("orders").replay().await.unwrap();
        rabbit.drain_text("orders").await.into_iter().for_each(|body| replayed.push(body));
        distinct(replayed.all()) == numbers(0..120)
    })
    .await;
}

#[tokio::test]
async fn what_the_queue_refuses_stays_parked() {
    let (rabbit, broker) = setup().await;
    park(&rabbit, 30).await;
    rabbit.delete_queue("orders").await;
    assert_eq!(broker.parked("orders").replay().await.unwrap_err().kind(), ErrorKind::NotFound);

    rabbit.declare("orders", json!({ "x-max-length": 4, "x-overflow": "reject-publish" })).await;
    assert_eq!(broker.parked("orders").replay().await.unwrap_err().kind(), ErrorKind::Refused);

    assert_eq!(rabbit.drain_text("orders").await, numbers(0..4));
    assert_eq!(distinct(rabbit.drain_text("orders.dlq").await), numbers(4..30));
}

#[tokio::test]
async fn a_message_parked_by_spring_is_replayed() {
    let (rabbit, broker) = setup().await;
    park(&rabbit, 0).await;
    let headers = table(json!({
        "x-exception-message": "no such customer",
        "x-exception-stacktrace": "java.lang.IllegalStateException",
        "x-original-exchange": "shop",
        "x-original-routingKey": "eu",
    }));
    rabbit
        .publish_with("", "orders.dlq", "tea", BasicProperties::default().with_headers(headers))
        .await;
    assert_eq!(bodies(&broker.parked("orders").with_error("customer")).await, ["tea"]);

    let again = replay_one(&broker).await;

    assert_eq!(again.destination(), &Destination::exchange("shop", "eu"));
    assert_eq!(again.headers().get("x-exception-stacktrace"), None);
}

#[tokio::test]
async fn a_message_dead_lettered_by_the_broker_is_replayed() {
    let (rabbit, broker) = setup().await;
    let orders = Queue::quorum("orders").dead_letter_to(Destination::queue("orders.dlq"));
    broker.declare(orders.bind("amq.direct", "eu")).await.unwrap();
    rabbit.declare_quorum("orders.dlq").await;
    let (container, _) = failing(&broker, RetryPolicy::no_retries().then(Exhausted::Reject)).await;
    rabbit.publish_with("amq.direct", "eu", "tea", BasicProperties::default()).await;
    until_ready(&rabbit, "orders.dlq", 1).await;
    container.stop().await;
    for _ in 0..3 {
        let parked = listed(&broker.parked("orders")).await.remove(0);
        assert_eq!(parked.error(), Some("dead-lettered by the broker: rejected"));
        assert!(parked.failed_at().is_some());
    }

    let again = replay_one(&broker).await;

    assert_eq!(again.destination(), &Destination::exchange("amq.direct", "eu"));
    assert_eq!(again.headers().get("x-death"), None);
    assert!(again.headers().get("x-original-death").unwrap().as_array().is_some());
}

#[tokio::test]
async fn headers_that_fill_a_frame_come_back_whole() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    let (container, seen) = failing(&broker, RetryPolicy::no_retries()).await;
    let full = harness::RawProperties::new().padded_to(harness::FRAME_MAX);
    rabbit.raw().await.publish("", "orders", &full, b"tea").await;
    until_ready(&rabbit, "orders.dlq", 1).await;
    container.stop().await;
    for _ in 0..2 {
        assert_eq!(bodies(&broker.parked("orders")).await, ["tea"]);
    }

    let (first, again) = (seen.all().remove(0), replay_one(&broker).await);

    assert_eq!(again.body(), b"tea");
    let mut sent = first.headers().iter().filter(|(name, _)| !name.starts_with("x-"));
    assert!(sent.all(|(name, value)| again.headers().get(name) == Some(value)));
}
