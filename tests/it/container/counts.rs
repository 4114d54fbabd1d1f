//! Health has what waits on the broker, and how long it has waited.

use std::time::{Duration, SystemTime};

use harness::{Permissions, eventually, throughout};
use rabbit_listener::{
    Delivery, Event, Exhausted, Failure, ListenerContainer, Message, Partitioned, Queue,
    RetryPolicy,
};

use super::script::*;
use crate::support::{builder, connect, ms, setup};

const HOUR: Duration = Duration::from_secs(3600);

/// The backlog, the parked and the delayed.
async fn until_counts(container: &ListenerContainer, expected: [Option<u32>; 3]) {
    eventually(&format!("the counts are {expected:?}"), || async {
        let queue = container.health().queues.remove(0);
        [queue.backlog, queue.parked, queue.delayed] == expected
    })
    .await;
}

#[tokio::test]
async fn the_counts_follow_the_queue_and_its_copies_also_through_a_pause() {
    async fn fail(text: String) -> Result<(), Failure> {
        Err(match &*text {
            "park" => Failure::permanent("no"),
            "much later" => Failure::retry_after(9 * HOUR, "no"),
            _ => Failure::retry("no"),
        })
    }
    let (rabbit, broker) = setup().await;
    let builder = builder(&broker).queue(Queue::quorum("q"));
    let builder = builder.retry(RetryPolicy::no_retries().delayed([HOUR]));
    let container = builder.handler(fail).start().await.unwrap();
    until_counts(&container, [Some(0); 3]).await;

    rabbit.publish_many("q", ["park", "later", "much later"]).await;
    until_counts(&container, [Some(0), Some(1), Some(2)]).await;

    container.pause().await;
    rabbit.publish_many("q", ["waits"; 3]).await;
    rabbit.purge("q.dlq").await;
    until_counts(&container, [Some(3), Some(0), Some(2)]).await;
}

#[tokio::test]
async fn a_new_replica_shows_what_others_have_parked_and_nothing_if_it_discards() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("a.g.dlq").await;
    rabbit.publish_many("a.g.dlq", ["old"; 2]).await;

    let replica = builder(&broker).partitions(Partitioned::new("a", 2).group("g"));
    let replica = replica.handler(async || ()).start().await.unwrap();
    until_counts(&replica, [Some(0), Some(2), Some(0)]).await;

    let discarding = builder(&broker).queue(Queue::temporary());
    let discarding = discarding.retry(RetryPolicy::default().then(Exhausted::Discard));
    let discarding = discarding.handler(async || ()).start().await.unwrap();
    until_counts(&discarding, [Some(0), None, Some(0)]).await;
}

#[tokio::test]
async fn health_asks_nothing_and_a_missing_parking_queue_is_not_asked_about_again() {
    let (_rabbit, proxy, broker) = proxied().await;
    let container = Script::new().start(&broker, Queue::classic("q")).await;
    until_counts(&container, [Some(0); 3]).await;
    proxy.clear_frames();

    throughout(ms(1500), "the broker refuses nothing", || async {
        container.health().is_ready() && proxy.received("channel.close").is_empty()
    })
    .await;
    assert!(proxy.sent("queue.declare").len() <= 1);
}

#[tokio::test]
async fn counting_costs_no_subscription_whatever_the_name_or_the_permissions() {
    let (rabbit, broker) = setup().await;
    let name = "заказы-".repeat(18);
    broker.declare(Queue::classic(&name)).await.unwrap();
    let permissions = Permissions { configure: "dlq$", write: ".*", read: ".*" };
    let user = rabbit.add_user("reader", "secret", permissions).await;
    let broker = connect(user.url).await;
    let events = broker.events();
    let container = Script::new().start(&broker, name.as_str()).await;

    eventually("it has counted", || async { container.health().queues[0].parked == Some(0) }).await;

    broker.close().await;
    let events: Vec<_> = futures::StreamExt::collect(events).await;
    assert!(matches!(events[..], [Event::ConsumerStarted { .. }]), "{events:?}");
}

#[tokio::test]
async fn health_shows_how_old_a_message_was_at_its_call() {
    let (_rabbit, broker) = setup().await;
    let builder = builder(&broker).queue(Queue::classic("q"));
    let container = builder.handler(async |_: Delivery| ()).start().await.unwrap();
    let age = || container.health().queues[0].message_age;
    assert_eq!(age(), None);

    let old = Message::text("").with_timestamp(SystemTime::now() - HOUR);
    broker.publisher().send("q", old).await.unwrap();

    eventually("it has been called", || async { age().is_some() }).await;
    assert!((HOUR..HOUR + harness::PATIENCE).contains(&age().unwrap()), "{:?}", age());
}
