//! The prefetch opens gradually, and order holds while it does.

use harness::{Fields, Proxy, Rabbit, eventually, lapin::options::*};
use rabbit_listener::{AckMode, Queue};

use super::script::*;
use crate::support::setup;

/// The prefetch of each consumer of `q`, in order.
fn widths(proxy: &Proxy) -> Vec<u16> {
    let (mut width, mut widths) = (0, Vec::new());
    for frame in proxy.frames() {
        match frame.fields {
            Fields::Qos { prefetch, global } => {
                assert!(!global, "quorum queues have no global prefetch");
                width = prefetch;
            }
            Fields::Consume { queue, .. } if queue == "q" => widths.push(width),
            _ => {}
        }
    }
    widths
}

async fn until_width(proxy: &Proxy, width: u16) {
    let what = format!("the prefetch is {width}");
    eventually(&what, || async { widths(proxy).last() == Some(&width) }).await;
}

/// Takes the first `count` messages of `q` and loses the channel, as a crashing consumer would.
async fn crash_on(rabbit: &Rabbit, count: u32, times: usize) {
    for _ in 0..times {
        let channel = rabbit.channel().await;
        for _ in 0..count {
            channel.basic_get("q".into(), BasicGetOptions::default()).await.unwrap().unwrap();
        }
        channel.close(200, "".into()).await.unwrap();
        until_ready(rabbit, "q", count).await;
    }
}

#[tokio::test]
async fn a_fast_listener_opens_the_prefetch_from_1_to_250() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let _container = script.start(&broker, Queue::classic("q")).await;
    assert_eq!(widths(&proxy), [1]);

    rabbit.publish_many("q", numbered("n", 0..1000)).await;
    until_width(&proxy, 250).await;
    until_consumers(&rabbit, "q", 1).await;
}

#[tokio::test]
async fn the_users_prefetch_holds_from_the_start_where_no_limit_can_be_reached() {
    for queue in [Queue::classic("q"), Queue::quorum("q")] {
        let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
        fill(&rabbit, &broker, queue, ["hold"; 30]).await;
        let _container = script.on(&broker, "q").prefetch(20).start().await.unwrap();
        until_ready(&rabbit, "q", 10).await;
        assert_eq!(widths(&proxy), [20]);
    }
}

#[tokio::test]
async fn the_first_delivery_opens_it_to_the_users_prefetch_where_one_can() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::quorum("q").plain(), ["hold"; 30]).await;
    let _container = script.on(&broker, "q").prefetch(20).start().await.unwrap();
    eventually("the buffer is full", || async { rabbit.ready("q").await <= 10 }).await;
    until_sent(&proxy, "basic.cancel", 1).await;

    assert_eq!(widths(&proxy), [1, 20]);
    // The delivery that the first consumer took is the only one beyond the prefetch.
    assert!(proxy.received("basic.deliver").len() <= 21);
}

#[tokio::test]
async fn a_listener_that_has_not_proved_fast_gets_what_its_calls_need() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["hold"; 30]).await;
    let _container = script.on(&broker, "q").in_flight(4).start().await.unwrap();
    script.calls.at_least(4).await;
    assert_eq!(widths(&proxy), [1, 4]);
    assert!(rabbit.ready("q").await >= 24);
}

#[tokio::test]
async fn messages_that_have_used_half_of_a_limit_come_one_at_a_time_until_a_fresh_one_does() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::quorum("q").plain(), numbered("n", 0..5)).await;
    crash_on(&rabbit, 5, 10).await;
    let _container = script.on(&broker, "q").prefetch(50).start().await.unwrap();
    script.handled.at_least(5).await;
    assert_eq!(widths(&proxy), [1]);

    script.expect_flow(&rabbit, "q").await;
    until_width(&proxy, 50).await;
}

#[tokio::test]
async fn a_message_that_the_broker_is_about_to_delete_is_parked_without_a_call() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::quorum("q").plain(), ["killer"]).await;
    crash_on(&rabbit, 1, 16).await;
    let container = script.start(&broker, "q").await;

    assert_eq!(rabbit.receive("q.dlq").await.data, b"killer");
    assert_eq!((left_by(&rabbit, &container).await, script.calls.len()), (0, 0));
}

async fn order_holds_while_widening(queue: Queue, standbys: bool) {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let mut running = vec![script.start(&broker, queue).await];
    if standbys {
        running.push(script.start(&broker, "q").await);
        // A quorum queue can prefer the widest waiting consumer, and this one starts wide.
        let wide = script.on(&broker, "q").ack_mode(AckMode::OnReceipt).prefetch(1000);
        running.push(wide.start().await.unwrap());
    }
    // The first call is held, so that there is a backlog to overtake.
    let bodies = [numbered("hold", 0..1), numbered("slow", 1..20), numbered("n", 20..600)].concat();
    rabbit.publish_many("q", &bodies).await;
    script.release();

    assert_eq!(script.handled.at_least(bodies.len()).await, bodies);
    assert!(script.calls.all().iter().all(|call| !call.redelivered));
    assert!(widths(&proxy).iter().any(|&width| width > 1));
    let deliveries = proxy.received("basic.deliver");
    let taken_over = deliveries.iter().any(|frame| frame.connection != deliveries[0].connection);
    assert!(!taken_over);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn order_holds_while_widening_on_a_classic_queue() {
    order_holds_while_widening(Queue::classic("q"), false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn order_holds_while_widening_on_a_quorum_queue() {
    order_holds_while_widening(Queue::quorum("q"), false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_single_active_consumer_keeps_order() {
    order_holds_while_widening(Queue::classic("q").single_active_consumer(), false).await;
    order_holds_while_widening(Queue::quorum("q").single_active_consumer(), false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_standby_takes_over_on_a_classic_queue() {
    order_holds_while_widening(Queue::classic("q").single_active_consumer(), true).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_standby_takes_over_on_a_quorum_queue() {
    order_holds_while_widening(Queue::quorum("q").single_active_consumer(), true).await;
}

#[tokio::test]
async fn an_auto_delete_queue_survives_widening_in_order() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let options = QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
    rabbit.channel().await.queue_declare("q".into(), options, Default::default()).await.unwrap();
    let bodies = numbered("n", 0..600);
    rabbit.publish_many("q", &bodies).await;
    let _container = script.start(&broker, "q").await;

    assert_eq!(script.handled.at_least(600).await, bodies);
    until_sent(&proxy, "basic.cancel", 1).await;
    script.expect_flow(&rabbit, "q").await;
}

#[tokio::test]
async fn order_holds_on_a_quorum_queue_through_stops_with_a_returned_buffer() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let bodies = numbered("slow", 0..60);
    fill(&rabbit, &broker, Queue::quorum("q"), &bodies).await;
    let container = script.on(&broker, "q").prefetch(20).start().await.unwrap();
    for _ in 0..6 {
        script.handled.at_least(bodies.len().min(script.handled.len() + 2)).await;
        assert!(stop_promptly(&container).await.is_clean());
        until_consumers(&rabbit, "q", 0).await;
        container.start().await.unwrap();
    }
    assert_eq!(script.handled.at_least(60).await, bodies);
}

#[tokio::test]
async fn order_holds_on_a_quorum_queue_through_a_stop_right_after_many_acks() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let bodies = [numbered("slow", 0..80), numbered("linger", 80..81), numbered("n", 81..200)];
    fill(&rabbit, &broker, Queue::quorum("q"), bodies.concat()).await;
    let container = script.on(&broker, "q").prefetch(20).start().await.unwrap();
    script.calls.at_least(81).await;
    proxy.clear_frames();
    stop_promptly(&container).await;
    // What another consumer took would go back on its own, perhaps ahead of the buffer.
    assert!(proxy.sent("basic.consume").is_empty());

    until_consumers(&rabbit, "q", 0).await;
    container.start().await.unwrap();
    assert_eq!(script.handled.at_least(200).await, bodies.concat());
}

#[tokio::test]
async fn twenty_five_restarts_cost_a_quorum_queue_no_message() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::quorum("q"), numbered("linger", 0..100)).await;
    for _ in 0..25 {
        let calls = script.calls.len();
        let container = script.on(&broker, "q").prefetch(100).start().await.unwrap();
        script.calls.at_least(calls + 1).await;
        stop_promptly(&container).await;
    }
    let left = left(&rabbit, "q").await as usize;
    assert_eq!((script.handled.len() + left, rabbit.exists("q.dlq").await), (100, false));
}

#[tokio::test]
async fn an_exclusive_consumer_starts_wide_and_never_lets_go() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let bodies = numbered("n", 0..600);
    fill(&rabbit, &broker, Queue::classic("q"), &bodies).await;
    let _container = script.on(&broker, "q").exclusive(true).start().await.unwrap();
    assert_eq!(script.handled.at_least(600).await, bodies);
    assert_eq!((widths(&proxy), proxy.sent("basic.cancel").len()), (vec![250], 0));
}
