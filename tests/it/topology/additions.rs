//! The arguments that a quorum queue gets without being asked for, and queues that lack them.

use std::time::Duration;

use harness::{eventually, json};
use rabbit_listener::{Failure, Queue, RetryPolicy};

use crate::support::{Seen, builder, record, setup};

#[tokio::test]
async fn a_quorum_queue_gets_each_addition_unless_it_is_set_or_the_queue_is_plain() {
    let (rabbit, broker) = setup().await;
    let timeout = "x-consumer-disconnected-timeout";
    for (queue, mut arguments) in [
        (Queue::quorum("both"), json!({ "x-delivery-limit": 2_147_483_647, timeout: 1000 })),
        (Queue::quorum("limit").delivery_limit(3), json!({ "x-delivery-limit": 3, timeout: 1000 })),
        (
            Queue::quorum("timeout").argument(timeout, 9),
            json!({ "x-delivery-limit": 2_147_483_647, timeout: 9 }),
        ),
        (Queue::quorum("plain").plain(), json!({})),
    ] {
        broker.declare(queue.clone()).await.unwrap();
        arguments["x-queue-type"] = "quorum".into();
        assert_eq!(rabbit.queue(queue.name()).await.unwrap().arguments, arguments);
    }
}

#[tokio::test]
async fn a_queue_of_the_first_release_keeps_its_arguments_and_its_messages() {
    let (rabbit, broker) = setup().await;
    let released = json!({ "x-queue-type": "quorum" });
    rabbit.declare("q", released.clone()).await;
    rabbit.publish_many("q", ["1", "2"]).await;

    let (queue, seen) = (Queue::quorum("q").bind("amq.direct", "key"), Seen::new());
    broker.declare(queue.clone()).await.unwrap();
    let container = builder(&broker).queue(queue).state(seen.clone()).handler(record::<String>);
    let _running = container.start().await.unwrap();
    rabbit.publish_with("amq.direct", "key", "3", Default::default()).await;

    assert_eq!(seen.at_least(3).await, ["1", "2", "3"]);
    assert_eq!(rabbit.queue("q").await.unwrap().arguments, released);
}

#[tokio::test]
async fn parking_and_delay_queues_do_not_get_the_additions() {
    let (rabbit, broker) = setup().await;
    let container = builder(&broker)
        .queue(Queue::quorum("q"))
        .retry(RetryPolicy::no_retries().delayed([Duration::from_millis(10)]))
        .handler(|| async { Err::<(), _>(Failure::retry("no")) });
    let _running = container.start().await.unwrap();
    rabbit.publish("q", "1").await;
    eventually("it is parked", || async { rabbit.ready("q.dlq").await == 1 }).await;

    let parking = json!({
        "x-queue-type": "quorum", "x-delivery-limit": 2_147_483_647, "x-overflow": "reject-publish",
    });
    let delay = json!({
        "x-queue-type": "quorum", "x-message-ttl": 10, "x-overflow": "reject-publish",
        "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "q",
        "x-dead-letter-strategy": "at-least-once",
    });
    assert_eq!(rabbit.queue("q.dlq").await.unwrap().arguments, parking);
    assert_eq!(rabbit.queue("q.delay.10ms").await.unwrap().arguments, delay);
}
