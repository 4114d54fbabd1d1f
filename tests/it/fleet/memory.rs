//! Large messages stay within the byte budget, though small ones have opened the prefetch.

use harness::{PATIENCE, throughout};
use rabbit_listener::Queue;

use super::{audit::until_all_handled, replica::Program};
use crate::{
    container::script::{fill, numbered},
    support::{Seen, builder, ms, setup},
};

/// The default budget of 64 MiB, and room for the process itself.
const CEILING: u64 = 100;

async fn stays_under_the_ceiling(queue: Queue, program: Program) {
    let (rabbit, broker) = setup().await;
    // Together the large ones are twice the ceiling.
    let (small, large) = (numbered("n", 0..200), numbered("hold", 200..242));
    let padding = "x".repeat(5_000_000);
    fill(&rabbit, &broker, queue, &small).await;
    rabbit.publish_many("q", large.iter().map(|line| format!("{line}\n{padding}"))).await;

    let replica = program.spawn(&rabbit.url());
    let check = || {
        let peak = replica.peak_memory();
        assert!(peak < CEILING, "{peak} MiB were resident");
        true
    };

    // While the calls wait, whatever the prefetch allows piles up behind them.
    replica.until_printed(PATIENCE, "begin hold").await;
    throughout(ms(3000), "memory stays under the ceiling", || async { check() }).await;
    replica.release();
    until_all_handled(&rabbit, &[small, large].concat(), || replica.handled()).await;
    check();
}

#[tokio::test]
async fn a_default_listener_keeps_to_the_budget() {
    stays_under_the_ceiling(Queue::quorum("q"), Program::default()).await;
}

#[tokio::test]
async fn a_concurrent_listener_keeps_to_the_budget() {
    stays_under_the_ceiling(Queue::classic("q"), Program::with("in_flight = 64")).await;
}

#[tokio::test]
async fn a_keyed_single_active_consumer_keeps_to_the_budget() {
    let program = Program::with("in_flight = 64").shaped("keyed");
    stays_under_the_ceiling(Queue::quorum("q").single_active_consumer(), program).await;
}

#[tokio::test]
async fn a_batch_listener_keeps_to_the_budget() {
    stays_under_the_ceiling(Queue::classic("q"), Program::default().shaped("batch")).await;
}

#[tokio::test]
async fn eight_workers_keep_to_one_budget() {
    stays_under_the_ceiling(Queue::classic("q"), Program::with("consumers = 8")).await;
}

#[tokio::test]
async fn batches_are_filled_from_disk_as_far_as_the_budget_goes() {
    let ((rabbit, broker), sizes) = (setup().await, Seen::new());
    rabbit.declare_classic("q").await;
    rabbit.publish_many("q", vec![vec![0; 100 << 10]; 100]).await;
    let seen = sizes.clone();
    let handler = move |batch: Vec<rabbit_listener::Delivery>| {
        seen.push(batch.len());
        // What waits behind this call is then older than the batch's wait.
        tokio::time::sleep(ms(150))
    };
    let builder = builder(&broker).queue("q").byte_budget(1 << 20);
    let _container = builder.batch_handler(handler).start().await.unwrap();

    harness::eventually("all are handled", || async { sizes.all().iter().sum::<usize>() == 100 })
        .await;
    let sizes = sizes.all();
    assert!(sizes.len() <= 30 && sizes.iter().all(|&size| size <= 11), "{sizes:?}");
}
