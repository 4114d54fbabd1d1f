//! How long a partition paused when it moved at a join or a stop.

use std::collections::HashMap;

use super::{Check, Evidence, seconds};
use crate::{
    journal::{Attempt, Time},
    partitions,
};

/// No length is promised, beyond the time to balance.
pub(super) fn check(evidence: &Evidence) -> Check {
    let mut pauses = pauses(evidence);
    pauses.sort_unstable();
    let Some(&longest) = pauses.last() else {
        return Check::new("moves", vec![], vec!["no partition moved gracefully".to_owned()]);
    };
    let figures = format!(
        "{} graceful moves: the longest pause {:.2} s, the median {:.2} s",
        pauses.len(),
        seconds(longest),
        seconds(pauses[pauses.len() / 2])
    );
    Check::new("moves", vec![figures], vec![])
}

/// From the last call in one process to the first in the next, less the time with nothing to do.
fn pauses(Evidence { record, sends, calls }: &Evidence) -> Vec<Time> {
    let sent: HashMap<_, _> = sends.iter().rev().map(|it| (it.label.number, it.began)).collect();
    let is_graceful =
        |time| record.changes.iter().any(|it| it.event.is_graceful() && it.span.contains(&time));
    let mut calls: Vec<_> = calls.iter().collect();
    calls.sort_by_key(|call| call.began);
    let (mut latest, mut pauses) = ([None::<&Attempt>; partitions::COUNT], Vec::new());
    for call in calls {
        let before = latest[partitions::of(call.label.number)].replace(call);
        if let Some(before) = before
            && before.process != call.process
            && is_graceful(call.began)
        {
            let due = before.ended.max(sent.get(&call.label.number).copied().unwrap_or_default());
            pauses.push(call.began.saturating_sub(due));
        }
    }
    pauses
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        audit::made_up::{call_in, change},
        walk::Event,
    };

    #[test]
    fn a_pause_counts_only_in_a_graceful_move_and_while_a_message_waits() {
        let measure = |event, sent| {
            let calls = vec![call_in(5, 0, 9), call_in(6, 0, 20), call_in(5, 1, 50)];
            let sends = vec![call_in(5, 2, sent)];
            let mut evidence = Evidence { sends, calls, ..Evidence::default() };
            evidence.record.changes.push(change(event, 0..100));
            pauses(&evidence)
        };
        assert_eq!(measure(Event::Stop(1), 0), [40]);
        assert_eq!(measure(Event::Stop(1), 45), [5]);
        assert!(measure(Event::Kill(1), 0).is_empty());
    }
}
