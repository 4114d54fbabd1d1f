use std::sync::{Arc, Mutex, mpsc};

use harness::{PATIENCE, throughout};
use rabbit_listener::{BrokerSettings, Destination, Priority, blocking, testing};

use super::*;
use crate::support::{connect, ms};

#[tokio::test]
async fn in_flight_runs_exactly_that_many_calls_in_each_worker() {
    let (rabbit, broker) = with_queue(0..0).await;
    let probe = Probe::holding(0..100);
    let container = probe.start(on_queue(&broker).consumers(2).in_flight(8)).await;
    publish(&rabbit, 0..100).await;
    probe.begun.at_least(16).await;
    throughout(ms(300), "16 calls run", || async { probe.begun.len() == 16 }).await;
    assert_eq!(container.health().queues[0].in_flight, 16);

    probe.gate.open();
    assert_eq!(sorted(probe.done.at_least(100).await), all(0..100));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn the_calls_of_one_worker_run_on_several_threads_at_once() {
    /// Never yields, so the two calls can meet only from two threads.
    async fn meet(State((here, met)): State<(Seen<()>, Seen<bool>)>, Json(number): Json<u32>) {
        if number == 0 {
            return;
        }
        here.push(());
        let deadline = std::time::Instant::now() + PATIENCE / 2;
        while here.len() < 2 && std::time::Instant::now() < deadline {
            std::thread::sleep(ms(1));
        }
        met.push(here.len() == 2);
    }
    let (_rabbit, broker) = with_queue(0..3).await;
    let met = Seen::new();
    let builder = on_queue(&broker).in_flight(4).state((Seen::new(), met.clone()));
    let _container = builder.handler(meet).start().await.unwrap();
    assert_eq!(met.at_least(2).await, [true, true]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_stuck_call_delays_neither_the_flow_nor_the_acks_of_its_neighbours() {
    let (rabbit, broker) = with_queue(0..1000).await;
    let probe = Probe::holding(5..6);
    let _container = probe.start(on_queue(&broker).in_flight(4).prefetch(10)).await;
    probe.done.at_least(999).await;
    until_counts(&rabbit, 0, 1).await;
    probe.gate.open();
    until_counts(&rabbit, 0, 0).await;
    assert_eq!(sorted(probe.done.all()), all(0..1000));
}

#[tokio::test]
async fn the_limit_on_calls_holds_across_a_reconnect() {
    let (rabbit, broker) = with_queue(0..10).await;
    let probe = Probe::holding(0..10);
    let _container = probe.start(on_queue(&broker).in_flight(3)).await;
    probe.begun.at_least(3).await;
    rabbit.close_connections().await;
    throughout(ms(1000), "3 calls run", || async { probe.begun.len() == 3 }).await;
    probe.gate.open();
    probe.done.at_least(13).await;
}

#[tokio::test]
async fn a_blocking_handler_outlasts_the_heartbeat_limit_on_a_runtime_with_one_thread() {
    let (rabbit, _broker) = with_queue(0..1).await;
    let mut settings = BrokerSettings::from(rabbit.url());
    settings.heartbeat = ms(1000);
    let (release, released) = mpsc::channel::<()>();
    let (released, outcomes) = (Arc::new(Mutex::new(released)), Seen::new());
    let wait = blocking(move |State(outcomes): State<Seen<bool>>| {
        outcomes.push(released.lock().unwrap().recv_timeout(PATIENCE).is_ok());
    });
    let builder = on_queue(&connect(settings).await).state(outcomes.clone());
    let container = builder.handler(wait).start().await.unwrap();

    until_counts(&rabbit, 0, 1).await;
    let untroubled = || async { container.health().queues[0].last_error.is_none() };
    throughout(ms(4000), "the connection lives", untroubled).await;
    release.send(()).unwrap();
    until_counts(&rabbit, 0, 0).await;
    assert_eq!(outcomes.all(), [true]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_blocking_handler_is_retried_and_parked() {
    let handler = blocking(|text: String| assert!(text.is_empty(), "not empty"));
    let report = deliver(testing::builder().handler(handler), Message::text("a")).await;
    assert_parked(&report, 4, "panicked: not empty");
}

/// The order of the calls when 1 to 3 are normal, 10 to 19 expedited, and all are in the buffer.
async fn order_from_a_full_buffer(expedite: bool) -> Vec<u32> {
    let (rabbit, broker) = with_queue(100..101).await;
    let probe = Probe::holding(0..1);
    let _container = probe.start(on_queue(&broker).prefetch(50).expedite(expedite)).await;
    probe.done.at_least(1).await;
    publish(&rabbit, 0..4).await;
    probe.begun.at_least(2).await;
    let publisher = broker.publisher().with_priority(Priority::EXPEDITED);
    let sent = publisher.send_all(Destination::queue(QUEUE), numbered(10..20)).await;
    assert!(sent.iter().all(Result::is_ok));
    until_counts(&rabbit, 0, 14).await;
    probe.gate.open();
    probe.done.at_least(15).await.split_off(2)
}

#[tokio::test]
async fn expedited_messages_overtake_in_the_buffer_without_starving_normal_ones() {
    let order = order_from_a_full_buffer(true).await;
    assert_eq!(order, [10, 11, 12, 13, 1, 14, 15, 16, 17, 2, 18, 19, 3]);
}

#[tokio::test]
async fn by_default_nothing_overtakes_in_the_buffer() {
    assert_eq!(order_from_a_full_buffer(false).await, [all(1..4), all(10..20)].concat());
}
