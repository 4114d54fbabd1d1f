//! Which acks are written, and that they arrive.

use harness::{Fields, eventually};
use rabbit_listener::Queue;

use super::script::*;
use crate::support::{setup, until_state};

#[tokio::test]
async fn a_stuck_call_holds_up_no_neighbours_ack_and_is_not_acked_with_them() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let bodies = [numbered("hold", 0..1), numbered("n", 1..21)].concat();
    fill(&rabbit, &broker, Queue::classic("q"), bodies).await;
    let container = script.on(&broker, "q").in_flight(4).start().await.unwrap();

    until_sent(&proxy, "basic.ack", 20).await;
    container.stop_within(std::time::Duration::ZERO).await;
    assert_eq!(left(&rabbit, "q").await, 1);
    assert_eq!(rabbit.drain_text("q").await, ["hold 0"]);
}

#[tokio::test]
async fn acks_are_written_while_the_next_call_is_stuck() {
    let single_active = Queue::quorum("q").single_active_consumer();
    for queue in [Queue::classic("q"), single_active] {
        let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
        fill(&rabbit, &broker, queue, ["a", "b", "c", "hold"]).await;
        let _container = script.on(&broker, "q").prefetch(100).start().await.unwrap();
        let third = |ack: &Fields| matches!(ack, Fields::Ack { tag: 3, .. });
        eventually("the third is acked", || async { sent(&proxy, "basic.ack").iter().any(third) })
            .await;
    }
}

#[tokio::test]
async fn a_stuck_key_holds_up_no_ack_of_a_single_active_consumer() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let queue = Queue::classic("q").single_active_consumer();
    fill(&rabbit, &broker, queue, ["first", "hold", "a", "b"]).await;
    let builder = script.on(&broker, "q").in_flight(4);
    let _container =
        builder.order_by(|delivery| Some(delivery.body().to_vec())).start().await.unwrap();
    script.handled.at_least(3).await;
    eventually("only the stuck one is unacked", || async { rabbit.unacked().await == 1 }).await;
}

#[tokio::test]
async fn a_busy_queue_is_acked_many_at_a_time() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["hold"; 200]).await;
    let container = script.on(&broker, "q").prefetch(200).start().await.unwrap();
    eventually("all are buffered", || async { proxy.received("basic.deliver").len() == 200 }).await;
    script.release();
    script.handled.at_least(200).await;

    assert_eq!(left_by(&rabbit, &container).await, 0);
    assert!(proxy.sent("basic.ack").len() < 100);
}

/// The calls end as the stop begins, while the oldest delivery stays open. So each has an ack of
/// its own, and a quorum queue falls behind them.
async fn a_burst_of_acks_arrives(finish_buffered: bool) {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let bodies = [numbered("unavailable", 0..1), numbered("hold", 1..601)].concat();
    fill(&rabbit, &broker, Queue::quorum("q"), bodies).await;
    let builder = script.on(&broker, "q").in_flight(601).finish_buffered(finish_buffered);
    let container = builder.start().await.unwrap();
    until_state(&container, rabbit_listener::QueueState::Stalled).await;
    eventually("all are in calls", || async { container.health().queues[0].in_flight >= 600 })
        .await;

    let release = async { (0..600).for_each(|_| script.release_one()) };
    let (report, ()) = tokio::join!(biased; stop_promptly(&container), release);
    assert!(report.is_clean(), "{report:?}");
    assert_eq!(proxy.sent("basic.ack").len(), 600);
    eventually("the open one is back", || async { rabbit.ready("q").await > 0 }).await;
    assert_eq!(left(&rabbit, "q").await, 1);
}

#[tokio::test]
async fn a_burst_of_single_acks_reaches_a_quorum_queue_before_the_stop_ends() {
    a_burst_of_acks_arrives(false).await;
}

#[tokio::test]
async fn a_burst_of_single_acks_reaches_a_quorum_queue_after_the_consumer_is_cancelled() {
    a_burst_of_acks_arrives(true).await;
}

#[tokio::test]
async fn a_call_that_outlives_its_channel_acks_nothing_on_the_next() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["hold"]).await;
    let container = script.on(&broker, "q").in_flight(2).start().await.unwrap();
    script.calls.at_least(1).await;
    proxy.cut();
    // Both calls have delivery tag 1.
    script.calls.at_least(2).await;

    script.release_one();
    script.handled.at_least(1).await;
    script.expect_flow(&rabbit, "q").await;
    until_sent(&proxy, "basic.ack", 1).await;
    assert_eq!(sent(&proxy, "basic.ack"), [Fields::Ack { tag: 2, multiple: false }]);
    container.stop_within(std::time::Duration::ZERO).await;
    assert_eq!(left(&rabbit, "q").await, 1);
}
