//! Loss, duplicates and key order.

use std::collections::{HashMap, HashSet};

use super::{Check, with};
use crate::{
    journal::{Attempt, Outcome},
    run::Record,
    traffic::{Fate, key},
};

fn numbers(outcome: Outcome, attempts: &[Attempt]) -> HashSet<u64> {
    with(outcome, attempts).map(|attempt| attempt.number).collect()
}

/// Names the first few, for a look at the journals.
fn examples(what: &str, numbers: &mut [u64]) -> Option<String> {
    numbers.sort_unstable();
    (!numbers.is_empty()).then(|| format!("{what}: {:?}", &numbers[..numbers.len().min(10)]))
}

pub(super) fn loss(sends: &[Attempt], calls: &[Attempt], record: &Record) -> Check {
    let (confirmed, handled) = (numbers(Outcome::Done, sends), numbers(Outcome::Done, calls));
    let parked: HashSet<_> = record.parked.iter().copied().collect();
    let mut lost: Vec<_> =
        confirmed.difference(&handled).copied().filter(|number| !parked.contains(number)).collect();
    let healthy = parked.iter().filter(|&&number| !Fate::of(number, record.seed).is_poison());
    let mut lines = vec![
        format!(
            "{} confirmed: {} handled, {} parked ({} of them not poison), {} lost",
            confirmed.len(),
            handled.len(),
            parked.len(),
            healthy.count(),
            lost.len()
        ),
        format!(
            "duplicates: {} calls, {} parked copies",
            with(Outcome::Done, calls).count() - handled.len(),
            record.parked.len() - parked.len()
        ),
    ];
    lines.extend(examples("lost", &mut lost));
    Check { name: "loss", passed: lost.is_empty() && !confirmed.is_empty(), lines }
}

/// A redelivery steps back, so order is judged by the first success of each message, in whichever
/// run of a worker. A message whose send failed has lost its place, and is left out.
///
/// A quorum queue puts a message that is returned a second time behind those returned only once. No
/// client can undo that, so these are counted apart.
pub(super) fn order(sends: &[Attempt], mut runs: Vec<Vec<Attempt>>) -> Check {
    let mut overlapping = Vec::new();
    for run in &mut runs {
        run.sort_by_key(|call| (key(call.number), call.began));
        let pairs = run.iter().zip(run.iter().skip(1));
        let clashes = pairs.filter(|(a, b)| key(a.number) == key(b.number) && b.began < a.ended);
        overlapping.extend(clashes.map(|(_, second)| second.number));
    }

    let mut calls = runs.concat();
    // By their starts, since a call can outlive its connection and end after the next worker has begun.
    calls.sort_by_key(|call| call.began);
    let resent = numbers(Outcome::Failed, sends);
    let (mut seen, mut highest, mut overtaken) = (HashSet::new(), HashMap::new(), Vec::new());
    let mut moved_by_broker = 0;
    for &Attempt { number, returns, .. } in with(Outcome::Done, &calls) {
        if !resent.contains(&number) && seen.insert(number) {
            let highest = highest.entry(key(number)).or_insert(number);
            overtaken.extend((number < *highest && returns < 2).then_some(number));
            moved_by_broker += usize::from(number < *highest && returns >= 2);
            *highest = number.max(*highest);
        }
    }
    let mut lines = vec![format!(
        "{} keyed messages: {} overtaken, {} overlapping calls; {} sends failed and went again",
        seen.len(),
        overtaken.len(),
        overlapping.len(),
        resent.len()
    )];
    lines.push(format!(
        "{moved_by_broker} more came out of order from the broker, after a second return"
    ));
    lines.extend(examples("overtaken", &mut overtaken));
    lines.extend(examples("overlapping", &mut overlapping));
    let passed = overtaken.is_empty() && overlapping.is_empty() && !seen.is_empty();
    Check { name: "order", passed, lines }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::KEYS;

    /// Successes one after another, of the first key's messages at these places.
    fn done(places: &[u64]) -> Vec<Attempt> {
        let attempt = |(time, place): (u64, &u64)| Attempt {
            number: place * KEYS,
            began: 2 * time,
            ended: 2 * time + 1,
            outcome: Outcome::Done,
            returns: 0,
        };
        (0..).zip(places).map(attempt).collect()
    }

    #[test]
    fn a_confirmed_message_must_be_handled_or_parked() {
        let (sends, calls) = (done(&[0, 1]), done(&[0, 0]));
        assert!(!loss(&sends, &calls, &Record::default()).passed);
        assert!(loss(&sends, &calls, &Record { parked: vec![KEYS], ..Record::default() }).passed);
    }

    #[test]
    fn a_redelivery_keeps_order_and_overtaking_does_not() {
        assert!(order(&[], vec![done(&[0, 1, 2, 1, 2, 3])]).passed);
        assert!(!order(&[], vec![done(&[0, 2, 1, 2, 3])]).passed);
    }

    #[test]
    fn only_a_second_return_excuses_a_late_message() {
        for (returns, excused) in [(1, false), (2, true)] {
            let mut calls = done(&[1, 0]);
            calls[1].returns = returns;
            assert_eq!(order(&[], vec![calls]).passed, excused);
        }
    }

    #[test]
    fn two_calls_at_once_for_one_key_break_order() {
        let mut calls = done(&[0, 1]);
        calls[1].began = calls[0].began;
        assert!(!order(&[], vec![calls]).passed);
    }
}
