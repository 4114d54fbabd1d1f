//! Whether each key's calls came in order and one at a time.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Check, Evidence, examples, numbers};
use crate::{
    journal::{Attempt, Outcome},
    record::Record,
    traffic::{self, key},
};

pub(super) fn check(queues: &[&str], Evidence { record, sends, calls }: &Evidence) -> Check {
    let resent = numbers(Outcome::Failed, sends);
    let mut figures = vec![format!("{} sends failed and went again", resent.len())];
    let mut failures = Vec::new();
    for &queue in queues {
        let mut calls: Vec<_> =
            calls.iter().filter(|call| traffic::queue(call.label.number) == queue).collect();
        // By their starts, since a call can outlive its connection and end after the next replica
        // has begun.
        calls.sort_by_key(|call| call.began);
        let handled = first_successes(&calls, &resent);
        let late = late(&handled);
        let (excused, overlaps): (Vec<_>, Vec<_>) =
            overlaps(&calls).into_iter().partition(|&pair| is_excused(pair, record));
        let overlapping = overlaps.iter().map(|[_, second]| second.label.number).collect();
        figures.push(format!(
            "{queue}: {} messages, {} late, {} overlaps, and {} more at a lost connection",
            handled.len(),
            late.len(),
            overlaps.len(),
            excused.len()
        ));
        failures.extend(examples(&format!("late in {queue}"), &late));
        failures.extend(examples(&format!("overlapping in {queue}"), &overlapping));
        failures.extend(handled.is_empty().then(|| format!("nothing was handled in {queue}")));
    }
    Check::new("order", figures, failures)
}

/// A redelivery steps back, so order is judged by the first success of each message, in whichever
/// process. A message whose send failed has lost its place, and is left out.
fn first_successes(calls: &[&Attempt], resent: &HashSet<u64>) -> Vec<u64> {
    let mut seen = HashSet::new();
    (calls.iter().filter(|call| call.outcome == Outcome::Done))
        .map(|call| call.label.number)
        .filter(|&number| !resent.contains(&number) && seen.insert(number))
        .collect()
}

fn late(numbers: &[u64]) -> BTreeSet<u64> {
    let mut highest = HashMap::new();
    let is_late = |&number: &u64| {
        let highest = highest.entry(key(number)).or_insert(number);
        *highest = number.max(*highest);
        number < *highest
    };
    numbers.iter().copied().filter(is_late).collect()
}

/// Every pair of a key's calls that ran at once.
fn overlaps<'a>(calls: &[&'a Attempt]) -> Vec<[&'a Attempt; 2]> {
    let (mut running, mut pairs) = (HashMap::<_, Vec<&Attempt>>::new(), Vec::new());
    for &call in calls {
        let running = running.entry(key(call.label.number)).or_default();
        running.retain(|earlier| earlier.ended > call.began);
        pairs.extend(running.iter().map(|&earlier| [earlier, call]));
        running.push(call);
    }
    pairs
}

/// A call can outlive its connection, and another process cannot know of it. A kill needs no excuse,
/// since it ends the calls before it ends the connection.
fn is_excused(pair: [&Attempt; 2], record: &Record) -> bool {
    let was_cut_off = |call: &Attempt| {
        record.disconnections_of(call).any(|span| call.began < span.end && span.start < call.ended)
    };
    pair[0].process != pair[1].process && pair.into_iter().any(was_cut_off)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::{
        audit::made_up::{attempt, in_turn, two_replicas},
        fleet,
        journal::Time,
        record::Disconnection,
        traffic::{ORDERED, SERIAL},
    };

    // 0, 34 and 68 have one key, and 2 has another. 32, 33 and 66 go to the serial queue.
    fn passes(queue: &str, calls: Vec<Attempt>) -> bool {
        check(&[queue], &Evidence { calls, ..two_replicas() }).passed
    }

    fn elsewhere(call: Attempt) -> Attempt {
        Attempt { process: Some(1), ..call }
    }

    fn passes_with_cut(calls: &[Attempt], replica: Option<usize>, span: Range<Time>) -> bool {
        let mut evidence = Evidence { calls: calls.to_vec(), ..two_replicas() };
        let member = replica.map(fleet::replica);
        evidence.record.disconnections.push(Disconnection { member, span });
        check(&[ORDERED], &evidence).passed
    }

    #[test]
    fn a_redelivery_keeps_order_and_overtaking_does_not() {
        assert!(passes(ORDERED, in_turn(&[0, 34, 0, 34, 68])));
        assert!(!passes(ORDERED, in_turn(&[0, 68, 34, 68])));
    }

    #[test]
    fn keys_may_overtake_one_another_but_nothing_on_the_serial_queue_may() {
        assert!(passes(ORDERED, in_turn(&[2, 0])));
        assert!(passes(SERIAL, in_turn(&[32, 33, 66])));
        assert!(!passes(SERIAL, in_turn(&[33, 32, 66])));
    }

    #[test]
    fn a_lost_connection_excuses_no_late_message() {
        assert!(!passes_with_cut(&[attempt(34, 0..1), elsewhere(attempt(0, 2..3))], None, 0..9));
    }

    #[test]
    fn a_message_whose_send_failed_has_no_place() {
        let sends = vec![Attempt { outcome: Outcome::Failed, ..attempt(0, 0..0) }];
        let evidence = Evidence { sends, calls: in_turn(&[34, 0]), ..two_replicas() };
        assert!(check(&[ORDERED], &evidence).passed);
    }

    #[test]
    fn nothing_excuses_an_overlap_within_a_process() {
        assert!(!passes_with_cut(&[attempt(0, 10..20), attempt(34, 15..25)], None, 0..30));
    }

    #[test]
    fn only_a_connection_lost_there_and_then_excuses_an_overlap_across_processes() {
        let calls = [attempt(0, 10..20), elsewhere(attempt(34, 15..25))];
        assert!(!passes(ORDERED, calls.to_vec()));
        assert!(passes_with_cut(&calls, Some(0), 12..13));
        assert!(passes_with_cut(&calls, None, 12..13));
        assert!(!passes_with_cut(&calls, Some(2), 12..13));
        assert!(!passes_with_cut(&calls, None, 0..9));
        assert!(!passes_with_cut(&calls, None, 26..30));
    }

    #[test]
    fn an_excused_call_hides_no_overlap_behind_it() {
        let calls = [attempt(0, 10..50), elsewhere(attempt(0, 15..20)), attempt(34, 30..40)];
        assert!(!passes_with_cut(&calls, Some(0), 12..13));
    }

    #[test]
    fn a_queue_without_calls_fails() {
        assert!(!passes(SERIAL, in_turn(&[0])));
    }
}
