//! What the runner and the contestants agree on, and all of a Rust contestant but its AMQP code.
//!
//! A contestant reads a [`Job`] from a line of its input, and answers with a [`Report`] on a line
//! of its output. An [`outbox`] gets several jobs, one for each [`Step`].

mod job;
mod meter;
pub mod outbox;
pub mod payload;

use std::io::{Read, stdin};
use std::sync::OnceLock;

use anyhow::{Context, Result};

pub use job::{Job, Report, Step, Work};
pub use meter::{Meter, PlannedFailure};

static CURRENT: OnceLock<(Job, Meter)> = OnceLock::new();

/// The `main` of a contestant.
///
/// `contestant` passes every message to the meter, waits for [`Meter::finished`], and closes its
/// connections before it returns, so that the runner sees what it left unacked.
pub fn run(contestant: impl AsyncFnOnce(&'static Job, &'static Meter) -> Result<()>) -> Result<()> {
    let (job, meter) = (first_job()?, meter());
    tokio::runtime::Runtime::new()?.block_on(contestant(job, meter))?;
    println!("{}", serde_json::to_string(&meter.report()?)?);
    // The runner reads this process's peak memory, and then closes its input.
    stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

/// Reads the first job, unless that has been done.
pub fn first_job() -> Result<&'static Job> {
    if CURRENT.get().is_none() {
        let job = next_job()?.context("no job on stdin")?;
        CURRENT.get_or_init(|| (job.clone(), Meter::new(job)));
    }
    Ok(job())
}

fn next_job() -> Result<Option<Job>> {
    stdin().lines().next().map(|line| Ok(line?.parse()?)).transpose()
}

/// The job of this process, for frameworks whose definitions cannot capture it.
pub fn job() -> &'static Job {
    &current().0
}

/// The meter of this process, for frameworks whose handlers cannot capture it.
pub fn meter() -> &'static Meter {
    &current().1
}

fn current() -> &'static (Job, Meter) {
    CURRENT.get().expect("called outside `contest::run`")
}
