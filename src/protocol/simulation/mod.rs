//! Runs the real state machine, in many replicas, against a model of the queue.
//!
//! A seed chooses the queue, the listener, the messages, the faults, the state of what the listener
//! calls, and every delay. The audit
//! checks each step, and a failure prints the end of its history.
//!
//! `SCHEDULES=1000000` runs more of them, and `SEED=17` replays one with its whole history.

mod audit;
mod broker;
mod dependency;
mod replica;
mod scenario;
mod world;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use self::{
    scenario::{Regression, Scenario},
    world::World,
};
use crate::util::panic_text;

/// Time since the schedule began.
type Time = Duration;

const HISTORY: usize = 60;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect("a number"))
}

/// Gives what went wrong, and the history if it was `recorded`.
fn run(seed: u64, regression: Option<Regression>, recorded: bool) -> (Option<String>, Vec<String>) {
    // The machine's jitter comes from the thread's generator.
    fastrand::seed(seed);
    let mut world = World::new(Scenario::new(seed, regression), recorded);
    let failure = catch_unwind(AssertUnwindSafe(|| world.run()));
    let failure = failure.unwrap_or_else(|panic| Err(panic_text(&*panic).to_owned()));
    (failure.err(), world.history.take().unwrap_or_default())
}

fn fail(seed: u64, lines: usize) -> ! {
    let (failure, history) = run(seed, None, true);
    let end = history[history.len().saturating_sub(lines)..].join("\n");
    let (scenario, failure) =
        (Scenario::new(seed, None), failure.expect("the same seed fails again"));
    panic!("{scenario:?}\n{end}\n{failure}\nReplay it with SEED={seed}.");
}

#[test]
fn every_invariant_holds_in_every_schedule() {
    let (seeds, lines) = match setting("SEED") {
        Some(seed) => (seed..seed + 1, usize::MAX),
        None => {
            let first = setting("FIRST_SEED").unwrap_or(0);
            (first..first + setting("SCHEDULES").unwrap_or(3000), HISTORY)
        }
    };
    let failed = seeds.filter_map(|seed| Some((seed, run(seed, None, false).0?)));
    let failed: Vec<_> = failed.take(20).collect();
    for (seed, failure) in &failed {
        println!("seed {seed}: {failure}; {:?}", Scenario::new(*seed, None));
    }
    if let Some(&(seed, _)) = failed.first() {
        fail(seed, lines);
    }
}

#[test]
fn a_seed_gives_the_same_history_each_time() {
    for seed in 0..20 {
        let (first, second) = (run(seed, None, true), run(seed, None, true));
        assert!(first.1.len() > 10 && first == second, "seed {seed}");
    }
}

#[test]
fn faults_that_are_put_back_are_found() {
    for (regression, complaint) in [
        (Regression::DefaultLimit, "deleted"),
        (Regression::SubscribeBeforeClosing, "overtook"),
        (Regression::CancelAtStop, "over"),
        (Regression::NarrowRestart, "overtook"),
    ] {
        let finds = |&seed: &u64| {
            run(seed, Some(regression), false).0.is_some_and(|failure| failure.contains(complaint))
        };
        let seed = (0..1000).find(finds).unwrap_or_else(|| panic!("{regression:?} went unnoticed"));
        println!("{regression:?} was found in schedule {}", seed + 1);
    }
}
