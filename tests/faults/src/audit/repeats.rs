//! Whether a kill or a lost connection explains every call that was repeated.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::Range,
    time::Duration,
};

use super::{Check, Evidence, examples};
use crate::{
    journal::{Attempt, Outcome, Time, micros},
    record::Record,
    traffic::Fate,
};

/// A call that ended this long before a fault must have had its ack.
const ACKED: Time = micros(Duration::from_secs(2));

pub(super) fn check(Evidence { record, sends, calls }: &Evidence) -> Check {
    let sent_twice: HashSet<_> =
        sends.iter().filter(|send| was_in_doubt(send, record)).map(|it| it.label.number).collect();
    let mut calls: Vec<_> = calls.iter().collect();
    calls.sort_by_key(|call| call.began);
    let (mut kills, mut cuts, mut copies, mut unexplained) = (0, 0, 0, BTreeSet::new());
    let mut latest = HashMap::new();
    for call in calls {
        let number = call.label.number;
        let Some(before) = latest.insert(number, call).filter(|it| !asks_for_retry(it)) else {
            continue;
        };
        let lost_ack = |fault: &Range<Time>| {
            before.began < fault.end && fault.start < call.began.min(before.ended + ACKED)
        };
        if kill_of(before, record).is_some_and(lost_ack) {
            kills += 1;
        } else if record.disconnections_of(before).any(lost_ack) {
            cuts += 1;
        } else if sent_twice.contains(&number) {
            copies += 1;
        } else {
            unexplained.insert(number);
        }
    }
    let figures = format!(
        "{} unexplained; {kills} at a kill, {cuts} at a replica's lost connection, {copies} at the \
         publisher's",
        unexplained.len()
    );
    Check::new("repeats", vec![figures], Vec::from_iter(examples("repeated", &unexplained)))
}

/// The broker may have taken it without the publisher hearing so.
fn was_in_doubt(send: &Attempt, record: &Record) -> bool {
    record.disconnections_of(send).any(|span| send.began < span.end && span.start < send.ended)
}

/// A call that the library abandoned asks for none, since a graceful move must let it end.
fn asks_for_retry(call: &Attempt) -> bool {
    matches!(call.outcome, Outcome::Failed | Outcome::Panicked)
        && call.label.fate != Fate::FailsPermanently
}

fn kill_of<'a>(call: &Attempt, record: &'a Record) -> Option<&'a Range<Time>> {
    let process = call.process?;
    let end = record.changes.iter().find(|change| change.ended.contains(&process))?;
    end.event.kills_replicas().then_some(&end.span)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        audit::made_up::{call_in, change, two_replicas},
        fleet,
        record::Disconnection,
        walk::Event,
    };

    /// Process 0 handles a message at 10, and process 1 handles it again at `again`.
    fn repeated(again: Time) -> Evidence {
        Evidence { calls: vec![call_in(0, 0, 10), call_in(0, 1, again)], ..two_replicas() }
    }

    #[test]
    fn only_a_kill_of_that_process_soon_after_the_call_explains_a_repeat() {
        let passes = |event, ended, at: Time, again| {
            let (mut evidence, mut change) = (repeated(again), change(event, at..at + 100));
            change.ended = vec![ended];
            evidence.record.changes.push(change);
            check(&evidence).passed
        };
        assert!(passes(Event::Kill(1), 0, 20, 30) && passes(Event::Crash, 0, 20, 30));
        assert!(!passes(Event::Stop(1), 0, 20, 30) && !passes(Event::Deploy, 0, 20, 30));
        assert!(!passes(Event::Kill(1), 1, 20, 30));
        assert!(!passes(Event::Kill(1), 0, 40, 30));
        assert!(!passes(Event::Kill(1), 0, 2 * ACKED, 3 * ACKED));
    }

    #[test]
    fn only_a_connection_lost_there_and_then_explains_a_repeat() {
        let passes = |replica, span| {
            let (mut evidence, member) = (repeated(30), Some(fleet::replica(replica)));
            evidence.record.disconnections.push(Disconnection { member, span });
            check(&evidence).passed
        };
        assert!(passes(0, 20..25));
        assert!(!passes(1, 20..25) && !passes(0, 0..5) && !passes(0, 40..45));
    }

    #[test]
    fn a_retry_is_no_repeat_but_a_call_after_an_abandoned_or_final_one_is() {
        let passes = |outcome, fate| {
            let mut evidence = repeated(30);
            (evidence.calls[0].outcome, evidence.calls[0].label.fate) = (outcome, fate);
            check(&evidence).passed
        };
        assert!(passes(Outcome::Failed, Fate::FailsOnce));
        assert!(!passes(Outcome::Failed, Fate::FailsPermanently));
        assert!(!passes(Outcome::Abandoned, Fate::Succeeds));
    }
}
