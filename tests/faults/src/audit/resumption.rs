//! How long sending and consuming stood still while the broker was able to serve.

use std::{collections::BTreeMap, iter::once, ops::Range, time::Duration};

use super::{Check, seconds};
use crate::{
    journal::{Series, Time, micros},
    run::Record,
};

const LIMIT: Time = micros(Duration::from_secs(5));
/// A queue that confirms no probe for this long, through any node, is unable to serve.
const PROBE_GAP: Time = micros(Duration::from_secs(1));

pub(super) struct Flow {
    pub(super) series: Series,
    pub(super) successes: Vec<Time>,
    /// When its queue confirmed a probe.
    pub(super) probes: Vec<Time>,
}

pub(super) fn check(flows: impl Iterator<Item = Flow>, record: &Record) -> Check {
    let mut worst = BTreeMap::<_, [Time; 2]>::new();
    let mut late = Vec::new();
    for Flow { series, successes, probes } in flows {
        let imposed = (record.outages.iter())
            .filter(|outage| outage.flow.as_ref().is_none_or(|flow| *flow == series))
            .map(|outage| outage.span.clone());
        let unable = gaps(&probes, &record.span).filter(|gap| gap.end - gap.start >= PROBE_GAP);
        let outages: Vec<_> = unable.chain(imposed).collect();
        for silence in gaps(&successes, &record.span) {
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
        lines.push(format!("{count:>3} x {name:<13}{sending:>5.1} s{consuming:>5.1} s"));
    }
    let passed = late.is_empty();
    lines.extend(late);
    Check { name: "resumption", passed, lines }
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
    use crate::schedule::Kind;

    /// In tenths of a second, the flow is silent from 10 to 200 and the probe from 10 to `able`.
    fn passes(able: Time) -> bool {
        let times = |resumed| (0..=10).chain(resumed..300).map(|tenth| tenth * 100_000).collect();
        let flow = Flow { series: Series::calls("q"), successes: times(200), probes: times(able) };
        let faults = vec![(1_000_000, Kind::KillLeader)];
        check(once(flow), &Record { span: 0..30_000_000, faults, ..Record::default() }).passed
    }

    #[test]
    fn the_clock_starts_when_the_probe_is_served_again() {
        assert!(passes(151));
        assert!(!passes(149));
    }
}
