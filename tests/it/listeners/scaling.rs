use std::time::Instant;

use futures::{FutureExt, StreamExt};
use harness::throughout;
use rabbit_listener::Event;

use super::*;
use crate::support::ms;

fn wanted(container: &ListenerContainer) -> usize {
    container.health().queues[0].wanted_workers
}

#[tokio::test]
async fn a_backlog_grows_the_pool_and_idleness_shrinks_it_with_no_flapping_and_no_duplicate() {
    let (rabbit, broker) = with_queue(0..0).await;
    let (probe, mut events) = (Probe::holding(0..500), broker.events());
    let _container = probe.start(on_queue(&broker).consumers(1..=8).idle_time(ms(300))).await;
    let burst = Instant::now();
    publish(&rabbit, 0..500).await;
    probe.begun.at_least(8).await;
    println!("8 workers {:?} after the burst", burst.elapsed());
    assert_eq!(rabbit.consumers(QUEUE).await, 8);

    probe.gate.open();
    until_consumers(&rabbit, 1).await;
    assert_eq!(sorted(probe.done.at_least(500).await), all(0..500));
    let mut sizes = Vec::new();
    while let Some(event) = events.next().now_or_never().flatten() {
        if let Event::Scaled { to, .. } = event {
            sizes.push(to);
        }
    }
    // The steps down depend on how many workers were still busy.
    let shrinks = sizes[2..].is_sorted_by(|earlier, later| earlier > later);
    assert!(sizes.starts_with(&[2, 4, 8]) && shrinks && sizes.ends_with(&[1]), "{sizes:?}");
}

#[tokio::test]
async fn a_burst_that_fits_in_one_workers_buffer_still_grows_the_pool() {
    async fn work(State(done): State<Seen<u32>>, Json(number): Json<u32>) {
        if number >= 100 {
            tokio::time::sleep(ms(200)).await;
        }
        done.push(number);
    }
    let (rabbit, broker) = with_queue(0..100).await;
    let done = Seen::new();
    let builder = on_queue(&broker).consumers(1..=8).state(done.clone());
    let container = builder.handler(work).start().await.unwrap();
    // The quick calls open the prefetch wide.
    done.at_least(100).await;
    let burst = Instant::now();
    publish(&rabbit, 100..300).await;
    eventually("8 workers", || async { container.health().queues[0].workers == 8 }).await;
    println!("8 workers {:?} after a buffered burst", burst.elapsed());
}

#[tokio::test]
async fn a_busy_worker_with_no_backlog_does_not_grow_the_pool() {
    let (_rabbit, broker) = with_queue(0..1).await;
    let probe = Probe::holding(0..1);
    let container = probe.start(on_queue(&broker).consumers(1..=8)).await;
    probe.begun.at_least(1).await;
    throughout(ms(1500), "one worker", || async { wanted(&container) == 1 }).await;
    probe.gate.open();
}

#[tokio::test]
async fn a_worker_that_has_to_go_finishes_its_call_first() {
    let (rabbit, broker) = with_queue(0..0).await;
    let probe = Probe::holding(0..4);
    let container = probe.start(on_queue(&broker).consumers(4)).await;
    publish(&rabbit, 0..40).await;
    probe.begun.at_least(4).await;
    container.set_consumers(1).unwrap();
    throughout(ms(200), "4 are unacked", || async { rabbit.unacked().await == 4 }).await;

    probe.gate.open();
    until_consumers(&rabbit, 1).await;
    until_counts(&rabbit, 0, 0).await;
    assert_eq!(sorted(probe.begun.all()), all(0..40));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn changing_the_worker_count_under_load_duplicates_and_loses_nothing() {
    async fn work(State(done): State<Seen<u32>>, Json(number): Json<u32>) {
        tokio::time::sleep(ms(1)).await;
        done.push(number);
    }
    let (rabbit, broker) = with_queue(0..0).await;
    let done = Seen::new();
    let builder = on_queue(&broker).in_flight(2).state(done.clone());
    let container = builder.handler(work).start().await.unwrap();
    for (round, workers) in (0..).zip([6, 1, 4, 2, 5, 1]) {
        publish(&rabbit, round * 400..(round + 1) * 400).await;
        container.set_consumers(workers as usize).unwrap();
        until_consumers(&rabbit, workers).await;
    }
    done.at_least(2400).await;
    until_counts(&rabbit, 0, 0).await;
    assert!(sorted(done.all()) == all(0..2400), "{} calls", done.len());
}
