//! Queues with a single active consumer, which hands over when it leaves.

use harness::json;

use super::*;
use crate::support::ms;

async fn with_single_active_queue(kind: &str) -> (Rabbit, Broker) {
    let (rabbit, broker) = setup().await;
    rabbit.declare(QUEUE, json!({ "x-queue-type": kind, "x-single-active-consumer": true })).await;
    (rabbit, broker)
}

/// No publish follows the first call, since that would wake a queue that has stopped delivering.
async fn a_backlog_is_finished_by(containers: usize, in_flight: usize) {
    let (rabbit, broker) = with_single_active_queue("classic").await;
    let (probe, mut running) = (Probe::holding(0..1), Vec::new());
    for _ in 0..containers {
        running.push(probe.start(on_queue(&broker).in_flight(in_flight)).await);
    }
    publish(&rabbit, 0..100).await;
    probe.gate.open();
    assert_eq!(sorted(probe.done.at_least(100).await), all(0..100));
}

#[tokio::test]
async fn a_backlog_keeps_flowing() {
    a_backlog_is_finished_by(1, 1).await;
    a_backlog_is_finished_by(1, 4).await;
}

#[tokio::test]
async fn a_backlog_keeps_flowing_beside_a_standby() {
    a_backlog_is_finished_by(2, 1).await;
}

#[tokio::test]
async fn a_standby_takes_the_backlog_after_a_stop_that_finishes_its_buffer() {
    let (rabbit, broker) = with_single_active_queue("classic").await;
    let probe = Probe::holding(0..1);
    let builder = || on_queue(&broker).prefetch(1).finish_buffered(true);
    let (active, _standby) = (probe.start(builder()).await, probe.start(builder()).await);
    publish(&rabbit, 0..10).await;
    probe.begun.at_least(1).await;
    tokio::join!(active.stop(), async {
        until_consumers(&rabbit, 1).await;
        probe.gate.open();
    });
    assert_eq!(sorted(probe.done.at_least(10).await), all(0..10));
}

/// Two containers take turns at a queue, by pausing in the middle of a call.
async fn a_single_active_consumer_keeps_order(kind: &str) {
    async fn work(State(seen): State<Seen<u32>>, Json(number): Json<u32>) {
        seen.push(number);
        tokio::time::sleep(ms(1)).await;
        seen.push(number);
    }
    let (rabbit, broker) = with_single_active_queue(kind).await;
    let seen = Seen::new();
    let start = || on_queue(&broker).state(seen.clone()).handler(work).start();
    let containers = [start().await.unwrap(), start().await.unwrap()];
    for round in 0..4 {
        publish(&rabbit, round * 100..(round + 1) * 100).await;
        seen.at_least(round as usize * 200 + 20).await;
        let container = &containers[round as usize % 2];
        container.pause().await;
        container.resume().await;
    }
    let begins_and_ends: Vec<_> = (0..400).flat_map(|number| [number; 2]).collect();
    assert_eq!(seen.at_least(800).await, begins_and_ends);
}

#[tokio::test]
async fn pausing_keeps_the_order_of_a_classic_queue() {
    a_single_active_consumer_keeps_order("classic").await;
}

#[tokio::test]
async fn pausing_keeps_the_order_of_a_quorum_queue() {
    a_single_active_consumer_keeps_order("quorum").await;
}
