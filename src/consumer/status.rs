//! What a worker shows of itself. Health reads this, so it is the current state and not a history.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::QueueContext;
use crate::{
    Error,
    protocol::{Stall, Stalls, Workload},
    telemetry::Event,
    util::lock,
};

const NEVER: u64 = u64::MAX;

#[derive(Clone, Debug)]
pub(crate) enum Phase {
    Starting,
    Consuming,
    /// Another consumer has the queue exclusively.
    StandingBy,
    Failed(Error),
}

pub(crate) struct Status {
    pub(crate) context: Arc<QueueContext>,
    /// Tells the calls that their time is running out: at a stop or a pause, but not at a shrink.
    pub(crate) cancelled: CancellationToken,
    phase: Mutex<Phase>,
    pub(super) stalls: Stalls,
    /// The worker's task has ended.
    pub(crate) gone: AtomicBool,
    /// Acks may have been written that no completed close has vouched for.
    pub(crate) unconfirmed: AtomicBool,
    pub(crate) busy_slots: AtomicUsize,
    /// Deliveries in a listener call.
    pub(crate) in_flight: AtomicUsize,
    /// Deliveries that are not finished.
    pub(crate) held: AtomicUsize,
    pub(crate) finished: AtomicU64,
    born: Instant,
    /// In milliseconds after `born`: when the oldest held delivery arrived, and when the longest
    /// running call is overdue.
    oldest: AtomicU64,
    overdue_at: AtomicU64,
    /// That call has no earlier one to be measured by.
    first_call: AtomicBool,
    overdue_reported: AtomicBool,
}

impl Status {
    pub(crate) fn new(context: &Arc<QueueContext>) -> Arc<Self> {
        Arc::new(Self {
            context: Arc::clone(context),
            cancelled: context.stopping.child_token(),
            phase: Mutex::new(Phase::Starting),
            stalls: Stalls::default(),
            gone: false.into(),
            unconfirmed: false.into(),
            busy_slots: 0.into(),
            in_flight: 0.into(),
            held: 0.into(),
            finished: 0.into(),
            born: Instant::now(),
            oldest: NEVER.into(),
            overdue_at: NEVER.into(),
            first_call: false.into(),
            overdue_reported: false.into(),
        })
    }

    pub(crate) fn phase(&self) -> Phase {
        lock(&self.phase).clone()
    }

    /// Changes the phase, and tells whoever should know.
    pub(crate) fn enter(&self, phase: Phase) {
        let context = &self.context;
        let failed_before =
            matches!(std::mem::replace(&mut *lock(&self.phase), phase.clone()), Phase::Failed(_));
        match phase {
            Phase::Consuming if failed_before => {
                context.log.recovered();
                context.emit(|container, queue| Event::ConsumerRecovered { container, queue });
            }
            Phase::Consuming => {
                context.emit(|container, queue| Event::ConsumerStarted { container, queue })
            }
            Phase::Failed(error) => {
                context.meters.consumer_failures.increment(1);
                if context.log.stalled(&error.to_string(), failed_before) || !failed_before {
                    context.emit(|container, queue| Event::ConsumerFailed {
                        container,
                        queue,
                        error,
                    });
                }
            }
            Phase::Starting | Phase::StandingBy => {}
        }
        context.container.changed.notify_waiters();
    }

    pub(crate) fn show(&self, workload: Workload) {
        let Workload { held, oldest, busy_slots, in_flight, long_call, finished } = workload;
        self.held.store(held, Relaxed);
        self.oldest.store(self.millis(oldest), Relaxed);
        self.busy_slots.store(busy_slots, Relaxed);
        self.in_flight.store(in_flight, Relaxed);
        self.overdue_at.store(self.millis(long_call.map(|call| call.overdue_at)), Relaxed);
        self.first_call.store(long_call.is_some_and(|call| call.first), Relaxed);
        // A machine that replaces one that panicked counts from zero again.
        self.finished.store(finished.max(self.finished.load(Relaxed)), Relaxed);
    }

    fn millis(&self, time: Option<Instant>) -> u64 {
        time.map_or(NEVER, |time| (time - self.born).as_millis() as u64)
    }

    pub(crate) fn oldest_unacked(&self) -> Option<Duration> {
        let oldest = Some(self.oldest.load(Relaxed)).filter(|&oldest| oldest != NEVER)?;
        Some((self.born + Duration::from_millis(oldest)).elapsed())
    }

    /// Reports a call that has become overdue. The worker cannot, if that call blocks its thread.
    pub(crate) fn watch_calls(&self, now: Instant) {
        let overdue = self.is_overdue(now);
        if overdue && !self.overdue_reported.load(Relaxed) {
            self.context.log.slowed(if self.first_call.load(Relaxed) {
                "the listener's first call has run for over 30 s; it may be stuck"
            } else {
                "a call has run far longer than this listener's calls usually do; it may be stuck"
            });
        }
        self.overdue_reported.store(overdue, Relaxed);
    }

    fn is_overdue(&self, now: Instant) -> bool {
        self.millis(Some(now)) >= self.overdue_at.load(Relaxed)
    }

    /// Marks the worker as stalled for as long as `stall` is kept.
    pub(super) fn stall(&self, stall: &mut Option<Stall>, cause: &str) {
        self.context.log.stalled(cause, self.stalls.any());
        self.stalls.keep(stall);
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.stalls.any()
            || (self.overdue_reported.load(Relaxed)
                && !self.first_call.load(Relaxed)
                && self.is_overdue(Instant::now()))
    }
}
