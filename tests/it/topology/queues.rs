use std::time::Duration;

use harness::{Permissions, eventually, json};
use rabbit_listener::{Destination, ErrorKind, Message, Overflow, Queue};

use super::assert_fails;
use crate::support::{Seen, builder, connect, record, setup};

#[tokio::test]
async fn classic_and_quorum_queues_are_durable_and_have_their_arguments() {
    let (rabbit, broker) = setup().await;
    let classic = Queue::classic("classic")
        .priorities()
        .message_ttl(Duration::from_secs(60))
        .expires(Duration::from_secs(600))
        .max_length(10)
        .max_length_bytes(1000)
        .overflow(Overflow::RejectPublishDeadLetter)
        .dead_letter_to(Destination::exchange("dead", "key"));
    let quorum = Queue::quorum("quorum")
        .priorities()
        .message_ttl(Duration::ZERO)
        .single_active_consumer()
        .delivery_limit(5)
        .overflow(Overflow::RejectPublish)
        .dead_letter_exchange("dead")
        .argument("x-dead-letter-strategy", "at-least-once");
    let classic_arguments = json!({
        "x-queue-type": "classic", "x-max-priority": 9, "x-message-ttl": 60_000,
        "x-expires": 600_000, "x-max-length": 10, "x-max-length-bytes": 1000,
        "x-overflow": "reject-publish-dlx",
        "x-dead-letter-exchange": "dead", "x-dead-letter-routing-key": "key",
    });
    let quorum_arguments = json!({
        "x-queue-type": "quorum", "x-single-active-consumer": true, "x-delivery-limit": 5,
        "x-overflow": "reject-publish", "x-consumer-disconnected-timeout": 1000,
        "x-dead-letter-exchange": "dead", "x-dead-letter-strategy": "at-least-once",
    });

    for (queue, arguments) in [(classic, classic_arguments), (quorum, quorum_arguments)] {
        broker.declare(queue.clone()).await.unwrap();
        broker.declare(queue.clone()).await.expect("declaring it again changes nothing");
        let declared = rabbit.queue(queue.name()).await.unwrap();
        assert!(declared.durable && !declared.exclusive && !declared.auto_delete);
        assert_eq!((&*declared.kind, declared.arguments), (queue.name(), arguments));
    }
}

#[tokio::test]
async fn a_queue_is_counted_purged_and_deleted() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q").await;
    rabbit.publish_many("q", ["a"; 3]).await;
    assert_eq!(broker.queue_info("q").await.unwrap().messages, 3);
    assert_eq!(broker.purge_queue("q").await.unwrap(), 3);
    assert_eq!(rabbit.ready("q").await, 0);

    let container = builder(&broker).queue("q").consumers(2).handler(|| async {});
    let container = container.start().await.unwrap();
    assert_eq!(broker.queue_info("q").await.unwrap().consumers, 2);
    container.stop().await;

    rabbit.publish_many("q", ["b"; 2]).await;
    assert_eq!(broker.delete_queue("q").await.unwrap(), 2);
    assert!(!rabbit.exists("q").await);
    assert_eq!(broker.delete_queue("q").await.unwrap(), 0);
}

#[tokio::test]
async fn refusals_are_typed_and_name_the_queue_and_the_cause() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q").await;
    assert_fails(broker.queue_info("typo").await, ErrorKind::NotFound, "typo");
    assert_fails(broker.purge_queue("typo").await, ErrorKind::NotFound, "typo");
    assert_fails(broker.declare(Queue::quorum("q")).await, ErrorKind::Mismatch, "x-queue-type");
    let unbindable = Queue::classic("q").bind("typo", "");
    assert_fails(broker.declare(unbindable).await, ErrorKind::NotFound, "typo");

    let rights = Permissions { configure: "^$", ..Permissions::ALL };
    let limited = connect(rabbit.add_user("limited", "password", rights).await.url).await;
    assert_fails(limited.declare(Queue::classic("new")).await, ErrorKind::AccessRefused, "new");
    broker.queue_info("q").await.expect("a refusal harms no later call");
}

#[tokio::test]
async fn what_cannot_be_declared_is_refused_with_the_reason() {
    let (rabbit, broker) = setup().await;
    for (queue, cause) in [
        (Queue::classic("x".repeat(256)), "256 bytes"),
        (Queue::classic(""), "empty"),
        (Queue::classic("a\0b"), "NUL"),
        (Queue::classic("a\nb"), "line break"),
        (Queue::classic("q").argument("x".repeat(256), 1), "256 bytes"),
        (Queue::temporary(), "container"),
        (Queue::from("bare"), "never declared"),
    ] {
        assert_fails(broker.declare(queue).await, ErrorKind::InvalidInput, cause);
    }
    let huge = Queue::classic("q").argument("note", "x".repeat(harness::FRAME_MAX));
    assert_fails(broker.declare(huge).await, ErrorKind::TooLarge, "frame");
    assert!(rabbit.list_queues().await.is_empty());
    broker.declare(Queue::classic("x".repeat(255))).await.unwrap();
}

#[tokio::test]
async fn a_durable_subscription_collects_matching_topics_while_nobody_listens() {
    let (rabbit, broker) = setup().await;
    broker.declare(Queue::quorum("billing").subscribe("orders.*.created")).await.unwrap();
    for topic in ["orders.eu.created", "orders.eu.paid", "orders.us.created"] {
        broker.publisher().send(Destination::topic(topic), Message::text(topic)).await.unwrap();
    }
    assert_eq!(rabbit.drain_text("billing").await, ["orders.eu.created", "orders.us.created"]);
}

#[tokio::test]
async fn each_temporary_subscription_gets_a_copy_and_ends_with_its_container() {
    let (rabbit, broker) = setup().await;
    let seen = Seen::new();
    let subscribe = || {
        let queue = Queue::temporary().subscribe("prices.#");
        builder(&broker).queue(queue).state(seen.clone()).handler(record::<String>).start()
    };
    let containers = [subscribe().await.unwrap(), subscribe().await.unwrap()];
    broker.publisher().send(Destination::topic("prices.eur"), Message::text("1")).await.unwrap();
    assert_eq!(seen.at_least(2).await, ["1", "1"]);
    assert!(rabbit.list_queues().await.iter().all(|queue| queue.exclusive));

    for container in containers {
        container.stop().await;
    }
    eventually("the queues are gone", || async { rabbit.list_queues().await.is_empty() }).await;
}

#[tokio::test]
async fn a_call_that_the_broker_never_answers_times_out() {
    let rabbit = harness::Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let mut settings = rabbit_listener::BrokerSettings::from(proxy.url());
    settings.timeout = Duration::from_millis(500);
    let broker = connect(settings).await;
    proxy.stall();
    assert_fails(broker.declare(Queue::classic("q")).await, ErrorKind::Timeout, "500ms");
}

#[tokio::test]
async fn a_closed_broker_handle_says_so() {
    let (_rabbit, broker) = setup().await;
    broker.clone().close().await;
    assert_fails(broker.queue_info("q").await, ErrorKind::Closed, "closed");
}
