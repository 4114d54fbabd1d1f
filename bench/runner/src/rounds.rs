//! Runs a scenario's contestants in turn, so that a change in the machine's load hits them alike.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::process::Process;
use crate::results::{Outcome, Row, Sample};
use crate::scenario::{Entry, Scenario};
use crate::trial;

const MOST_WARM_UPS: usize = 30;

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
        warm(&mut process, scenario, entry).await.context("in the warm-up")?;
    }
    Ok(process)
}

async fn warm(process: &mut Process, scenario: &Scenario, entry: &Entry) -> Result<()> {
    let ((server, job), mut rates) = (scenario.warm_up_for(entry), Vec::new());
    while !is_level(&rates) {
        ensure!(rates.len() < MOST_WARM_UPS, "its rate keeps rising: {rates:.0?}");
        rates.push(trial::run(process, server, job.clone(), false).await?.per_second);
    }
    // The real thing differs, which makes a JIT compile again.
    trial::run(process, scenario.server, scenario.job_for(entry), false).await.map(drop)
}

/// Whether neither of the last two runs has beaten all the earlier ones by more than 3%.
fn is_level(rates: &[f64]) -> bool {
    let best = |rates: &[f64]| rates.iter().copied().fold(0.0, f64::max);
    rates.split_last_chunk::<2>().is_some_and(|(earlier, last)| best(last) <= best(earlier) * 1.03)
}

#[cfg(test)]
mod tests {
    use super::is_level;

    #[test]
    fn a_rate_is_level_once_two_runs_have_set_no_record() {
        assert!(!is_level(&[]) && !is_level(&[5.0, 5.0]) && !is_level(&[1.0, 5.0, 4.0, 6.0]));
        assert!(is_level(&[1.0, 5.0, 4.0, 5.1]));
    }
}
