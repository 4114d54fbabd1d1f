//! What the runner and the contestants agree on, and all of a Rust contestant but its AMQP code.
//!
//! A contestant reads a [`Job`] from a line of its input, and answers with a [`Report`] on a line
//! of its output.

mod job;
mod meter;
pub mod payload;

use std::io::{Read, stdin};
use std::sync::OnceLock;

use anyhow::{Context, Result};

pub use job::{Job, Report, Work};
pub use meter::{Meter, PlannedFailure};

static CURRENT: OnceLock<(Job, Meter)> = OnceLock::new();

/// The `main` of a contestant.
///
/// `contestant` passes every message to the meter, waits for [`Meter::finished`], and closes its
/// connections before it returns, so that the runner sees what it left unacked.
pub fn run(contestant: impl AsyncFnOnce(&'static Job, &'static Meter) -> Result<()>) -> Result<()> {
    let line = stdin().lines().next().context("no job on stdin")??;
    let job: Job = line.parse()?;
    let (job, meter) = CURRENT.get_or_init(|| (job.clone(), Meter::new(job)));
    tokio::runtime::Runtime::new()?.block_on(contestant(job, meter))?;
    println!("{}", serde_json::to_string(&meter.report()?)?);
    // The runner reads this process's peak memory, and then closes its input.
    stdin().read_to_end(&mut Vec::new())?;
    Ok(())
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
