//! Decides which settlements to write, and when.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::util::remove;

/// After a write, later acks wait this long for company. The first on a quiet queue does not wait.
const LINGER: Duration = Duration::from_millis(2);
/// This many frames within this time are a burst.
const BURST_FRAMES: u32 = 24;
const BURST_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Settlement {
    Ack,
    /// It failed, and the queue dead-letters or deletes it.
    Reject,
    /// It failed, and goes back to the queue.
    Requeue,
    /// It goes back to the queue untouched.
    HandBack,
}

#[derive(Debug)]
struct Open {
    tag: u64,
    consumer: u32,
    /// A Spring batch is one delivery, which is finished when all of its fragments are.
    parts: usize,
    arrived: Instant,
}

/// The deliveries of one channel that the broker counts as unacknowledged.
#[derive(Debug, Default)]
pub(super) struct Acks {
    /// Not finished, by tag.
    open: VecDeque<Open>,
    /// Finished and not yet written.
    finished: Vec<(u64, u32, Settlement)>,
    last_write: Option<Instant>,
    /// The frames written since an instant, and when there were last many.
    frames: Option<(Instant, u32)>,
    last_burst: Option<Instant>,
}

impl Acks {
    /// Tags come in rising order.
    pub(super) fn open(&mut self, tag: u64, consumer: u32, arrived: Instant) {
        self.open.push_back(Open { tag, consumer, parts: 1, arrived });
    }

    pub(super) fn split(&mut self, tag: u64, parts: usize) {
        if let Some(index) = self.position(tag) {
            self.open[index].parts = parts;
        }
    }

    /// Finishes one part of a delivery, and returns whether that was the last.
    pub(super) fn finish(&mut self, tag: u64, settlement: Settlement) -> bool {
        let Some(index) = self.position(tag) else { return false };
        self.open[index].parts -= 1;
        let last = self.open[index].parts == 0;
        if last {
            self.finished.push((tag, self.open[index].consumer, settlement));
            remove(&mut self.open, index);
        }
        last
    }

    fn position(&self, tag: u64) -> Option<usize> {
        if self.open.front()?.tag == tag {
            Some(0)
        } else {
            self.open.binary_search_by_key(&tag, |open| open.tag).ok()
        }
    }

    pub(super) fn unfinished(&self) -> usize {
        self.open.len()
    }

    /// The tag and the arrival of the oldest unfinished delivery.
    pub(super) fn oldest(&self) -> Option<(u64, Instant)> {
        self.open.front().map(|open| (open.tag, open.arrived))
    }

    /// How many deliveries still take up prefetch.
    pub(super) fn unsettled(&self) -> usize {
        self.open.len() + self.finished.len()
    }

    pub(super) fn unsettled_of(&self, consumer: u32) -> usize {
        let open = self.open.iter().filter(|open| open.consumer == consumer).count();
        open + self.finished.iter().filter(|(_, of, _)| *of == consumer).count()
    }

    /// Whether so many frames have just been written that a quorum queue may be behind them.
    pub(super) fn had_burst(&self, now: Instant) -> bool {
        self.last_burst.is_some_and(|burst| now - burst < 2 * BURST_TIME)
    }

    /// When to write, if there is anything to write. `enough` settlements do not wait.
    pub(super) fn due(&self, enough: usize, now: Instant) -> Option<Instant> {
        let lingering =
            self.last_write.filter(|_| self.finished.len() < enough).map(|last| last + LINGER);
        (!self.finished.is_empty()).then(|| lingering.unwrap_or(now))
    }

    pub(super) fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// Gives `write` each frame: a tag, its settlement, and whether it covers all lower tags too.
    pub(super) fn flush(&mut self, now: Instant, mut write: impl FnMut(u64, Settlement, bool)) {
        let floor = self.open.front().map_or(u64::MAX, |open| open.tag);
        let mut cumulative = None;
        self.frames.take_if(|(since, _)| now - *since >= BURST_TIME);
        let (_, frames) = self.frames.get_or_insert((now, 0));
        let mut write = |tag, settlement, multiple| {
            *frames += 1;
            write(tag, settlement, multiple);
        };
        for (tag, _, settlement) in self.finished.drain(..) {
            if settlement == Settlement::Ack && tag < floor {
                cumulative = cumulative.max(Some(tag));
            } else {
                write(tag, settlement, false);
            }
        }
        // Last, so that it covers no reject that is still to be written.
        if let Some(tag) = cumulative {
            write(tag, Settlement::Ack, true);
        }
        self.last_burst = if *frames >= BURST_FRAMES { Some(now) } else { self.last_burst };
        self.last_write = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn the_broker_sees_each_delivery_settled_once_as_it_finished(
            parts in vec(1..3_usize, 1..50),
            seed: u64,
        ) {
            let (mut acks, mut random, now) =
                (Acks::default(), fastrand::Rng::with_seed(seed), Instant::now());
            // What the broker holds, and how each has finished if it has.
            let mut unacked = BTreeMap::new();
            let (mut arrivals, mut running) = ((1_u64..).zip(parts).peekable(), Vec::new());
            while arrivals.peek().is_some() || !unacked.is_empty() {
                match random.u8(..3) {
                    0 => {
                        if let Some((tag, parts)) = arrivals.next() {
                            acks.open(tag, 1, now);
                            acks.split(tag, parts);
                            running.extend([tag].repeat(parts));
                            unacked.insert(tag, None);
                        }
                    }
                    1 if !running.is_empty() => {
                        let tag = running.swap_remove(random.usize(..running.len()));
                        let how = random.choice([
                            Settlement::Ack,
                            Settlement::Ack,
                            Settlement::Reject,
                            Settlement::Requeue,
                        ]);
                        prop_assert_eq!(acks.finish(tag, how.unwrap()), !running.contains(&tag));
                        unacked.insert(tag, how.filter(|_| !running.contains(&tag)));
                    }
                    _ => {
                        acks.flush(now, |tag, how, multiple| {
                            assert!(unacked.contains_key(&tag), "{tag} is not outstanding");
                            let covered = unacked
                                .extract_if(if multiple { 0..=tag } else { tag..=tag }, |_, _| {
                                    true
                                });
                            covered.for_each(|(_, finished)| assert_eq!(finished, Some(how)));
                        });
                        prop_assert!(unacked.values().all(Option::is_none));
                    }
                }
            }
        }
    }

    #[test]
    fn a_quiet_queue_acks_at_once_and_a_busy_one_within_the_linger() {
        let (mut acks, start) = (Acks::default(), Instant::now());
        (1..=3).for_each(|tag| acks.open(tag, 1, start));
        assert_eq!(acks.due(2, start), None);
        acks.finish(1, Settlement::Ack);
        assert_eq!(acks.due(2, start), Some(start));
        acks.flush(start, |_, _, _| {});
        acks.finish(2, Settlement::Ack);
        assert_eq!(acks.due(2, start), Some(start + LINGER));
        acks.finish(3, Settlement::Ack);
        assert_eq!(acks.due(2, start), Some(start));
    }
}
