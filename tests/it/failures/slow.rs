//! Calls that take long, and calls that never end.

use std::sync::Arc;

use harness::{Rabbit, eventually, json, lapin::options::QueueDeclareOptions, within};
use rabbit_listener::{Broker, Delivery, Failure, ListenerContainer, Queue, RetryPolicy, State};
use tokio::time::sleep;

use super::{distinct, listed, note, numbers, text, until_ready};
use crate::support::{Seen, builder, connect, ms, setup};

#[tokio::test]
async fn a_call_over_its_time_limit_is_dropped_retried_and_parked() {
    let (rabbit, broker) = setup().await;
    let (seen, held) = (Seen::new(), Arc::new(()));
    let (log, resource) = (seen.clone(), Arc::downgrade(&held));
    let _container = builder(&broker)
        .queue(Queue::quorum("orders"))
        .call_timeout(ms(100))
        .retry(RetryPolicy::no_retries().in_process([ms(1)]))
        .handler(move |delivery: Delivery| {
            log.push(text(&delivery));
            let resource = resource.upgrade();
            async move {
                if delivery.body() == b"hang" {
                    std::future::pending::<()>().await;
                }
                drop(resource);
            }
        })
        .start()
        .await
        .unwrap();

    rabbit.publish_many("orders", ["hang", "tea"]).await;

    assert_eq!(seen.at_least(3).await, ["hang", "hang", "tea"]);
    until_ready(&rabbit, "orders.dlq", 1).await;
    assert_eq!(
        listed(&broker.parked("orders")).await[0].error(),
        Some("the call timed out after 100ms")
    );
    assert_eq!(Arc::strong_count(&held), 1);
}

/// Starts a call that ends, with an error, only when it is cancelled.
async fn until_cancelled(rabbit: &Rabbit, broker: &Broker) -> (ListenerContainer, Seen<bool>) {
    let seen = Seen::new();
    let handler = async |State(seen): State<Seen<bool>>, delivery: Delivery| {
        seen.push(delivery.is_cancelled());
        delivery.cancelled().await;
        seen.push(delivery.is_cancelled());
        Err::<(), _>(Failure::retry("interrupted"))
    };
    let container = builder(broker).queue(Queue::quorum("orders")).retry(RetryPolicy::no_retries());
    let container = container.state(seen.clone()).handler(handler).start().await.unwrap();
    rabbit.publish("orders", "tea").await;
    seen.at_least(1).await;
    (container, seen)
}

#[tokio::test]
async fn a_call_learns_of_a_stop_and_its_message_stays_in_the_queue() {
    let (rabbit, broker) = setup().await;
    let (container, seen) = until_cancelled(&rabbit, &broker).await;

    within(ms(15_000), container.stop()).await;

    assert_eq!(seen.all(), [false, true]);
    until_ready(&rabbit, "orders", 1).await;
    assert!(!rabbit.exists("orders.dlq").await);
}

#[tokio::test]
async fn a_call_learns_that_its_channel_is_gone_and_its_message_comes_again() {
    let (rabbit, broker) = setup().await;
    let (_container, seen) = until_cancelled(&rabbit, &broker).await;

    rabbit.close_connections().await;

    assert_eq!(within(ms(20_000), seen.at_least(3)).await, [false, true, false]);
    assert!(!rabbit.exists("orders.dlq").await);
}

/// A container whose calls for the numbers in `slow` take 600 ms.
async fn slow_for(
    broker: &Broker,
    slow: std::ops::Range<usize>,
) -> (ListenerContainer, Seen<String>) {
    let seen = Seen::new();
    let handler = move |State(seen): State<Seen<String>>, delivery: Delivery| {
        let is_slow = slow.contains(&text(&delivery).parse().unwrap());
        async move {
            if is_slow {
                sleep(ms(600)).await;
            }
            seen.push(text(&delivery));
        }
    };
    let container = builder(broker).queue("orders").state(seen.clone()).handler(handler);
    (container.start().await.unwrap(), seen)
}

#[tokio::test]
async fn a_slow_listener_buffers_nothing_and_leaves_the_backlog_to_a_later_replica() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    rabbit.publish_many("orders", numbers(0..200)).await;
    let (_slow, by_slow) = slow_for(&broker, 0..200).await;
    by_slow.at_least(2).await;
    // So no delivery waits for anything but its own call, which is all that a consumer timeout
    // sees.
    assert!(rabbit.unacked().await <= 1);

    let by_fast = Seen::new();
    let fast = builder(&broker).queue("orders").state(by_fast.clone()).handler(note);
    let _fast = fast.start().await.unwrap();

    eventually("all are handled", || async { by_slow.len() + by_fast.len() == 200 }).await;
    assert!(by_fast.len() > 150, "{}", by_fast.len());
}

/// The listener is fast for 20 messages, slow for 9, and then fast again. With nobody else to take
/// its buffer, giving that back could only break the order.
async fn turns_slow(rabbit: &Rabbit) {
    rabbit.publish_many("orders", numbers(0..200)).await;
    let proxy = rabbit.proxy();
    let (_container, seen) = slow_for(&connect(proxy.url()).await, 20..29).await;

    eventually("all are handled", || async { distinct(seen.all()).len() == 200 }).await;
    assert_eq!(seen.all(), numbers(0..200));
    assert_eq!(proxy.received("basic.deliver").len(), 200);
}

#[tokio::test]
async fn a_sole_listener_that_turns_slow_keeps_its_buffer_and_its_order_on_a_quorum_queue() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_quorum("orders").await;
    turns_slow(&rabbit).await;
}

#[tokio::test]
async fn a_sole_listener_that_turns_slow_keeps_its_buffer_and_its_order_on_an_auto_delete_queue() {
    let rabbit = Rabbit::shared().await;
    let options = QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
    let channel = rabbit.channel().await;
    channel.queue_declare("orders".into(), options, Default::default()).await.unwrap();
    turns_slow(&rabbit).await;
}

#[tokio::test]
async fn a_call_that_trips_the_consumer_timeout_does_not_end_the_container() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare("orders", json!({ "x-queue-type": "quorum", "x-consumer-timeout": 1000 })).await;
    rabbit.publish_many("orders", ["hang", "tea"]).await;
    let seen = Seen::new();
    let handler = async |seen: State<Seen<String>>, delivery: Delivery| {
        if delivery.body() == b"hang" && !delivery.redelivered() {
            std::future::pending::<()>().await;
        }
        note(seen, delivery).await;
    };
    let container = builder(&connect(rabbit.url()).await).queue("orders").stop_timeout(ms(200));
    let _container = container.state(seen.clone()).handler(handler).start().await.unwrap();

    let mut handled = seen.at_least(2).await;

    handled.sort();
    assert_eq!(handled[..2], ["hang", "tea"]);
}

#[tokio::test]
async fn a_call_that_is_always_ready_to_go_on_still_meets_its_time_limit() {
    let (rabbit, broker) = setup().await;
    let spin = async || -> () {
        loop {
            tokio::task::coop::consume_budget().await;
        }
    };
    let builder = builder(&broker).queue(Queue::classic("orders")).call_timeout(ms(50));
    let _container = builder.retry(RetryPolicy::no_retries()).handler(spin).start().await.unwrap();
    rabbit.publish("orders", "spin").await;
    until_ready(&rabbit, "orders.dlq", 1).await;
}
