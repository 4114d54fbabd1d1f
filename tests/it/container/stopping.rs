//! A graceful stop, its report, and starting again.

use std::time::Instant;

use harness::{Proxy, eventually, throughout, within};
use rabbit_listener::{
    Binding, Delivery, ErrorKind, Failure, Queue, QueueState, RetryPolicy, State,
};

use super::script::*;
use crate::support::{Seen, builder, ms, setup, until_state};

/// Waits until `count` deliveries have passed the proxy.
async fn until_buffered(proxy: &Proxy, count: usize) {
    eventually("the buffer is full", || async { proxy.received("basic.deliver").len() == count })
        .await;
}

#[tokio::test]
async fn a_stop_finishes_the_running_call_and_returns_the_buffer() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::quorum("q"), numbered("hold", 0..5)).await;
    let container = script.on(&broker, "q").prefetch(10).start().await.unwrap();
    until_buffered(&proxy, 5).await;

    let stop = tokio::spawn({
        let container = container.clone();
        async move { container.stop().await }
    });
    until_state(&container, QueueState::Stopped).await;
    throughout(ms(200), "the stop waits for the call", || async { !stop.is_finished() }).await;
    script.release();
    let report = stop.await.unwrap();

    assert_eq!((counts(report), report.is_clean()), ((1, 4, 0), true));
    assert_eq!(script.called(), ["hold 0"]);
    assert_eq!(left(&rabbit, "q").await, 4);
}

#[tokio::test]
async fn a_stop_acks_and_closes_the_channel_without_cancelling() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["linger", "next"]).await;
    let container = script.on(&broker, "q").prefetch(10).start().await.unwrap();
    until_buffered(&proxy, 2).await;
    proxy.clear_frames();
    stop_promptly(&container).await;

    let wanted = ["basic.ack", "basic.cancel", "channel.close-ok", "connection.close"];
    let methods: Vec<_> = proxy.frames().iter().map(|frame| frame.method).collect();
    let methods: Vec<_> = methods.into_iter().filter(|method| wanted.contains(method)).collect();
    assert_eq!(methods, ["basic.ack", "channel.close-ok", "connection.close"]);
}

#[tokio::test]
async fn the_deadline_aborts_a_call_and_its_message_comes_back() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["hold", "next"]).await;
    let builder = script.on(&broker, "q").prefetch(10).stop_timeout(ms(300));
    let container = builder.start().await.unwrap();
    until_buffered(&proxy, 2).await;

    let began = Instant::now();
    let report = stop_promptly(&container).await;
    assert!(began.elapsed() >= ms(300));
    assert_eq!((counts(report), report.is_clean()), ((0, 1, 1), false));
    script.release();
    assert_eq!(left(&rabbit, "q").await, 2);
    assert_eq!(script.handled.len(), 0, "the call was aborted");
}

#[tokio::test]
async fn a_second_stop_can_bring_the_deadline_forward() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["hold"]).await;
    let container = script.on(&broker, "q").stop_timeout(HOUR).start().await.unwrap();
    script.calls.at_least(1).await;
    let (first, second) = tokio::join!(stop_promptly(&container), container.stop_within(ms(50)));
    assert_eq!((first, first.abandoned), (second, 1));
    assert_eq!(container.stop().await, first);
}

#[tokio::test]
async fn a_call_that_fails_because_of_the_stop_is_returned_and_not_parked() {
    async fn give_up(State(seen): State<Seen<()>>, delivery: Delivery) -> Result<(), Failure> {
        seen.push(());
        delivery.cancelled().await;
        Err(Failure::retry("interrupted"))
    }
    let ((rabbit, broker), seen) = (setup().await, Seen::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["a"]).await;
    let builder = builder(&broker).queue("q").retry(RetryPolicy::no_retries());
    let container = builder.state(seen.clone()).handler(give_up).start().await.unwrap();
    seen.at_least(1).await;

    assert_eq!(counts(stop_promptly(&container).await), (0, 1, 0));
    assert_eq!((left(&rabbit, "q").await, rabbit.exists("q.dlq").await), (1, false));
}

#[tokio::test]
async fn finish_buffered_leaves_the_successor_no_redelivery() {
    for queue in [Queue::classic("q"), Queue::quorum("q")] {
        let ((rabbit, broker), script) = (setup().await, Script::new());
        let bodies = [numbered("slow", 0..10), numbered("hold", 10..200)].concat();
        fill(&rabbit, &broker, queue, &bodies).await;
        let builder = script.on(&broker, "q").prefetch(50).finish_buffered(true);
        let container = builder.start().await.unwrap();
        script.calls.at_least(11).await;

        let (report, ()) =
            tokio::join!(biased; stop_promptly(&container), async { script.release() });
        assert!(report.finished > 1 && report.returned == 0 && report.is_clean(), "{report:?}");
        assert!(script.handled.len() < 200);
        let _successor = script.start(&broker, "q").await;
        assert_eq!(script.handled.at_least(200).await, bodies);
        assert!(script.calls.all().iter().all(|call| !call.redelivered));
    }
}

#[tokio::test]
async fn finish_buffered_keeps_the_deadline() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["hold"; 3]).await;
    let builder = script.on(&broker, "q").prefetch(10).finish_buffered(true);
    let container = builder.start().await.unwrap();
    until_buffered(&proxy, 3).await;
    assert_eq!(counts(within(PROMPT, container.stop_within(ms(200))).await), (0, 2, 1));
    until_ready(&rabbit, "q", 3).await;
}

async fn order_holds_when_the_active_consumer_leaves(queue: Queue, pause: bool) {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let bodies = [numbered("n", 0..50), numbered("hold", 50..51), numbered("n", 51..200)].concat();
    fill(&rabbit, &broker, queue, &bodies).await;
    let active = script.on(&broker, "q").prefetch(5).start().await.unwrap();
    script.calls.at_least(51).await;
    let _standby = script.on(&broker, "q").prefetch(5).start().await.unwrap();

    let leave = async {
        if pause { active.pause().await } else { assert!(active.stop().await.is_clean()) }
    };
    let release = async {
        throughout(ms(200), "the standby waits", || async { script.calls.len() == 51 }).await;
        script.release();
    };
    tokio::join!(leave, release);
    assert_eq!(script.handled.at_least(200).await, bodies);
}

#[tokio::test]
async fn a_stop_keeps_single_active_order() {
    for queue in [Queue::classic("q"), Queue::quorum("q")] {
        order_holds_when_the_active_consumer_leaves(queue.single_active_consumer(), false).await;
    }
}

#[tokio::test]
async fn a_pause_keeps_single_active_order() {
    for queue in [Queue::classic("q"), Queue::quorum("q")] {
        order_holds_when_the_active_consumer_leaves(queue.single_active_consumer(), true).await;
    }
}

#[tokio::test]
async fn a_stopped_container_starts_again() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let container = script.on(&broker, Queue::classic("q")).consumers(2).start().await.unwrap();
    for _ in 0..3 {
        assert!(stop_promptly(&container).await.is_clean());
        rabbit.delete_queue("q").await;
        container.start().await.unwrap();
        container.start().await.unwrap();
        assert_eq!(rabbit.consumers("q").await, 2);
        script.expect_flow(&rabbit, "q").await;
    }
}

#[tokio::test]
async fn dropping_the_last_handle_stops_gracefully() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["linger", "next"]).await;
    let container = script.start(&broker, "q").await;
    script.calls.at_least(1).await;
    drop(container);
    assert_eq!(left(&rabbit, "q").await, 1);
    assert_eq!(script.handled.all(), ["linger"]);
}

#[tokio::test]
async fn run_until_returns_when_another_handle_stops_the_container() {
    let (_rabbit, broker) = setup().await;
    let container = Script::new().start(&broker, Queue::classic("q")).await;
    let run = within(PROMPT, container.run_until(std::future::pending::<()>()));
    let (result, report) = tokio::join!(run, container.stop());
    assert_eq!(result.unwrap(), report);
}

#[tokio::test]
async fn closing_the_broker_stops_the_container_and_fails_run_until() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["linger"]).await;
    let container = script.start(&broker, "q").await;
    script.calls.at_least(1).await;

    let run = within(PROMPT, container.run_until(std::future::pending::<()>()));
    let (result, ()) = tokio::join!(run, broker.close());
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(left(&rabbit, "q").await, 0);
    assert_eq!(container.start().await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_pause_aborts_a_call_that_never_ends_so_that_a_resume_can_go_on() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["hold"]).await;
    let container =
        script.on(&broker, "q").in_flight(4).stop_timeout(ms(200)).start().await.unwrap();
    script.calls.at_least(1).await;

    within(PROMPT, container.pause()).await;
    assert_eq!(left(&rabbit, "q").await, 1);
    within(PROMPT, container.resume()).await;
    script.expect_flow(&rabbit, "q").await;
}

#[tokio::test]
async fn a_stop_during_an_outage_abandons_nothing_that_had_finished() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["linger"]).await;
    let container = script.start(&broker, "q").await;
    script.calls.at_least(1).await;
    proxy.refuse_new();
    proxy.cut();
    script.until_handled("linger").await;

    until_state(&container, QueueState::Recovering).await;
    assert_eq!(counts(stop_promptly(&container).await), (0, 0, 0));
}

#[tokio::test]
async fn a_temporary_queue_that_is_removed_is_deleted() {
    let ((rabbit, broker), queue) = (setup().await, Queue::temporary());
    let binding = Binding::queue(queue.name(), "amq.fanout");
    let container =
        Script::new().on(&broker, queue.clone()).declare(binding).start().await.unwrap();

    container.remove_queue(queue.name()).await.unwrap();
    assert!(!rabbit.exists(queue.name()).await);
    container.add_queue(Queue::classic("q")).await.unwrap();
}
