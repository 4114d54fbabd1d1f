//! Large messages stay within the byte budget, though small ones have opened the prefetch.

use harness::{PATIENCE, throughout};
use rabbit_listener::Queue;

use super::{audit::until_all_handled, replica::Program};
use crate::{
    container::script::{fill, numbered},
    support::{ms, setup},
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
