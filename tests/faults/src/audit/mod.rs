//! Judges a run by its journals and by what the independent client saw.

mod balance;
mod liveness;
mod loss;
#[cfg(test)]
mod made_up;
mod memory;
mod moves;
mod order;
mod parking;
mod repeats;
mod resources;
mod resumption;

use std::{
    collections::{BTreeSet, HashSet},
    fmt,
    path::Path,
};

use crate::{
    fleet::{self, PUBLISHER, SURVIVOR},
    journal::{Attempt, Outcome, Series, Time},
    partitions::{self, PARTITIONED},
    record::Record,
    traffic::{ORDERED, QUEUES, QUIET_SERIAL, SERIAL},
};

pub struct Report {
    summary: String,
    checks: Vec<Check>,
}

struct Check {
    name: &'static str,
    passed: bool,
    lines: Vec<String>,
}

impl Check {
    /// Passes if there are no `failures`.
    fn new(name: &'static str, figures: Vec<String>, failures: Vec<String>) -> Self {
        Self { name, passed: failures.is_empty(), lines: [figures, failures].concat() }
    }
}

/// What most checks read: the record, and the attempts on all queues.
#[derive(Default)]
struct Evidence {
    record: Record,
    sends: Vec<Attempt>,
    calls: Vec<Attempt>,
}

pub fn audit(record: Record, folder: &Path) -> Report {
    let of_all_queues =
        |series: fn(&str) -> Series| QUEUES.map(|queue| series(queue).attempts(folder)).concat();
    let (sends, calls) = (of_all_queues(Series::sends), of_all_queues(Series::calls));
    let evidence = Evidence { record, sends, calls };
    let record = &evidence.record;
    let survivor = fleet::replica(SURVIVOR);
    let samples =
        [PUBLISHER, &survivor].map(|name| (name, Series::samples().by(name).entries(folder)));
    let peaks = (0..record.replicas).map(fleet::replica).map(|name| {
        let peak = Series::peaks().by(&name).entries(folder).into_iter().max();
        (name, peak)
    });
    let checks = vec![
        loss::check(&evidence),
        parking::healthy(&evidence),
        parking::killers(&evidence),
        order::check(&[ORDERED, SERIAL, QUIET_SERIAL], &evidence),
        resumption::check(resumption::flows(&evidence, folder), &evidence),
        memory::check(&peaks.collect::<Vec<_>>()),
        resources::check(&samples),
        liveness::check(&evidence),
    ];
    let summary =
        format!("{} replicas, {}", record.replicas, troubles(record.faults.len(), &evidence));
    Report { summary, checks }
}

pub fn partitions(record: Record, folder: &Path) -> Report {
    let [sends, calls] =
        [Series::sends, Series::calls].map(|series| series(PARTITIONED).attempts(folder));
    let evidence = Evidence { record, sends, calls };
    let checks = vec![
        loss::check(&evidence),
        parking::healthy(&evidence),
        order::check(&[PARTITIONED], &evidence),
        repeats::check(&evidence),
        balance::check(&evidence),
        moves::check(&evidence),
        liveness::check(&evidence),
    ];
    let changes = &evidence.record.changes;
    let sizes: BTreeSet<_> = changes.iter().map(|change| change.live.len()).collect();
    let faults = changes.iter().filter(|change| change.event.is_fault()).count();
    let summary = format!(
        "{} partitions, {sizes:?} replicas, {}",
        partitions::COUNT,
        troubles(faults, &evidence)
    );
    Report { summary, checks }
}

fn troubles(faults: usize, Evidence { record, calls, .. }: &Evidence) -> String {
    format!(
        "{faults} faults in {:.0} s, and {} listener errors and {} panics",
        seconds(record.span.end - record.span.start),
        with(Outcome::Failed, calls).count(),
        with(Outcome::Panicked, calls).count(),
    )
}

fn with(outcome: Outcome, attempts: &[Attempt]) -> impl Iterator<Item = &Attempt> {
    attempts.iter().filter(move |attempt| attempt.outcome == outcome)
}

fn numbers(outcome: Outcome, attempts: &[Attempt]) -> HashSet<u64> {
    with(outcome, attempts).map(|attempt| attempt.label.number).collect()
}

/// Names the first few, for a look at the journals.
fn examples(what: &str, numbers: &BTreeSet<u64>) -> Option<String> {
    let first: Vec<_> = numbers.iter().take(10).collect();
    (!first.is_empty()).then(|| format!("{what}: {first:?}"))
}

fn seconds(time: Time) -> f64 {
    time as f64 / 1e6
}

impl Report {
    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.passed)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = |passed| if passed { "ok" } else { "FAILED" };
        writeln!(f, "{}", self.summary)?;
        for Check { name, passed, lines } in &self.checks {
            let text = lines.join(&format!("\n{:18}", ""));
            writeln!(f, "{name:<11}{:<7}{text}", verdict(*passed))?;
        }
        write!(f, "{:<11}{}", "audit", verdict(self.passed()))
    }
}
