//! Queues, pools of workers, and what each consumer asks of the broker.

use harness::{Fields, eventually};
use rabbit_listener::{Destination, ErrorKind, Message, Queue, QueueState};

use super::script::*;
use crate::support::{setup, until_state};

#[tokio::test]
async fn a_stuck_queue_does_not_hold_up_another() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let _container =
        script.on(&broker, Queue::classic("a")).queue(Queue::classic("b")).start().await.unwrap();
    rabbit.publish("a", "hold").await;
    script.calls.at_least(1).await;
    script.expect_flow(&rabbit, "b").await;
}

#[tokio::test]
async fn by_default_a_queue_has_one_call_at_a_time() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["hold", "next"]).await;
    let container = script.on(&broker, "q").prefetch(10).start().await.unwrap();
    until_ready(&rabbit, "q", 0).await;
    assert_eq!(script.calls.at_least(1).await.len(), 1);
    assert_eq!(container.health().queues[0].workers, 1);

    script.release();
    assert_eq!(script.handled.at_least(2).await, ["hold", "next"]);
}

#[tokio::test]
async fn each_queue_gets_a_pool_with_a_channel_for_each_worker() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let builder = script.on(&broker, Queue::classic("a")).queue(Queue::classic("b"));
    let _container = builder.consumers(3).start().await.unwrap();
    let consumes = proxy.sent("basic.consume");
    let channels: std::collections::HashSet<_> =
        consumes.iter().map(|frame| (frame.connection, frame.channel)).collect();
    assert_eq!((consumes.len(), channels.len()), (6, 6));

    rabbit.publish_many("a", ["hold"; 4]).await;
    rabbit.publish_many("b", ["hold"; 4]).await;
    script.calls.at_least(6).await;
    assert_eq!((rabbit.ready("a").await, rabbit.ready("b").await), (1, 1));
}

#[tokio::test]
async fn cutting_one_containers_connection_touches_no_other() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let _first = script.start(&broker, Queue::classic("a")).await;
    let second = script.start(&broker, Queue::classic("b")).await;
    let mut events = broker.events();
    proxy.cut_connection(proxy.sent("basic.consume")[0].connection);
    until_recovered(&mut events).await;

    script.expect_flow(&rabbit, "b").await;
    assert!(second.health().queues[0].last_error.is_none());
}

#[tokio::test]
async fn nothing_is_published_on_a_connection_that_consumes() {
    let (rabbit, proxy, broker) = proxied().await;
    let _container = Script::new().start(&broker, Queue::classic("q")).await;
    broker.publisher().send(Destination::queue("q"), Message::text("permanent")).await.unwrap();
    rabbit.receive("q.dlq").await;

    let consuming = proxy.sent("basic.consume")[0].connection;
    let publishes = proxy.sent("basic.publish");
    assert!(publishes.len() >= 2 && publishes.iter().all(|frame| frame.connection != consuming));
}

#[tokio::test]
async fn the_consumer_with_the_higher_priority_is_served_first() {
    let ((rabbit, broker), low, high) = (setup().await, Script::new(), Script::new());
    let _low = low.start(&broker, Queue::classic("q")).await;
    let _high = high.on(&broker, "q").consumer_priority(5).prefetch(10).start().await.unwrap();
    rabbit.publish("q", "hold").await;
    eventually("the prefetch is wide, at the same priority", || async {
        let consumers = rabbit.list_consumers().await;
        consumers.iter().any(|consumer| (consumer.prefetch, consumer.priority) == (10, 5))
    })
    .await;
    rabbit.publish_many("q", numbered("n", 0..5)).await;
    high.release();
    high.handled.at_least(6).await;
    assert_eq!(low.calls.len(), 0);
}

#[tokio::test]
async fn consumer_tags_start_with_the_setting() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let _plain = script.start(&broker, Queue::classic("a")).await;
    let _named =
        script.on(&broker, Queue::classic("b")).consumer_tag("billing").start().await.unwrap();
    let mut tags: Vec<_> =
        rabbit.list_consumers().await.into_iter().map(|consumer| consumer.tag).collect();
    tags.sort();
    assert!(tags[0].starts_with("billing-") && tags[1].starts_with("rabbit-listener-"), "{tags:?}");
}

#[tokio::test]
async fn a_second_exclusive_container_stands_by_and_takes_over() {
    let ((rabbit, proxy, broker), first, second) = (proxied().await, Script::new(), Script::new());
    let active = first.on(&broker, Queue::classic("q")).exclusive(true).start().await.unwrap();
    let standby = second.on(&broker, "q").exclusive(true).start().await.unwrap();
    let health = standby.health();
    assert_eq!((health.queues[0].state, health.queues[0].workers), (QueueState::StandingBy, 0));
    assert!(health.is_ready());
    first.expect_flow(&rabbit, "q").await;
    assert_eq!(second.calls.len(), 0);

    active.stop().await;
    until_state(&standby, QueueState::Consuming).await;
    second.expect_flow(&rabbit, "q").await;
    let exclusive = |fields: &Fields| matches!(fields, Fields::Consume { exclusive: true, .. });
    assert!(sent(&proxy, "basic.consume").iter().all(exclusive));
}

#[tokio::test]
async fn an_exclusive_consumer_fails_the_start_of_an_ordinary_one() {
    let ((_rabbit, broker), script) = (setup().await, Script::new());
    let _active = script.on(&broker, Queue::classic("q")).exclusive(true).start().await.unwrap();
    assert_eq!(script.on(&broker, "q").start().await.unwrap_err().kind(), ErrorKind::InUse);
}

#[tokio::test(flavor = "current_thread")]
async fn a_listener_that_never_yields_shares_a_single_thread() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let bodies = numbered("n", 0..2000);
    fill(&rabbit, &broker, Queue::classic("q"), &bodies).await;
    let container = script.start(&broker, "q").await;
    assert_eq!(script.handled.at_least(2000).await, bodies);
    assert_eq!(left_by(&rabbit, &container).await, 0);
}
