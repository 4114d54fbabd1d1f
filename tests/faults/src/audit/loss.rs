//! Whether every confirmed message was handled or parked.

use std::collections::{BTreeSet, HashSet};

use super::{Check, Evidence, examples, numbers, with};
use crate::journal::Outcome;

pub(super) fn check(Evidence { record, sends, calls }: &Evidence) -> Check {
    let (confirmed, handled) = (numbers(Outcome::Done, sends), numbers(Outcome::Done, calls));
    let parked: HashSet<_> = record.parked.iter().map(|label| label.number).collect();
    let lost: BTreeSet<_> =
        confirmed.difference(&handled).copied().filter(|number| !parked.contains(number)).collect();
    let figures = vec![
        format!(
            "{} confirmed: {} handled, {} parked, {} lost",
            confirmed.len(),
            handled.len(),
            parked.len(),
            lost.len()
        ),
        format!(
            "duplicates: {} calls, {} parked copies",
            with(Outcome::Done, calls).count() - handled.len(),
            record.parked.len() - parked.len()
        ),
    ];
    let idle = confirmed.is_empty().then(|| "nothing was confirmed".to_owned());
    Check::new("loss", figures, examples("lost", &lost).into_iter().chain(idle).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::made_up::in_turn;

    #[test]
    fn a_confirmed_message_must_be_handled_or_parked() {
        let (sends, calls) = (in_turn(&[0, 1]), in_turn(&[0, 0]));
        let mut evidence = Evidence { sends, calls, ..Evidence::default() };
        assert!(!check(&evidence).passed);
        evidence.record.parked.push(evidence.sends[1].label);
        assert!(check(&evidence).passed);
    }

    #[test]
    fn a_run_without_traffic_fails() {
        assert!(!check(&Evidence::default()).passed);
    }
}
