//! Runs a scenario's contestants in turn, so that a change in the machine's load hits them alike.

use std::time::Instant;

use anyhow::{Context, Result};

use crate::process::Process;
use crate::results::{Outcome, Row, Sample};
use crate::scenario::{Entry, Scenario};
use crate::trial;

/// A contestant that fails is reported as failed, and the others go on.
pub async fn play(scenario: &Scenario, rounds: usize, warm_up: bool) -> Outcome {
    let mut seats: Vec<_> =
        scenario.entries.iter().map(|entry| (entry, Row::new(entry), None)).collect();
    for round in 0..rounds {
        let started = Instant::now();
        // The order shifts, so that nobody always goes first.
        for turn in round..round + seats.len() {
            let (entry, row, kept) = &mut seats[turn % scenario.entries.len()];
            if row.failure.is_some() {
                continue;
            }
            match measure(scenario, entry, kept, warm_up).await {
                Ok(sample) => row.samples.push(sample),
                Err(error) => row.failure = Some(format!("{error:#}")),
            }
        }
        eprintln!(
            "{}: round {} of {rounds} took {:.1?}",
            scenario.name,
            round + 1,
            started.elapsed()
        );
    }
    Outcome::new(scenario, seats.into_iter().map(|(_, row, _)| row).collect())
}

async fn measure(
    scenario: &Scenario,
    entry: &Entry,
    kept: &mut Option<Process>,
    warm_up: bool,
) -> Result<Sample> {
    let mut process = match kept.take() {
        Some(process) => process,
        None => start(scenario, entry, warm_up).await?,
    };
    let job = scenario.job_for(entry);
    let sample = trial::run(&mut process, scenario.server, job, entry.keeps_key_order()).await?;
    *kept = entry.peer.program.needs_warm_up().then_some(process);
    Ok(sample)
}

async fn start(scenario: &Scenario, entry: &Entry, warm_up: bool) -> Result<Process> {
    let mut process = Process::start(entry.peer.program)?;
    if warm_up && entry.peer.program.needs_warm_up() {
        for (server, job) in scenario.warm_ups_for(entry) {
            trial::run(&mut process, server, job, false).await.context("in the warm-up")?;
        }
    }
    Ok(process)
}
