//! Health is the current state.

use harness::{eventually, json, throughout};
use rabbit_listener::{Queue, QueueState};

use super::script::*;
use crate::support::{ms, setup, until_state};

#[tokio::test]
async fn health_follows_a_container_through_a_pause_and_a_stop() {
    let (_rabbit, broker) = setup().await;
    let builder = Script::new().on(&broker, Queue::classic("q")).consumers(2);
    let container = builder.start().await.unwrap();
    let now = || {
        let health = container.health();
        let queue = &health.queues[0];
        (queue.state, queue.wanted_workers, queue.workers, health.is_ready(), health.is_live())
    };
    assert_eq!(now(), (QueueState::Consuming, 2, 2, true, true));
    container.pause().await;
    assert_eq!(now(), (QueueState::Paused, 0, 0, true, true));
    container.resume().await;
    assert_eq!(now(), (QueueState::Consuming, 2, 2, true, true));
    container.stop().await;
    assert_eq!(now(), (QueueState::Stopped, 0, 0, false, false));
}

#[tokio::test]
async fn a_missing_queue_is_unready_with_its_cause_and_since_when() {
    let (rabbit, proxy, broker) = proxied().await;
    rabbit.declare_classic("q").await;
    let container = Script::new().on(&broker, "q").consumers(2).start().await.unwrap();
    let before = std::time::SystemTime::now();
    rabbit.delete_queue("q").await;
    let first = until_trouble(&container, "no queue").await;
    assert!(first.since >= before && first.until.is_none());

    let attempts = proxy.sent("queue.declare").len();
    until_sent(&proxy, "queue.declare", attempts + 3).await;
    let health = container.health();
    let queue = &health.queues[0];
    assert_eq!((queue.state, queue.wanted_workers, queue.workers), (QueueState::Recovering, 2, 0));
    assert_eq!(queue.last_error.as_ref().unwrap().since, first.since);
    assert!(!health.is_ready() && health.is_live());

    rabbit.declare_classic("q").await;
    assert_eq!(until_state(&container, QueueState::Consuming).await.workers, 2);
    assert!(container.health().is_ready());
    let ended = || container.health().queues[0].last_error.as_ref().unwrap().until;
    eventually("the error is marked as over", || async { ended() >= Some(first.since) }).await;
}

#[tokio::test]
async fn a_connection_without_a_confirmed_consumer_is_still_recovering() {
    let (_rabbit, proxy, broker) = proxied().await;
    let container = Script::new().start(&broker, Queue::classic("q")).await;
    let held = proxy.stall_before("basic.consume");
    proxy.cut();
    held.fired().await;
    throughout(ms(200), "it is not ready", || async { !container.health().is_ready() }).await;
    proxy.resume();
    until_state(&container, QueueState::Consuming).await;
}

#[tokio::test]
async fn health_shows_the_calls_in_flight_and_the_age_of_the_oldest_delivery() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let container = script.on(&broker, Queue::classic("q")).in_flight(3).start().await.unwrap();
    let queue = || container.health().queues.remove(0);
    assert_eq!((queue().in_flight, queue().oldest_unacked), (0, None));

    let sent = std::time::Instant::now();
    rabbit.publish_many("q", ["hold"; 2]).await;
    eventually("two calls have run for a while", || async {
        queue().in_flight == 2 && queue().oldest_unacked > Some(ms(200))
    })
    .await;
    // The age is kept in whole milliseconds.
    assert!(queue().oldest_unacked.unwrap() <= sent.elapsed() + ms(1));

    script.release();
    eventually("nothing is held", || async {
        (queue().in_flight, queue().oldest_unacked) == (0, None)
    })
    .await;
}

#[tokio::test]
async fn health_serializes() {
    let (_rabbit, broker) = setup().await;
    let builder = Script::new().on(&broker, Queue::classic("q")).name("billing");
    let container = builder.start().await.unwrap();
    eventually("it has counted", || async { container.health().queues[0].parked.is_some() }).await;
    let queue = json!({
        "queue": "q",
        "state": "consuming",
        "wanted_workers": 1,
        "workers": 1,
        "in_flight": 0,
        "backlog": 0,
        "parked": 0,
        "delayed": 0,
        "message_age_seconds": null,
        "oldest_unacked_seconds": null,
        "last_error": null,
    });
    assert_eq!(
        serde_json::to_value(container.health()).unwrap(),
        json!({ "name": "billing", "running": true, "publishing_blocked": null, "queues": [queue] })
    );
}
