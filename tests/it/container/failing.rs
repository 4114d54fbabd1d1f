//! What each kind of failure, and each last action, does with a message.

use std::time::{Duration, SystemTime};

use harness::{
    Fields, Rabbit, eventually,
    lapin::{BasicProperties, types::AMQPValue},
};
use rabbit_listener::{
    Broker, Destination, Exhausted, Failure, Json, Queue, QueueState, RetryPolicy,
};

use super::script::*;
use crate::support::{builder, ms, setup, until_state};

/// Fills `q`, which dead-letters to `dead`.
async fn fill_with_dead_lettering(rabbit: &Rabbit, broker: &Broker, body: &str) {
    rabbit.declare_classic("dead").await;
    let queue = Queue::classic("q").dead_letter_to(Destination::queue("dead"));
    fill(rabbit, broker, queue, [body]).await;
}

#[tokio::test]
async fn by_default_a_failure_is_retried_three_times_and_parked_with_its_story() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let container = script.start(&broker, Queue::quorum("q").bind("amq.direct", "key")).await;
    let began = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    rabbit.publish_with("amq.direct", "key", "fail", BasicProperties::default()).await;

    let parked = rabbit.receive("q.dlq").await;
    let calls = script.calls.all();
    assert_eq!(calls.iter().map(|call| call.attempt).collect::<Vec<_>>(), [1, 2, 3, 4]);
    for (pair, wait) in calls.windows(2).zip([100, 400, 1600]) {
        assert!(pair[1].at - pair[0].at >= ms(wait));
    }
    assert_eq!(parked.data, b"fail");
    assert_eq!(text_header(&parked, "x-exception-message"), "it failed");
    assert_eq!(text_header(&parked, "x-original-exchange"), "amq.direct");
    assert_eq!(text_header(&parked, "x-original-routingKey"), "key");
    assert_eq!(header(&parked, "retry-count"), Some(AMQPValue::LongLongInt(4)));
    assert!(matches!(header(&parked, "x-failed-at"), Some(AMQPValue::Timestamp(at)) if at > began));
    assert_eq!(left_by(&rabbit, &container).await, 0);
}

#[tokio::test]
async fn a_retry_that_succeeds_keeps_its_place_and_parks_nothing() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["a", "flaky", "b"]).await;
    let container = script.on(&broker, "q").prefetch(10).start().await.unwrap();
    script.handled.at_least(3).await;
    assert_eq!(script.called(), ["a", "flaky", "flaky", "b"]);
    assert_eq!((left_by(&rabbit, &container).await, rabbit.exists("q.dlq").await), (0, false));
}

#[tokio::test]
async fn a_permanent_failure_is_parked_after_one_call() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["permanent"]).await;
    let container = script.start(&broker, "q").await;
    let parked = rabbit.receive("q.dlq").await;
    assert_eq!(text_header(&parked, "x-exception-message"), "it is hopeless");
    assert_eq!((left_by(&rabbit, &container).await, script.calls.len()), (0, 1));
}

#[tokio::test]
async fn a_body_that_does_not_decode_is_parked_without_a_retry() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q.dlq").await;
    fill(&rabbit, &broker, Queue::classic("q"), ["{"]).await;
    let builder = builder(&broker).queue("q").retry(RetryPolicy::default().in_process([HOUR]));
    let _container = builder.handler(async |_: Json<u32>| {}).start().await.unwrap();
    assert_eq!(rabbit.receive("q.dlq").await.data, b"{");
}

#[tokio::test]
async fn anyhow_and_boxed_errors_are_retried_and_parked_with_their_causes() {
    async fn listener(body: String) -> Result<(), Failure> {
        if body == "anyhow" {
            Err(anyhow::anyhow!("the cause").context("the context"))?;
        }
        Err(Box::<dyn std::error::Error + Send + Sync>::from("boxed"))?
    }
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q.dlq").await;
    fill(&rabbit, &broker, Queue::classic("q"), ["anyhow", "box"]).await;
    let builder = builder(&broker).queue("q").retry(one_retry());
    let _container = builder.handler(listener).start().await.unwrap();
    for text in ["the context: the cause", "boxed"] {
        let parked = rabbit.receive("q.dlq").await;
        assert_eq!(text_header(&parked, "x-exception-message"), text);
        assert_eq!(header(&parked, "retry-count"), Some(AMQPValue::LongLongInt(2)));
    }
}

#[tokio::test]
async fn a_rejection_goes_to_the_queues_own_dead_lettering_at_once() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill_with_dead_lettering(&rabbit, &broker, "reject").await;
    let _container = script.start(&broker, "q").await;
    assert_eq!(text_header(&rabbit.receive("dead").await, "x-first-death-reason"), "rejected");
    assert_eq!(sent(&proxy, "basic.reject"), [Fields::Reject { tag: 1, requeue: false }]);
    assert_eq!((script.calls.len(), rabbit.exists("q.dlq").await), (1, false));
}

#[tokio::test]
async fn a_requeue_goes_through_the_broker_after_a_pause() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["requeue"]).await;
    let container = script.start(&broker, "q").await;
    let calls = script.calls.at_least(2).await;
    assert!(calls[1].redelivered && calls[1].at - calls[0].at >= ms(500));
    assert_eq!(sent(&proxy, "basic.reject")[0], Fields::Reject { tag: 1, requeue: true });

    script.release();
    script.until_handled("requeue").await;
    assert_eq!(left_by(&rabbit, &container).await, 0);
}

#[tokio::test]
async fn a_message_that_is_requeued_again_and_again_is_parked_before_the_broker_deletes_it() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::quorum("q"), ["requeue"]).await;
    let container = script.start(&broker, "q").await;
    assert_eq!(text_header(&rabbit.receive("q.dlq").await, "x-exception-message"), "not now");
    assert_eq!((left_by(&rabbit, &container).await, script.calls.len()), (0, 10));
}

#[tokio::test]
async fn an_unavailable_dependency_stalls_the_queue_and_uses_up_no_retry() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["unavailable", "next"]).await;
    let builder = script.on(&broker, "q").prefetch(10).retry(RetryPolicy::no_retries());
    let container = builder.start().await.unwrap();
    let health = until_state(&container, QueueState::Stalled).await;
    assert_mentions(health.last_error.unwrap().error, "the store is down");
    assert!(!container.health().is_ready());

    script.release();
    assert_eq!(script.handled.at_least(2).await, ["unavailable", "next"]);
    until_state(&container, QueueState::Consuming).await;
    assert!(script.calls.all().iter().all(|call| call.attempt == 1 && !call.redelivered));
}

#[tokio::test]
async fn exhausted_messages_can_be_parked_in_another_queue_or_through_an_exchange() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    broker.declare(Queue::classic("bound").bind("amq.direct", "errors")).await.unwrap();
    for (place, queue) in [
        (Destination::queue("made-at-need"), "made-at-need"),
        (Destination::exchange("amq.direct", "errors"), "bound"),
    ] {
        fill(&rabbit, &broker, Queue::classic("q"), ["fail"]).await;
        let policy = one_retry().then(Exhausted::ParkIn(place));
        let container = script.on(&broker, "q").retry(policy).start().await.unwrap();
        assert_eq!(rabbit.receive(queue).await.data, b"fail");
        assert_eq!(left_by(&rabbit, &container).await, 0);
    }
    assert!(!rabbit.exists("q.dlq").await);
}

#[tokio::test]
async fn exhausted_messages_can_be_rejected() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill_with_dead_lettering(&rabbit, &broker, "fail").await;
    let policy = one_retry().then(Exhausted::Reject);
    let _container = script.on(&broker, "q").retry(policy).start().await.unwrap();
    assert_eq!(rabbit.receive("dead").await.data, b"fail");
    assert_eq!((script.calls.len(), rabbit.exists("q.dlq").await), (2, false));
}

#[tokio::test]
async fn exhausted_messages_can_be_discarded() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill_with_dead_lettering(&rabbit, &broker, "fail").await;
    let policy = one_retry().then(Exhausted::Discard);
    let container = script.on(&broker, "q").retry(policy).start().await.unwrap();
    script.expect_flow(&rabbit, "q").await;
    assert_eq!((left_by(&rabbit, &container).await, script.calls.len()), (0, 3));
    assert_eq!((rabbit.ready("dead").await, rabbit.exists("q.dlq").await), (0, false));
}

#[tokio::test]
async fn a_temporary_queues_failure_is_rejected_and_leaves_nothing_behind() {
    let ((rabbit, proxy, broker), script, queue) =
        (proxied().await, Script::new(), Queue::temporary());
    let container = script.start(&broker, queue.clone()).await;
    rabbit.publish(queue.name(), "permanent").await;
    until_sent(&proxy, "basic.reject", 1).await;
    assert_eq!(sent(&proxy, "basic.reject"), [Fields::Reject { tag: 1, requeue: false }]);
    container.stop().await;
    eventually("no queue is left", || async { rabbit.list_queues().await.is_empty() }).await;
}

#[tokio::test]
async fn a_call_that_hangs_fails_at_the_call_timeout() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    rabbit.declare_classic("q.dlq").await;
    fill(&rabbit, &broker, Queue::classic("q"), ["hold"]).await;
    let builder = script.on(&broker, "q").call_timeout(Duration::from_millis(50));
    let _container = builder.retry(one_retry()).start().await.unwrap();
    let parked = rabbit.receive("q.dlq").await;
    assert_mentions(text_header(&parked, "x-exception-message"), "timed out");
    assert_eq!(script.calls.len(), 2);
}
