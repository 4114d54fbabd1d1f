//! Runs the real state machine, in many replicas, against a model of the queue.
//!
//! A seed chooses the queue, the listener, the messages, the faults, the state of what the listener
//! calls, and every delay. The audit
//! checks each step, and a failure prints the end of its history.
//!
//! `SCHEDULES=1000000` runs more of them, and `SEED=17` replays one with its whole history.
//!
//! With partitions there is a queue for each, and the replicas also take seats and give way.
//! `MESSAGES=1000000` is the length of the schedules that have 64 partitions.

mod audit;
mod balance;
mod broker;
mod dependency;
mod driver;
mod group;
mod listener;
mod pools;
mod replica;
mod scenario;
mod seats;
mod world;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use self::{
    balance::Figures,
    group::Size,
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

/// Gives what went wrong, and the world as it ended. That has the history if it was `recorded`.
fn run(seed: u64, scenario: Scenario, recorded: bool) -> (Option<String>, World) {
    // The machine's jitter comes from the thread's generator.
    fastrand::seed(seed);
    let mut world = World::new(scenario, recorded);
    let failure = catch_unwind(AssertUnwindSafe(|| world.run()));
    let failure = failure.unwrap_or_else(|panic| Err(panic_text(&*panic).to_owned()));
    (failure.err(), world)
}

/// Runs the `usual` number of schedules, unless a setting says otherwise, and shows each that passes
/// to `passed`.
fn run_all(usual: u64, scenario: impl Fn(u64) -> Scenario, mut passed: impl FnMut(&World)) {
    let (seeds, lines) = match setting("SEED") {
        Some(seed) => (seed..seed + 1, usize::MAX),
        None => {
            let first = setting("FIRST_SEED").unwrap_or(0);
            (first..first + setting("SCHEDULES").unwrap_or(usual), HISTORY)
        }
    };
    let failed = seeds.filter_map(|seed| match run(seed, scenario(seed), false) {
        (Some(failure), _) => Some((seed, failure)),
        (None, world) => {
            passed(&world);
            None
        }
    });
    let failed: Vec<_> = failed.take(20).collect();
    for (seed, failure) in &failed {
        println!("seed {seed}: {failure}; {:?}", scenario(*seed));
    }
    if let Some(&(seed, _)) = failed.first() {
        let (failure, world) = run(seed, scenario(seed), true);
        let mut history = world.history.unwrap_or_default();
        let end = history.make_contiguous().rchunks(lines).next().unwrap_or_default().join("\n");
        let failure = failure.expect("the same seed fails again");
        panic!("{:?}\n{end}\n{failure}\nReplay it with SEED={seed}.", scenario(seed));
    }
}

#[test]
fn every_invariant_holds_in_every_schedule() {
    run_all(3000, |seed| Scenario::new(seed, None), |_| {});
}

#[test]
fn small_groups_keep_order_and_balance() {
    let mut figures = Figures::default();
    run_all(400, |seed| Scenario::partitioned(seed, Size::Small), |world| figures.add(world));
    println!("{figures:?}");
}

#[test]
fn large_groups_keep_order_and_balance() {
    let (messages, mut figures) = (setting("MESSAGES"), Figures::default());
    let size = Size::Large(messages.unwrap_or(4000) as usize);
    let schedules = if messages.is_some() { 1 } else { 2 };
    run_all(schedules, |seed| Scenario::partitioned(seed, size), |world| figures.add(world));
    println!("{figures:?}");
}

#[test]
fn a_seed_gives_the_same_history_each_time() {
    let same = |seed, scenario: fn(u64) -> Scenario| {
        let [first, second] = [(); 2].map(|()| run(seed, scenario(seed), true));
        assert!(first.1.history.as_ref().is_some_and(|history| history.len() > 10), "seed {seed}");
        assert!(first.0 == second.0 && first.1.history == second.1.history, "seed {seed}");
    };
    (0..20).for_each(|seed| same(seed, |seed| Scenario::new(seed, None)));
    (0..5).for_each(|seed| same(seed, |seed| Scenario::partitioned(seed, Size::Small)));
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
            run(seed, Scenario::new(seed, Some(regression)), false)
                .0
                .is_some_and(|failure| failure.contains(complaint))
        };
        let seed = (0..1000).find(finds).unwrap_or_else(|| panic!("{regression:?} went unnoticed"));
        println!("{regression:?} was found in schedule {}", seed + 1);
    }
}
