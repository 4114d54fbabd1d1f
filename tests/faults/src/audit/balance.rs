//! Whether the replicas' shares came out even after each change, and in time.

use std::{collections::BTreeMap, time::Duration};

use super::{Check, Evidence, seconds};
use crate::{
    journal::{Time, micros},
    record::Change,
    shares,
    walk::Event,
};

/// After a join, a stop or a kill. After a fault of the network or the broker, it must only come.
const LIMIT: Time = micros(Duration::from_secs(10));

fn cause(event: Event) -> (&'static str, Option<Time>) {
    match event {
        Event::Join(_) => ("a join", Some(LIMIT)),
        Event::Stop(_) | Event::Deploy => ("a stop", Some(LIMIT)),
        Event::Kill(_) | Event::Crash => ("a kill", Some(LIMIT)),
        Event::CutOne | Event::CutAll => ("a cut", None),
        Event::KillNode | Event::NodeReturns => ("a node's death or return", None),
        Event::Start => ("the start", None),
    }
}

pub(super) fn check(Evidence { record, calls, .. }: &Evidence) -> Check {
    let (mut times, mut failures) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for Change { event, span, live, .. } in &record.changes {
        let at = seconds(span.start - record.span.start);
        let change = format!("{event:?} at {at:.0} s, to {} replicas", live.len());
        let (cause, limit) = cause(*event);
        match shares::even_since(calls, span, live).map(|since| since - span.start) {
            Ok(time) => {
                times.entry(cause).or_default().push(time);
                if limit.is_some_and(|limit| time > limit) {
                    failures.push(format!("{change}: even only after {:.1} s", seconds(time)));
                }
            }
            Err(what) => failures.push(format!("{change}: {what}")),
        }
    }
    let figures = times.into_iter().map(|(cause, times)| {
        let longest = seconds(times.iter().copied().max().unwrap_or_default());
        format!("even within {longest:.1} s of {cause} ({} in all)", times.len())
    });
    Check::new("balance", figures.collect(), failures)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        audit::made_up::{call_in, change},
        partitions::COUNT,
    };

    const SECOND: Time = 1_000_000;

    /// Over 20 s, with three replicas. `owner` says who handles a partition in each second.
    fn passes(event: Event, owner: impl Fn(usize, Time) -> Option<usize>) -> bool {
        let mut evidence = Evidence::default();
        for second in 0..20 {
            let call = |it| Some(call_in(it, owner(it, second)?, second * SECOND));
            evidence.calls.extend((0..COUNT).filter_map(call));
        }
        let live = vec![1, 2, 3];
        evidence.record.changes.push(Change { live, ..change(event, 0..20 * SECOND) });
        check(&evidence).passed
    }

    fn even(partition: usize) -> usize {
        1 + partition % 3
    }

    #[test]
    fn shares_may_differ_by_one_and_no_more() {
        assert!(passes(Event::Join(1), |it, _| Some(even(it))));
        assert!(!passes(Event::Join(1), |it, _| Some(if it == 1 { 1 } else { even(it) })));
        assert!(!passes(Event::Join(1), |it, _| Some(1 + it % 2)));
    }

    #[test]
    fn they_must_be_even_within_ten_seconds_of_a_join_a_stop_or_a_kill() {
        let from = |late| move |it, second| Some(if second < late { 1 } else { even(it) });
        for event in [Event::Join(1), Event::Stop(1), Event::Kill(1), Event::Deploy, Event::Crash] {
            assert!(passes(event, from(10)) && !passes(event, from(11)));
        }
        assert!(passes(Event::CutAll, from(11)) && !passes(Event::CutAll, from(20)));
    }

    #[test]
    fn a_partition_that_falls_silent_or_stays_with_an_ended_replica_fails() {
        assert!(!passes(Event::Stop(1), |it, second| (it > 0 || second < 5).then(|| even(it))));
        assert!(!passes(Event::Stop(1), |it, _| Some(if it == 0 { 0 } else { even(it) })));
    }

    #[test]
    fn shares_that_are_even_but_keep_moving_fail() {
        assert!(!passes(Event::CutAll, |it, second| Some(even(it + second as usize))));
    }
}
