//! Priorities on a queue that other clients send to as well.

use harness::{eventually, json, lapin::BasicProperties};
use rabbit_listener::{Destination, Message, Priority, Queue};

use crate::support::{builder, setup};

/// What Spring AMQP sends unless it is told otherwise.
fn from_spring() -> BasicProperties {
    BasicProperties::default().with_priority(0)
}

#[tokio::test]
async fn a_queue_with_more_levels_than_jms_has_can_be_sent_each() {
    let (rabbit, broker) = setup().await;
    rabbit.declare("q", json!({"x-max-priority": 255})).await;
    for level in [9, 10, 255] {
        let message = Message::text(level.to_string()).with_priority(Priority::from_level(level));
        broker.publisher().send(Destination::queue("q"), message).await.unwrap();
    }
    assert_eq!(rabbit.drain_text("q").await, ["255", "10", "9"]);
    assert!(Priority::new(10).unwrap_err().to_string().contains("from_level"));
}

/// From RabbitMQ 4.3, no number is level with both.
#[tokio::test]
async fn on_a_quorum_queue_the_default_is_level_with_no_priority_and_the_lowest_with_spring() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("q").await;
    let publisher = broker.publisher().with_destination(Destination::queue("q"));
    let like_spring = publisher.clone().with_priority(Priority::LOWEST);
    for (theirs, ours) in [(BasicProperties::default(), publisher), (from_spring(), like_spring)] {
        rabbit.publish_with("", "q", "1", theirs.clone()).await;
        ours.send(None, Message::text("2")).await.unwrap();
        rabbit.publish_with("", "q", "3", theirs).await;
        assert_eq!(rabbit.drain_text("q").await, ["1", "2", "3"]);
    }
}

#[tokio::test]
async fn replies_to_springs_requests_do_not_overtake_those_of_a_spring_replica() {
    for out in [Queue::quorum("out"), Queue::classic("out").priorities()] {
        let (rabbit, broker) = setup().await;
        let container = builder(&broker).queue(Queue::quorum("in")).declare(out);
        let container = container.reply_to(Destination::queue("out")).handler(async || "ours");
        let _container = container.start().await.unwrap();
        rabbit.publish_with("", "out", "spring's", from_spring()).await;
        rabbit.publish_with("", "in", "", from_spring()).await;
        eventually("both have replied", || async { rabbit.ready("out").await == 2 }).await;
        assert_eq!(rabbit.drain_text("out").await, ["spring's", "ours"]);
    }
}

#[tokio::test]
async fn a_reply_has_its_own_priority_or_else_its_requests_up_to_the_default() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("out").await;
    let listener = async |own: String| match own.parse() {
        Ok(level) => Message::text("").with_priority(Priority::from_level(level)),
        Err(_) => Message::text(""),
    };
    let container = builder(&broker).queue(Queue::classic("in"));
    let container = container.reply_to(Destination::queue("out")).handler(listener);
    let _container = container.start().await.unwrap();
    let at = |level| BasicProperties::default().with_priority(level);
    for (request, own, level) in
        [(BasicProperties::default(), "", 4), (at(2), "", 2), (at(9), "", 4), (at(0), "4", 4)]
    {
        rabbit.publish_with("", "in", own, request).await;
        assert_eq!(rabbit.receive("out").await.properties.priority(), &Some(level));
    }
}
