//! A stop ends whatever the container is waiting for.

use harness::{Rabbit, eventually, within};
use rabbit_listener::{Destination, Event, Exhausted, Queue, QueueState, RetryPolicy};

use super::script::*;
use crate::support::{connect, ms, setup, until_state};

/// Stops while a message waits, and expects it back in its queue.
async fn a_stop_returns(body: &str, policy: RetryPolicy, state: QueueState) {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), [body]).await;
    let container = script.on(&broker, "q").retry(policy).start().await.unwrap();
    script.calls.at_least(1).await;
    until_state(&container, state).await;

    let report = stop_promptly(&container).await;
    assert_eq!((counts(report), report.is_clean()), ((0, 1, 0), true));
    assert_eq!(left(&rabbit, "q").await, 1);
}

#[tokio::test]
async fn a_stop_interrupts_the_wait_for_a_retry() {
    a_stop_returns("fail", RetryPolicy::default().in_process([HOUR]), QueueState::Consuming).await;
}

#[tokio::test]
async fn a_stop_interrupts_the_wait_for_a_dependency() {
    a_stop_returns("unavailable", RetryPolicy::default(), QueueState::Stalled).await;
}

#[tokio::test]
async fn a_stop_interrupts_parking_that_is_impossible() {
    let nowhere = Exhausted::ParkIn(Destination::exchange("missing", "key"));
    a_stop_returns("permanent", RetryPolicy::default().then(nowhere), QueueState::Stalled).await;
}

#[tokio::test]
async fn a_stop_interrupts_the_backoff_of_an_outage() {
    let (_rabbit, proxy, broker) = proxied().await;
    let container = Script::new().start(&broker, Queue::classic("q")).await;
    proxy.refuse_new();
    proxy.cut();
    eventually("it has dialled twice", || async { proxy.total_connections() >= 4 }).await;
    assert!(stop_promptly(&container).await.is_clean());
}

#[tokio::test]
async fn a_stop_interrupts_a_handshake_that_gets_no_answer() {
    let (_rabbit, proxy, broker) = proxied().await;
    let container = Script::new().start(&broker, Queue::classic("q")).await;
    proxy.silence_new();
    proxy.cut();
    eventually("it dials", || async { proxy.total_connections() >= 3 }).await;
    assert!(stop_promptly(&container).await.is_clean());
}

#[tokio::test]
async fn a_stop_on_a_half_open_socket_ends_at_the_deadline_and_says_so() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["linger"]).await;
    let container = script.on(&broker, "q").stop_timeout(ms(300)).start().await.unwrap();
    script.calls.at_least(1).await;
    proxy.stall();

    let report = stop_promptly(&container).await;
    assert!(report.acks_unconfirmed && !report.is_clean(), "{report:?}");
    proxy.resume();
    eventually("its socket is closed", || async { proxy.open_connections() == 1 }).await;
}

#[tokio::test]
async fn under_a_memory_alarm_acks_flow_and_a_stop_ends() {
    let (rabbit, script) = (Rabbit::exclusive().await, Script::new());
    let broker = connect(rabbit.url()).await;
    rabbit.declare_classic("q.dlq").await;
    let bodies = [numbered("permanent", 0..1), numbered("n", 1..101)].concat();
    fill(&rabbit, &broker, Queue::classic("q"), bodies).await;
    let mut events = broker.events();
    rabbit.memory_alarm(true).await;
    let container = script.on(&broker, "q").prefetch(10).start().await.unwrap();

    script.handled.at_least(100).await;
    next_event(&mut events, |event| matches!(event, Event::Blocked { .. }).then_some(())).await;
    assert_mentions(container.health().publishing_blocked.unwrap(), "memory");
    let report = stop_promptly(&container).await;
    assert!(report.returned == 1 && report.is_clean(), "{report:?}");
    assert_eq!(left(&rabbit, "q").await, 1);

    rabbit.memory_alarm(false).await;
    next_event(&mut events, |event| matches!(event, Event::Unblocked).then_some(())).await;
    assert_eq!(container.health().publishing_blocked, None);
    within(PROMPT, broker.close()).await;
}
