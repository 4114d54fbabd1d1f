//! Whether the right messages were parked, and no others.

use std::collections::BTreeSet;

use super::{Check, Evidence, examples, with};
use crate::{
    journal::Outcome,
    traffic::{self, Fate},
};

const MOST_CRASHES: usize = 10;

/// This is also what shows that each killer was parked alone.
pub(super) fn healthy(Evidence { record, .. }: &Evidence) -> Check {
    let healthy = record.parked.iter().filter(|label| label.fate.is_healthy());
    let healthy: BTreeSet<_> = healthy.map(|label| label.number).collect();
    let probes = record.parked_unlabelled;
    let figures = vec![format!("{} healthy messages parked", healthy.len() + probes)];
    let mut failures = Vec::from_iter(examples("parked", &healthy));
    failures.extend((probes > 0).then(|| format!("parked: {probes} probes or damaged bodies")));
    Check::new("parking", figures, failures)
}

pub(super) fn killers(Evidence { record, sends, calls }: &Evidence) -> Check {
    let killers = with(Outcome::Done, sends).filter(|send| send.label.fate == Fate::Kills);
    let crashes: Vec<_> = with(Outcome::Crashed, calls).map(|call| call.label).collect();
    let (mut counts, mut failures) = (Vec::new(), Vec::new());
    for killer in killers.map(|send| send.label) {
        let count = crashes.iter().filter(|&&label| label == killer).count();
        let parked = record.parked.contains(&killer);
        // With no crash at all, it was blamed without evidence.
        if !parked || !(1..=MOST_CRASHES).contains(&count) {
            let (number, end) = (killer.number, if parked { "parked" } else { "not parked" });
            let queue = traffic::queue(number);
            failures.push(format!("{number} in {queue} was {end} after {count} crashes"));
        }
        counts.push(count);
    }
    let figures = format!("crashes for each killer (limit {MOST_CRASHES}): {counts:?}");
    Check::new("killers", vec![figures], failures)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{audit::made_up::crash, journal::Attempt, traffic::Label};

    #[test]
    fn only_a_message_that_can_never_succeed_may_be_parked() {
        let passes = |fate| {
            let mut evidence = Evidence::default();
            evidence.record.parked.push(Label { number: 7, fate });
            healthy(&evidence).passed
        };
        assert!([Fate::FailsPermanently, Fate::AlwaysPanics, Fate::Kills].into_iter().all(passes));
        let others = [
            Fate::Succeeds,
            Fate::SucceedsSlowly,
            Fate::FailsOnce,
            Fate::PanicsOnce,
            Fate::IsLarge,
        ];
        assert!(!others.into_iter().any(passes));
    }

    #[test]
    fn a_parked_probe_fails() {
        let mut evidence = Evidence::default();
        evidence.record.parked_unlabelled = 1;
        assert!(!healthy(&evidence).passed);
    }

    #[test]
    fn a_killer_must_be_parked_after_one_to_ten_crashes() {
        let passes = |crashes, parked: bool| {
            let send = Attempt { outcome: Outcome::Done, ..crash(7, 0) };
            let calls = vec![crash(7, 1); crashes];
            let mut evidence = Evidence { sends: vec![send], calls, ..Evidence::default() };
            evidence.record.parked.extend(parked.then_some(send.label));
            killers(&evidence).passed
        };
        assert!(passes(1, true) && passes(10, true));
        assert!(!passes(11, true));
        assert!(!passes(0, true));
        assert!(!passes(3, false));
    }
}
