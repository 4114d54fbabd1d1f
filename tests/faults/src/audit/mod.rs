//! Judges a run by its journals and by what the independent client saw.

mod delivery;
mod resources;
mod resumption;

use std::{fmt, path::Path};

use crate::{
    fleet::{self, SURVIVORS},
    journal::{Attempt, Outcome, Series, Time},
    run::Record,
    traffic::{ORDERED, QUEUES},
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

pub fn audit(record: &Record, folder: &Path) -> Report {
    let of_all_queues =
        |series: fn(&str) -> Series| QUEUES.map(|queue| series(queue).attempts(folder)).concat();
    let (sends, calls) = (of_all_queues(Series::sends), of_all_queues(Series::calls));
    let successes = |series: &Series| -> Vec<Time> {
        with(Outcome::Done, &series.attempts(folder)).map(|attempt| attempt.ended).collect()
    };
    let flows = fleet::flows().into_iter().map(|(series, queue)| resumption::Flow {
        successes: successes(&series),
        probes: successes(&Series::probes(queue)),
        series,
    });
    let samples = SURVIVORS.map(|name| (name, Series::samples().by(name).runs(folder).concat()));
    let checks = vec![
        delivery::loss(&sends, &calls, record),
        delivery::order(&sends, Series::calls(ORDERED).runs(folder)),
        resumption::check(flows, record),
        resources::check(&samples),
        Check {
            name: "liveness",
            passed: record.incidents.is_empty(),
            lines: [format!("{} hangs or crashes", record.incidents.len())]
                .into_iter()
                .chain(record.incidents.clone())
                .collect(),
        },
    ];
    let summary = format!(
        "{} faults in {:.0} s, and {} listener errors and {} panics",
        record.faults.len(),
        seconds(record.span.end - record.span.start),
        with(Outcome::Failed, &calls).count(),
        with(Outcome::Panicked, &calls).count(),
    );
    Report { summary, checks }
}

fn with(outcome: Outcome, attempts: &[Attempt]) -> impl Iterator<Item = &Attempt> {
    attempts.iter().filter(move |attempt| attempt.outcome == outcome)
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
