//! How long sending and consuming stood still while the broker was able to serve.

use std::{collections::BTreeMap, iter::once, ops::Range, path::Path, time::Duration};

use super::{Check, Evidence, seconds, with};
use crate::{
    fleet,
    journal::{Attempt, Outcome, Series, Time, micros},
    record::Record,
    traffic::{self, BUSY, QUIET, SHARED},
};

const LIMIT: Time = micros(Duration::from_secs(5));
/// A queue that confirms no probe for this long, through any node, is unable to serve.
const PROBE_GAP: Time = micros(Duration::from_secs(1));

/// A journal's silences, and the times in which its queue was unable to serve.
pub(super) struct Flow {
    series: Series,
    silences: Vec<Range<Time>>,
    unable: Vec<Range<Time>>,
}

impl Flow {
    fn busy(series: Series, attempts: &[Attempt], probes: &[Time], span: &Range<Time>) -> Self {
        let successes: Vec<_> = with(Outcome::Done, attempts).map(|done| done.ended).collect();
        Self { series, silences: gaps(&successes, span).collect(), unable: unable(probes, span) }
    }

    /// A quiet queue is silent only while a confirmed message waits for its call.
    fn quiet(queue: &str, evidence: &Evidence, unable: Vec<Range<Time>>) -> Self {
        let on_queue = |attempt: &&Attempt| traffic::queue(attempt.label.number) == queue;
        let calls: Vec<_> = with(Outcome::Done, &evidence.calls).filter(on_queue).collect();
        let wait = |send: &Attempt| {
            let ends = calls.iter().filter(|call| call.label == send.label).map(|call| call.ended);
            send.ended..ends.min().unwrap_or(evidence.record.span.end)
        };
        let silences = with(Outcome::Done, &evidence.sends).filter(on_queue).map(wait).collect();
        Self { series: Series::calls(queue), silences, unable }
    }
}

pub(super) fn flows(evidence: &Evidence, folder: &Path) -> Vec<Flow> {
    let Record { span, replicas, .. } = &evidence.record;
    let probes = BTreeMap::from(BUSY.map(|queue| {
        let mut times = Series::probes(queue).entries::<Time>(folder);
        times.sort_unstable();
        (queue, times)
    }));
    let busy = fleet::flows(*replicas).into_iter().map(|(series, queue)| {
        let attempts = series.attempts(folder);
        Flow::busy(series, &attempts, &probes[queue], span)
    });
    // A probe would end a queue's quiet, so the busy queues stand in for it.
    let any_unable: Vec<_> = probes.values().flat_map(|times| unable(times, span)).collect();
    busy.chain(QUIET.map(|queue| Flow::quiet(queue, evidence, any_unable.clone()))).collect()
}

/// A killer's crash starts the clock again for the replica that died, and for the queues whose
/// messages it may have held up. No time is taken off, so the restart or takeover must itself
/// bring a success, or the next crash, within the limit.
fn crashes(series: &Series, evidence: &Evidence) -> Vec<Range<Time>> {
    let concerns = |crash: &&Attempt| {
        traffic::held_by_one().any(|queue| *series == Series::calls(queue))
            || *series == Series::calls(SHARED).by(evidence.record.member_of(crash))
    };
    let crashes = with(Outcome::Crashed, &evidence.calls).filter(concerns);
    crashes.map(|crash| crash.ended..crash.ended).collect()
}

pub(super) fn check(flows: Vec<Flow>, evidence: &Evidence) -> Check {
    let record = &evidence.record;
    let mut worst = BTreeMap::<_, [Time; 2]>::new();
    let mut late = Vec::new();
    for Flow { series, silences, unable } in flows {
        let imposed = (record.outages.iter())
            .filter(|outage| outage.flow.as_ref().is_none_or(|flow| *flow == series))
            .map(|outage| outage.span.clone());
        let outages: Vec<_> = imposed.chain(unable).chain(crashes(&series, evidence)).collect();
        for silence in silences {
            let faults = record.faults.partition_point(|(began, _)| *began < silence.end);
            let Some(&(_, kind)) = record.faults[..faults].last() else { continue };
            let delay = longest_part_outside(silence, &outages);
            let side = usize::from(series.name().starts_with("calls"));
            let longest = &mut worst.entry(kind).or_default()[side];
            *longest = delay.max(*longest);
            if delay > LIMIT {
                let (name, delay) = (series.name(), seconds(delay));
                late.push(format!(
                    "late: {name} took {delay:.1} s after fault {faults} ({kind:?})"
                ));
            }
        }
    }
    let mut lines = vec![format!(
        "longest silence while the broker could serve (limit {} s): sending, consuming",
        seconds(LIMIT)
    )];
    for (kind, longest) in worst {
        let count = record.faults.iter().filter(|(_, other)| *other == kind).count();
        let (name, [sending, consuming]) = (format!("{kind:?}"), longest.map(seconds));
        lines.push(format!("{count:>3} x {name:<14}{sending:>5.1} s{consuming:>5.1} s"));
    }
    Check::new("resumption", lines, late)
}

fn unable(probes: &[Time], span: &Range<Time>) -> Vec<Range<Time>> {
    gaps(probes, span).filter(|gap| gap.end - gap.start >= PROBE_GAP).collect()
}

/// The parts into which `times`, in rising order, cut `span`.
fn gaps(times: &[Time], span: &Range<Time>) -> impl Iterator<Item = Range<Time>> {
    let inside = times.iter().copied().filter(|time| span.contains(time));
    once(span.start).chain(inside.clone()).zip(inside.chain([span.end])).map(|(from, to)| from..to)
}

fn longest_part_outside(silence: Range<Time>, outages: &[Range<Time>]) -> Time {
    let mut within: Vec<_> =
        outages.iter().filter(|out| out.start < silence.end && silence.start < out.end).collect();
    within.sort_by_key(|outage| outage.start);
    let (mut able_since, mut longest) = (silence.start, 0);
    for outage in within {
        longest = outage.start.saturating_sub(able_since).max(longest);
        able_since = outage.end.max(able_since);
    }
    silence.end.saturating_sub(able_since).max(longest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        audit::made_up::{attempt, crash, two_replicas},
        record::Outage,
        schedule::Kind,
        traffic::{FIRST_QUIET, ORDERED},
    };

    const TENTH: Time = 100_000;

    fn evidence() -> Evidence {
        let mut evidence = two_replicas();
        evidence.record.span = 0..300 * TENTH;
        evidence.record.faults = vec![(10 * TENTH, Kind::KillLeader)];
        evidence
    }

    /// In tenths of a second, the flow is silent from 10 to 200 and the probe from 10 to `able`.
    fn passes(series: Series, able: Time, evidence: &Evidence) -> bool {
        let times = |resumed| (0..=10).chain(resumed..300).map(|tenth| tenth * TENTH);
        let calls: Vec<_> = times(200).map(|time| attempt(0, time..time)).collect();
        let probes: Vec<_> = times(able).collect();
        check(vec![Flow::busy(series, &calls, &probes, &evidence.record.span)], evidence).passed
    }

    fn with_crashes(tenths: &[Time]) -> Evidence {
        Evidence {
            calls: tenths.iter().map(|tenth| crash(0, tenth * TENTH)).collect(),
            ..evidence()
        }
    }

    #[test]
    fn the_clock_starts_when_the_probe_is_served_again() {
        assert!(passes(Series::calls(ORDERED), 151, &evidence()));
        assert!(!passes(Series::calls(ORDERED), 149, &evidence()));
    }

    #[test]
    fn each_crash_allows_the_limit_once_more() {
        assert!(passes(Series::calls(ORDERED), 11, &with_crashes(&[55, 105, 155])));
        assert!(!passes(Series::calls(ORDERED), 11, &with_crashes(&[55, 110, 155])));
        assert!(!passes(Series::calls(ORDERED), 11, &with_crashes(&[55, 105, 145])));
    }

    #[test]
    fn a_crash_excuses_neither_another_replica_nor_the_publisher() {
        let evidence = with_crashes(&[55, 105, 155]);
        assert!(passes(Series::calls(SHARED).by(&fleet::replica(0)), 11, &evidence));
        assert!(!passes(Series::calls(SHARED).by(&fleet::replica(1)), 11, &evidence));
        assert!(!passes(Series::sends(ORDERED), 11, &evidence));
    }

    #[test]
    fn a_pause_excuses_only_the_replica_that_was_paused() {
        let flow = |index| Series::calls(SHARED).by(&fleet::replica(index));
        let mut evidence = evidence();
        evidence.record.outages.push(Outage { flow: Some(flow(0)), span: 0..190 * TENTH });
        assert!(passes(flow(0), 11, &evidence));
        assert!(!passes(flow(1), 11, &evidence));
    }

    #[test]
    fn a_quiet_queues_message_must_be_handled_in_time() {
        let at = |tenth: Time| attempt(FIRST_QUIET, tenth * TENTH..tenth * TENTH);
        for (calls, in_time) in [(vec![at(149)], true), (vec![at(151)], false), (vec![], false)] {
            let evidence = Evidence { sends: vec![at(100)], calls, ..evidence() };
            let flow = Flow::quiet(traffic::queue(FIRST_QUIET), &evidence, Vec::new());
            assert_eq!(check(vec![flow], &evidence).passed, in_time);
        }
    }
}
