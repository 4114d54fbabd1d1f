//! Decides how many workers a queue should have. It does no I/O.

use std::{ops::RangeInclusive, time::Duration};

use tokio::time::Instant;

/// One look at a pool.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    /// The workers that it would take to run the calls that are running.
    pub(super) needed: usize,
    /// The workers are busy, and messages wait in the queue.
    pub(super) backlog: bool,
}

/// Doubles on a backlog, which catches up with a burst in a few looks. Shrinks only after a whole
/// idle time, and never below the busiest moment of that time.
#[derive(Debug)]
pub(super) struct Scaler {
    wanted: usize,
    backlog_before: bool,
    calm_since: Instant,
    peak: usize,
}

impl Scaler {
    pub(super) fn new(now: Instant) -> Self {
        Self { wanted: 0, backlog_before: false, calm_since: now, peak: 0 }
    }

    pub(super) fn wanted(&self, range: &RangeInclusive<usize>) -> usize {
        self.wanted.clamp(*range.start(), *range.end())
    }

    pub(super) fn observe(
        &mut self,
        load: Load,
        range: &RangeInclusive<usize>,
        idle_time: Duration,
        now: Instant,
    ) {
        self.wanted = self.wanted(range);
        self.peak = self.peak.max(load.needed);
        // One look can catch a blip.
        let grow = load.backlog && self.backlog_before;
        self.backlog_before = load.backlog && !grow;
        let rested = now - self.calm_since >= idle_time;
        if grow {
            self.wanted *= 2;
        } else if rested && !load.backlog {
            self.wanted = self.wanted.min(self.peak.max(self.wanted / 2));
        }
        if load.backlog || rested {
            (self.calm_since, self.peak) = (now, load.needed);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_steady_load_is_met_quickly_and_then_nothing_flaps(
            demand in 0..20_usize,
            min in 1..4_usize,
            spare in 0..12_usize,
        ) {
            let (range, start) = (min..=min + spare, Instant::now());
            let mut scaler = Scaler::new(start);
            let mut run = |demand: usize, looks: std::ops::Range<u32>| -> Vec<usize> {
                looks
                    .map(|look| {
                        let workers = scaler.wanted(&range);
                        let load = Load { needed: demand.min(workers), backlog: demand > workers };
                        scaler.observe(
                            load,
                            &range,
                            Duration::from_secs(10),
                            start + Duration::from_millis(250) * look,
                        );
                        scaler.wanted(&range)
                    })
                    .collect()
            };
            let enough = demand.clamp(min, min + spare);
            let sizes = run(demand, 0..400);
            prop_assert!(sizes[8..].iter().all(|&size| size >= enough));
            prop_assert!(sizes[8..].is_sorted_by(|earlier, later| earlier >= later));
            prop_assert_eq!(sizes[399], enough);
            prop_assert_eq!(run(0, 400..640).pop(), Some(min));
        }
    }
}
