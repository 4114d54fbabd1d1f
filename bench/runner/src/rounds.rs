//! Runs a scenario's contestants in turn, so that a change in the machine's load hits them alike.

use anyhow::{Context, Result};

use crate::process::Process;
use crate::results::{Outcome, Row, Sample};
use crate::scenario::{Entry, Scenario};
use crate::trial;

/// A contestant that fails is reported as failed, and the others go on.
pub async fn play(scenario: &Scenario, rounds: usize, warm_ups: usize) -> Outcome {
    let mut seats: Vec<_> = scenario
        .entries
        .iter()
        .map(|entry| (entry, Row::new(entry), None))
        .collect();
    for round in 0..rounds {
        eprintln!("{}: round {} of {rounds}", scenario.name, round + 1);
        // The order shifts, so that nobody always goes first.
        for turn in round..round + seats.len() {
            let (entry, row, warm) = &mut seats[turn % scenario.entries.len()];
            if row.failure.is_some() {
                continue;
            }
            match measure(scenario, entry, warm, warm_ups).await {
                Ok(sample) => row.samples.push(sample),
                Err(error) => row.failure = Some(format!("{error:#}")),
            }
        }
    }
    Outcome::new(scenario, seats.into_iter().map(|(_, row, _)| row).collect())
}

async fn measure(
    scenario: &Scenario,
    entry: &Entry,
    warm: &mut Option<Process>,
    warm_ups: usize,
) -> Result<Sample> {
    let mut process = match warm.take() {
        Some(process) => process,
        None => start(scenario, entry, warm_ups).await?,
    };
    let sample = trial::run(&mut process, scenario.server, scenario.job_for(entry)).await?;
    *warm = entry.peer.program.needs_warm_up().then_some(process);
    Ok(sample)
}

async fn start(scenario: &Scenario, entry: &Entry, warm_ups: usize) -> Result<Process> {
    let mut process = Process::start(entry.peer.program)?;
    if entry.peer.program.needs_warm_up() {
        for _ in 0..warm_ups {
            let (server, job) = scenario.warm_up_for(entry);
            trial::run(&mut process, server, job)
                .await
                .context("in the warm-up")?;
        }
    }
    Ok(process)
}
