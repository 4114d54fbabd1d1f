//! What becomes of a message, in scenarios that Spring's container is tested in too.

use std::time::Duration;

use harness::{eventually, json, lapin::BasicProperties};
use rabbit_listener::{
    AckHandle, AckMode, Delivery, Destination, Exhausted, Failure, Json, Message, RetryPolicy,
    State,
};

use super::{Work, encoded, obey};
use crate::support::{Seen, ms};

#[tokio::test]
async fn an_unknown_charset_is_parked_intact_with_automatic_and_manual_acks() {
    let work = Work::new().await;
    let automatic = work.builder().handler(async |_: String| {});
    let manual = async |handle: AckHandle, _: String| handle.ack();
    for builder in [automatic, work.builder().ack_mode(AckMode::Manual).handler(manual)] {
        let container = builder.start().await.unwrap();
        let reason = work.reason_for_parking(b"hello", encoded("nonsense")).await;
        assert!(reason.contains("nonsense"), "{reason}");
        work.assert_settled(container).await;
    }
}

#[tokio::test]
async fn an_undecodable_message_that_was_dead_lettered_before_is_parked_and_not_dropped() {
    let work = Work::new().await;
    let back = json!({"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "work"});
    work.rabbit.declare("waiting", back).await;
    let container = work.record_text(work.builder()).await;
    work.rabbit.publish("waiting", b"\xff").await;

    let parked = work.rabbit.receive("work.dlq").await;
    assert_eq!(parked.data, b"\xff");
    assert!(parked.properties.headers().as_ref().unwrap().contains_key("x-original-death"));
    work.assert_settled(container).await;
}

#[tokio::test]
async fn bad_json_is_settled_alone_while_an_earlier_call_is_pending() {
    let work = Work::with_dead_letters().await;
    work.rabbit.publish_many("work", ["1", "{"]).await;
    let builder = work.builder().in_flight(2).retry(RetryPolicy::default().then(Exhausted::Reject));
    let container =
        builder.handler(|_: Json<u8>| std::future::pending::<()>()).start().await.unwrap();
    assert_eq!(work.rabbit.receive("dead").await.data, b"{");

    container.stop_within(Duration::ZERO).await;
    assert_eq!(work.rabbit.receive("work").await.data, b"1");
    assert_eq!(work.rabbit.ready("dead").await, 0);
}

/// Sends a request to a listener that prepares a reply before it obeys, and returns the reply.
async fn reply_to(text: &str, policy: RetryPolicy) -> Message {
    let work = Work::new().await;
    let listener = async |seen: State<Seen<String>>, delivery: Delivery, text: String| {
        let reply = Message::text(format!("call {}", seen.len() + 1));
        let reply = reply.with_header("__TypeId__", "answer");
        delivery.reply(reply.with_header("redelivered", delivery.redelivered()));
        obey(seen, text).await
    };
    let builder = work.builder().retry(policy).state(work.seen.clone());
    let _container = builder.handler(listener).start().await.unwrap();
    work.broker.publisher().request(Destination::queue("work"), Message::text(text)).await.unwrap()
}

#[tokio::test]
async fn a_request_that_fails_once_gets_only_the_reply_of_the_call_that_succeeds() {
    let reply = reply_to("once", RetryPolicy::default()).await;
    assert_eq!(reply.to_text().unwrap(), "call 2");
    assert_eq!(reply.headers().get_str("__TypeId__"), Some("answer"));
}

#[tokio::test]
async fn a_requeue_overrides_a_policy_that_rejects_and_the_request_is_answered() {
    let reply = reply_to("requeue", RetryPolicy::no_retries().then(Exhausted::Reject)).await;
    assert_eq!(reply.to_text().unwrap(), "call 2");
    assert_eq!(reply.headers().get("redelivered"), Some(&true.into()));
}

#[tokio::test]
async fn a_batch_that_fails_once_comes_again_item_by_item() {
    let (work, calls) = (Work::new().await, Seen::new());
    work.rabbit.publish_many("work", ["a", "b", "c", "d"]).await;
    let fail_first = async |State(calls): State<Seen<String>>, texts: Vec<String>| {
        calls.push(texts.concat());
        if calls.len() == 1 { Err(Failure::retry("no")) } else { Ok(()) }
    };
    let builder = work.builder().batch(4, Duration::from_secs(600)).state(calls.clone());
    let container = builder.batch_handler(fail_first).start().await.unwrap();
    assert_eq!(calls.at_least(5).await, ["abcd", "a", "b", "c", "d"]);
    work.assert_settled(container).await;
}

/// Gives four texts to a batch listener that obeys each, until it has seen `count`. Returns the
/// texts that it saw after the first call, and those that were dead-lettered.
async fn retried_and_dead(texts: [&str; 4], count: usize) -> (Vec<String>, Vec<String>) {
    let work = Work::with_dead_letters().await;
    work.rabbit.publish_many("work", texts).await;
    let obey_each = async |seen: State<Seen<String>>, texts: Vec<String>| {
        futures::future::join_all(texts.into_iter().map(|text| obey(seen.clone(), text))).await
    };
    let builder = work.builder().batch(4, Duration::from_secs(600)).state(work.seen.clone());
    let container = builder.batch_handler(obey_each).start().await.unwrap();
    work.seen.at_least(count).await;
    work.assert_settled(container).await;

    let rejected = texts.iter().filter(|text| text.starts_with("reject")).count() as u32;
    eventually("they are dead-lettered", || async { work.rabbit.ready("dead").await >= rejected })
        .await;
    let mut retried = work.seen.all().split_off(4);
    retried.sort();
    (retried, work.rabbit.drain_text("dead").await)
}

#[tokio::test]
async fn a_batch_can_accept_two_items_and_reject_two() {
    let (retried, dead) = retried_and_dead(["a", "b", "reject c", "reject d"], 4).await;
    assert_eq!(dead, ["reject c", "reject d"]);
    assert!(retried.is_empty(), "{retried:?}");
}

#[tokio::test]
async fn a_batch_can_reject_one_item_and_retry_the_rest() {
    let (retried, dead) = retried_and_dead(["once a", "reject b", "once c", "once d"], 7).await;
    assert_eq!(dead, ["reject b"]);
    assert_eq!(retried, ["once a", "once c", "once d"]);
}

/// Ten messages without ids always fail, under a policy of two retries and no circuit breaker.
async fn each_is_called_three_times_and_parked(policy: RetryPolicy) {
    let work = Work::new().await;
    let messages = std::iter::repeat_n(("always", BasicProperties::default()), 10);
    work.rabbit.publish_many_with("", "work", messages).await;
    let builder = work.builder().retry(policy).state(work.seen.clone());
    let builder = builder.circuit_breaker(rabbit_listener::CircuitBreaker::off());
    let container = builder.handler(obey).start().await.unwrap();
    eventually("all are parked", || async { work.rabbit.ready("work.dlq").await == 10 }).await;
    assert!(container.health().is_ready());
    work.assert_settled(container).await;
    assert_eq!(work.seen.len(), 30);
}

#[tokio::test]
async fn ten_failing_messages_with_two_retries_make_thirty_calls_and_ten_copies() {
    each_is_called_three_times_and_parked(RetryPolicy::no_retries().in_process([ms(1); 2])).await;
}

#[tokio::test]
async fn retries_through_the_broker_need_no_message_ids() {
    each_is_called_three_times_and_parked(RetryPolicy::no_retries().delayed([ms(20); 2])).await;
}
