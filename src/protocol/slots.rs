//! The listener calls that are running, and whether one has run for too long.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use crate::util::remove;

/// A call is overdue when it has run this long, and this many times as long as is usual.
const OVERDUE: Duration = Duration::from_secs(30);
const TIMES_USUAL: u32 = 10;

/// The call that has run the longest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LongCall {
    pub(crate) overdue_at: Instant,
    /// No call has ended yet, so this one may be as long as the listener's calls always are.
    pub(crate) first: bool,
}

/// Roughly how long a queue's calls take, for a worker that has made none yet. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct UsualCall(Arc<AtomicU64>);

impl UsualCall {
    fn get(&self) -> Option<Duration> {
        self.0.load(Relaxed).checked_sub(1).map(Duration::from_secs)
    }

    /// Whole seconds rarely change, so busy workers do not contend for it.
    fn set(&self, usual: Duration) {
        let stored = usual.as_secs() + 1;
        if self.0.load(Relaxed) != stored {
            self.0.store(stored, Relaxed);
        }
    }
}

#[derive(Debug)]
pub(super) struct Slots {
    limit: usize,
    busy: usize,
    /// Each call's id and start, oldest first.
    running: VecDeque<(u64, Instant)>,
    deliveries: usize,
    usual: Option<Duration>,
    shared: UsualCall,
}

impl Slots {
    pub(super) fn new(limit: usize, shared: UsualCall) -> Self {
        Self { limit, busy: 0, running: VecDeque::new(), deliveries: 0, usual: None, shared }
    }

    pub(super) fn free(&self) -> usize {
        self.limit - self.busy
    }

    /// The deliveries in calls.
    pub(super) fn deliveries(&self) -> usize {
        self.deliveries
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn start(&mut self, id: u64, deliveries: usize, now: Instant) {
        self.busy += 1;
        self.deliveries += deliveries;
        self.running.push_back((id, now));
    }

    /// With manual acks, that can be before the call ends.
    pub(super) fn release(&mut self) {
        self.busy -= 1;
    }

    /// Gives when the call started.
    pub(super) fn end(&mut self, id: u64, deliveries: usize, took: Duration) -> Option<Instant> {
        let index = self.running.iter().position(|(running, _)| *running == id);
        let ended = index.and_then(|index| remove(&mut self.running, index));
        self.deliveries -= deliveries;
        // A long call raises it at once, and it takes many short ones to bring it down.
        let nanos = |time: Duration| time.as_nanos() as u64;
        let usual = match (self.usual().map(nanos), nanos(took)) {
            (Some(usual), took) if took < usual => usual - (usual - took) / 64,
            (Some(usual), took) => usual + (took - usual) / 4,
            (None, took) => took,
        };
        self.shared.set(*self.usual.insert(Duration::from_nanos(usual)));
        ended.map(|(_, start)| start)
    }

    fn usual(&self) -> Option<Duration> {
        self.usual.or_else(|| self.shared.get())
    }

    /// How long a call may run before it is overdue.
    pub(super) fn patience(&self) -> Duration {
        let long = self
            .usual()
            .filter(|&usual| usual > const { OVERDUE.checked_div(TIMES_USUAL).unwrap() });
        long.map_or(OVERDUE, |usual| usual.saturating_mul(TIMES_USUAL))
    }

    pub(super) fn longest(&self) -> Option<LongCall> {
        let (_, start) = self.running.front()?;
        Some(LongCall { overdue_at: *start + self.patience(), first: self.usual().is_none() })
    }

    /// From when on every running call counts as hung.
    pub(super) fn all_overdue_at(&self) -> Option<Instant> {
        self.running.back().map(|(_, start)| *start + self.patience())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overdue_after(history: &[u64]) -> (u64, bool) {
        let (mut slots, now) = (Slots::new(1, UsualCall::default()), Instant::now());
        for &seconds in history {
            slots.start(0, 1, now);
            slots.release();
            slots.end(0, 1, Duration::from_secs(seconds));
        }
        slots.start(1, 1, now);
        let LongCall { overdue_at, first } = slots.longest().unwrap();
        ((overdue_at - now).as_secs(), first)
    }

    #[test]
    fn a_new_worker_goes_by_the_calls_of_those_before_it() {
        let (shared, now) = (UsualCall::default(), Instant::now());
        let [mut old, mut new] = [(); 2].map(|()| Slots::new(1, shared.clone()));
        old.start(0, 1, now);
        old.end(0, 1, Duration::from_secs(60));
        new.start(0, 1, now);
        let LongCall { overdue_at, first } = new.longest().unwrap();
        assert_eq!((overdue_at - now, first), (Duration::from_secs(600), false));
    }

    #[test]
    fn a_call_is_overdue_by_the_measure_of_those_before_it() {
        assert_eq!(overdue_after(&[]), (30, true));
        assert_eq!(overdue_after(&[0; 100]), (30, false));
        assert_eq!(overdue_after(&[600, 600]), (6000, false));
        assert!(overdue_after(&[[0; 9].as_slice(), &[120]].concat().repeat(5)).0 > 120);
        assert_eq!(overdue_after(&[[120].as_slice(), &[0; 500]].concat()), (30, false));
    }
}
