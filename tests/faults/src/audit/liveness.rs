//! Whether anything hung, or any process ended without a cause.

use std::{collections::HashSet, os::unix::process::ExitStatusExt};

use super::{Check, Evidence, with};
use crate::{
    journal::Outcome,
    record::{Life, Signal},
};

const SIGABRT: i32 = 6;
const SIGKILL: i32 = 9;

pub(super) fn check(Evidence { record, calls, .. }: &Evidence) -> Check {
    let met_killer: HashSet<_> = with(Outcome::Crashed, calls).map(|call| call.process).collect();
    let (mut stopped, mut killed, mut crashed) = (0, 0, 0);
    let mut failures = record.incidents.clone();
    for (id, Life { member, signal, status }) in record.lives.iter().enumerate() {
        let Some(status) = status else {
            failures.push(format!("{member} (process {id}) never ended"));
            continue;
        };
        match (signal, status.signal()) {
            (Some(Signal::Terminate), _) if status.success() => stopped += 1,
            (Some(Signal::Kill), Some(SIGKILL)) => killed += 1,
            (_, Some(SIGABRT)) if met_killer.contains(&Some(id)) => crashed += 1,
            _ => failures.push(format!("{member} (process {id}) ended with {status}")),
        }
    }
    let figures = format!(
        "{} processes: {stopped} stopped, {killed} killed by a fault, {crashed} by a killer",
        record.lives.len()
    );
    Check::new("liveness", vec![figures], failures)
}

#[cfg(test)]
mod tests {
    use std::process::ExitStatus;

    use super::*;
    use crate::{audit::made_up::crash, journal::Attempt};

    const EXIT_1: i32 = 1 << 8;

    fn passes(signal: Option<Signal>, status: Option<i32>, calls: Vec<Attempt>) -> bool {
        let mut evidence = Evidence { calls, ..Evidence::default() };
        let status = status.map(ExitStatus::from_raw);
        evidence.record.lives.push(Life { member: "a".into(), signal, status });
        check(&evidence).passed
    }

    #[test]
    fn a_process_must_end_as_its_signal_asks() {
        assert!(passes(Some(Signal::Terminate), Some(0), vec![]));
        assert!(passes(Some(Signal::Kill), Some(SIGKILL), vec![]));
        assert!(!passes(Some(Signal::Terminate), Some(EXIT_1), vec![]));
        assert!(!passes(Some(Signal::Terminate), None, vec![]));
        assert!(!passes(None, Some(0), vec![]));
        assert!(!passes(None, Some(SIGKILL), vec![]));
    }

    #[test]
    fn only_a_killer_in_that_process_excuses_an_abort() {
        assert!(passes(None, Some(SIGABRT), vec![crash(7, 0)]));
        assert!(!passes(None, Some(SIGABRT), vec![Attempt { process: Some(1), ..crash(7, 0) }]));
    }

    #[test]
    fn a_hang_fails() {
        let mut evidence = Evidence::default();
        evidence.record.incidents.push("a hang".into());
        assert!(!check(&evidence).passed);
    }
}
