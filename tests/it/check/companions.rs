//! Policies that reach a queue's parking and delay queues.

use std::{cell::Cell, time::Duration};

use harness::{Rabbit, eventually, json, throughout};
use rabbit_listener::{Broker, Failure, ListenerContainer, Queue, QueueState, RetryPolicy};

use super::{bodies, cure, risks, stays_ready, until_ready};
use crate::support::{builder, ms, setup, until_state};

const DELAY_QUEUE: &str = "orders.delay.600s";

/// Every call fails, and its message is parked or delayed.
pub(super) async fn failing(broker: &Broker, delay: Option<Duration>) -> ListenerContainer {
    let fail = async || Err::<(), _>(Failure::retry("out of stock"));
    let container = builder(broker).queue(Queue::quorum("orders"));
    let container = container.circuit_breaker(rabbit_listener::CircuitBreaker::off());
    container.retry(RetryPolicy::no_retries().delayed(delay)).handler(fail).start().await.unwrap()
}

/// Returns how many messages it took. A quorum queue takes a few more than its limit.
async fn until_stalled(rabbit: &Rabbit, container: &ListenerContainer) -> usize {
    let sent = Cell::new(0);
    eventually("the queue stalls", || async {
        rabbit.publish("orders", "tea").await;
        sent.set(sent.get() + 1);
        container.health().queues[0].state == QueueState::Stalled
    })
    .await;
    sent.get()
}

async fn with_delay_queue(delay: Duration) -> (Rabbit, Broker) {
    let (rabbit, broker) = setup().await;
    failing(&broker, Some(delay)).await.stop().await;
    (rabbit, broker)
}

#[tokio::test]
async fn a_policy_that_expires_parked_messages_is_found_before_any_is_parked() {
    let (rabbit, broker) = setup().await;
    let container = failing(&broker, None).await;
    rabbit.set_policy("tidy", "dlq$", json!({ "message-ttl": 100 })).await;
    let expected = ["orders.dlq lose message-ttl"];
    assert_eq!(risks(&rabbit, &["orders"]).await, expected);
    rabbit.publish("orders", "lost").await;
    eventually("it is parked", || rabbit.exists("orders.dlq")).await;
    container.stop().await;
    until_ready(&rabbit, "orders.dlq", 0).await;

    cure(&rabbit, &["orders"], &expected).await;

    let _container = failing(&broker, None).await;
    rabbit.publish("orders", "kept").await;
    stays_ready(&rabbit, "orders.dlq", 1).await;
}

#[tokio::test]
async fn a_capped_parking_queue_drops_messages_or_stalls_its_queue() {
    let (rabbit, broker) = setup().await;
    let container = failing(&broker, None).await;
    rabbit.set_policy("cap", "dlq$", json!({ "max-length": 1, "overflow": "drop-head" })).await;
    rabbit.publish("orders", "lost").await;
    until_ready(&rabbit, "orders.dlq", 1).await;
    rabbit.publish("orders.dlq", "1").await;
    assert_eq!(bodies(&rabbit, "orders.dlq", 1).await, ["1"]);
    assert_eq!(risks(&rabbit, &["orders"]).await, ["orders.dlq lose max-length"]);

    rabbit.set_policy("cap", "dlq$", json!({ "max-length": 1 })).await;
    let sent = until_stalled(&rabbit, &container).await;

    cure(&rabbit, &["orders"], &["orders.dlq stall max-length"]).await;

    until_ready(&rabbit, "orders.dlq", sent).await;
}

#[tokio::test]
async fn a_virtual_host_with_no_room_for_a_parking_queue_stalls_its_queue() {
    let (rabbit, broker) = setup().await;
    let container = failing(&broker, None).await;
    rabbit.limit_vhost("max-connections", 99).await;
    rabbit.limit_vhost("max-queues", 1).await;
    rabbit.publish("orders", "tea").await;
    until_state(&container, QueueState::Stalled).await;

    cure(&rabbit, &["orders"], &["orders.dlq stall queue-limit"]).await;

    until_ready(&rabbit, "orders.dlq", 1).await;
    let path = format!("vhost-limits/{}", rabbit.vhost());
    let limits = rabbit.node().api("GET", &path, json!(null)).await;
    assert_eq!(limits[0]["value"], json!({ "max-connections": 99, "max-queues": 2 }));
}

#[tokio::test]
async fn a_shorter_time_to_live_brings_retries_back_early() {
    let (rabbit, _broker) = with_delay_queue(ms(600_000)).await;
    rabbit.set_policy("tidy", "delay", json!({ "message-ttl": 100 })).await;
    rabbit.publish(DELAY_QUEUE, "early").await;
    until_ready(&rabbit, "orders", 1).await;

    cure(&rabbit, &["orders"], &["orders.delay.600s hurry message-ttl"]).await;

    // The cure also covers a wait that had no queue yet.
    let later = "orders.delay.320s";
    rabbit.declare(later, json!({ "x-queue-type": "quorum" })).await;
    for queue in [DELAY_QUEUE, later] {
        rabbit.publish(queue, "waits").await;
        stays_ready(&rabbit, queue, 1).await;
    }
}

#[tokio::test]
async fn a_capped_delay_queue_refuses_retries() {
    let (rabbit, broker) = setup().await;
    let container = failing(&broker, Some(ms(600_000))).await;
    rabbit.set_policy("cap", "delay", json!({ "max-length": 1 })).await;
    let sent = until_stalled(&rabbit, &container).await;

    cure(&rabbit, &["orders"], &["orders.delay.600s stall max-length"]).await;

    until_ready(&rabbit, DELAY_QUEUE, sent).await;
}

#[tokio::test]
async fn a_delay_queue_that_expires_takes_its_retries_along() {
    let (rabbit, broker) = with_delay_queue(ms(600_000)).await;
    rabbit.publish(DELAY_QUEUE, "lost").await;
    rabbit.set_policy("tidy", "delay", json!({ "expires": 200 })).await;
    eventually("the queue expires", || async { !rabbit.exists(DELAY_QUEUE).await }).await;
    assert_eq!(rabbit.ready("orders").await, 0);

    cure(&rabbit, &["orders"], &["orders.delay.60s lose expires"]).await;

    failing(&broker, Some(ms(600_000))).await.stop().await;
    rabbit.publish(DELAY_QUEUE, "kept").await;
    throughout(ms(1500), "the queue stays", || rabbit.exists(DELAY_QUEUE)).await;
}

#[tokio::test]
async fn drop_head_on_a_delay_queue_deletes_a_retry_that_has_nowhere_to_go() {
    let (rabbit, broker) = with_delay_queue(ms(100)).await;
    let queue = "orders.delay.100ms";
    // With those that are being dead-lettered.
    let stored = async || {
        let query = format!(
            r#"{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"{}">>, queue, <<"{queue}">>)),
            {{ok, {{_, Count}}, _}} =
                ra:local_query(amqqueue:get_pid(Q), fun rabbit_fifo:query_messages_total/1),
            Count"#,
            rabbit.vhost()
        );
        rabbit.node().eval(&query).await
    };
    rabbit.set_policy("drop", "delay", json!({ "overflow": "drop-head" })).await;
    rabbit.delete_queue("orders").await;
    rabbit.publish(queue, "lost").await;
    eventually("the retry is gone", || async { stored().await == 0 }).await;
    broker.declare(Queue::quorum("orders")).await.unwrap();

    cure(&rabbit, &["orders"], &["orders.delay.100ms lose overflow"]).await;

    rabbit.delete_queue("orders").await;
    rabbit.publish(queue, "kept").await;
    until_ready(&rabbit, queue, 0).await;
    throughout(ms(500), "the retry is kept", || async { stored().await == 1 }).await;
    assert_eq!(risks(&rabbit, &[]).await, ["orders.delay.100ms stall dead-letter-route"]);
}
