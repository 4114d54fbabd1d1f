//! The delivery limit of quorum queues, and streams.

use std::sync::Arc;

use harness::{Fields, Rabbit, eventually, json, lapin::BasicProperties, table};
use rabbit_listener::{
    Broker, Delivery, Destination, ErrorKind, Failure, ListenerContainer, Queue, State,
};
use tokio::sync::Semaphore;

use super::{bodies, distinct, listed, note, numbers, text, until_ready};
use crate::support::{Seen, builder, connect, ms, setup};

/// Takes a permit for each call, so that the buffer behind it stays full.
async fn hold(State(seen): State<Seen<String>>, delivery: Delivery, gate: Arc<Semaphore>) {
    gate.acquire().await.unwrap().forget();
    seen.push(text(&delivery));
}

/// Thirty times: waits until the container holds what it will take, and has it let go.
async fn thirty_interruptions(pause: bool) {
    let (rabbit, broker) = setup().await;
    rabbit.declare("orders", json!({ "x-queue-type": "quorum", "x-delivery-limit": 20 })).await;
    rabbit.publish_many("orders", numbers(0..300)).await;
    let (seen, entered) = (Seen::new(), Seen::new());
    let gate = Arc::new(Semaphore::new(0));
    let (entries, permits) = (entered.clone(), gate.clone());
    let container = builder(&broker)
        .queue("orders")
        .prefetch(250)
        .state(seen.clone())
        .handler(move |seen: State<Seen<String>>, delivery: Delivery| {
            entries.push(());
            hold(seen, delivery, permits.clone())
        })
        .start()
        .await
        .unwrap();
    eventually("the buffer is full", || async { rabbit.ready("orders").await <= 50 }).await;

    for _ in 0..30 {
        eventually("a call is running", || async { entered.len() > seen.len() }).await;
        let leave =
            async { if pause { container.pause().await } else { _ = container.stop().await } };
        let mut leave = std::pin::pin!(leave);
        // The worker may start another call before it hears that it is to leave.
        while tokio::time::timeout(ms(20), &mut leave).await.is_err() {
            gate.add_permits(usize::from(
                gate.available_permits() == 0 && entered.len() > seen.len(),
            ));
        }
        if pause { container.resume().await } else { container.start().await.unwrap() }
    }

    gate.add_permits(1000);
    eventually("all are handled", || async { distinct(seen.all()).len() == 300 }).await;
    assert_eq!(rabbit.ready("orders.dlq").await, 0);
}

#[tokio::test]
async fn thirty_restarts_with_a_full_buffer_lose_and_park_nothing() {
    thirty_interruptions(false).await;
}

#[tokio::test]
async fn thirty_pauses_with_a_full_buffer_lose_and_park_nothing() {
    thirty_interruptions(true).await;
}

async fn requeueing(broker: &Broker, queue: Queue) -> (ListenerContainer, Seen<u32>) {
    let counts = Seen::new();
    let handler = async |State(counts): State<Seen<u32>>, delivery: Delivery| {
        counts.push(delivery.delivery_count());
        Err::<(), _>(Failure::requeue("not here"))
    };
    let container = builder(broker).queue(queue).state(counts.clone()).handler(handler);
    (container.start().await.unwrap(), counts)
}

#[tokio::test]
async fn a_message_that_is_always_requeued_is_parked_before_the_default_limit() {
    let (rabbit, broker) = setup().await;
    let (_container, counts) = requeueing(&broker, Queue::quorum("orders")).await;

    rabbit.publish("orders", "tea").await;

    until_ready(&rabbit, "orders.dlq", 1).await;
    assert_eq!(counts.all(), (0..10).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_low_limit_without_a_dead_letter_exchange_parks_before_the_broker_deletes() {
    for limit in [1, 4] {
        let (rabbit, broker) = setup().await;
        let _running = requeueing(&broker, Queue::quorum("orders").delivery_limit(limit)).await;

        rabbit.publish("orders", "tea").await;

        until_ready(&rabbit, "orders.dlq", 1).await;
        assert_eq!(listed(&broker.parked("orders")).await[0].error(), Some("not here"));
    }
}

#[tokio::test]
async fn a_low_limit_with_a_dead_letter_exchange_is_reached_by_rejects() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("dead").await;
    let proxy = rabbit.proxy();
    let broker = connect(proxy.url()).await;
    let queue =
        Queue::quorum("orders").delivery_limit(4).dead_letter_to(Destination::queue("dead"));
    let (_container, counts) = requeueing(&broker, queue).await;

    rabbit.publish("orders", "tea").await;

    until_ready(&rabbit, "dead", 1).await;
    assert_eq!(counts.all(), [0, 1, 2, 3, 4]);
    assert_eq!(bodies(&broker.parked("orders").in_queue("dead")).await, ["tea"]);
    // From RabbitMQ 4.3 on, a nack does not count toward the limit.
    assert_eq!((proxy.sent("basic.reject").len(), proxy.sent("basic.nack").len()), (5, 0));
}

#[tokio::test]
async fn a_failed_batch_is_rejected_one_message_at_a_time() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_quorum("orders").await;
    rabbit.publish_many("orders", numbers(0..5)).await;
    let proxy = rabbit.proxy();
    let container = builder(&connect(proxy.url()).await).queue("orders");
    let reject_all = async |_: Vec<Delivery>| Err::<(), _>(Failure::reject("no"));
    let _container = container.batch_handler(reject_all).start().await.unwrap();

    eventually("five rejects", || async { proxy.sent("basic.reject").len() == 5 }).await;

    let dropped =
        |frame: &harness::Frame| matches!(frame.fields, Fields::Reject { requeue: false, .. });
    assert!(proxy.sent("basic.reject").iter().all(dropped) && proxy.sent("basic.nack").is_empty());
}

#[tokio::test]
async fn a_stream_is_refused_with_the_reason() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_stream("orders").await;

    let container = builder(&broker).queue("orders").handler(async |_: Delivery| {});
    let error = container.start().await.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    assert!(error.to_string().contains("it is a stream"), "{error}");
}

#[tokio::test]
async fn a_forwarded_message_is_taken_neither_for_a_streams_nor_for_a_suspect() {
    let (rabbit, broker) = setup().await;
    let seen = Seen::new();
    let container = builder(&broker).queue(Queue::classic("orders")).state(seen.clone());
    let _container = container.handler(note).start().await.unwrap();
    let headers = table(json!({ "x-stream-offset": 17, "x-delivery-count": 19 }));

    rabbit
        .publish_with("", "orders", "tea", BasicProperties::default().with_headers(headers))
        .await;

    assert_eq!(seen.at_least(1).await, ["tea"]);
}
