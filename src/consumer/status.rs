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

use super::context::QueueContext;
use crate::{Error, telemetry::Event, util::lock};

#[derive(Clone, Debug)]
pub(crate) enum Phase {
    Starting,
    Consuming,
    /// Another consumer has the queue exclusively.
    StandingBy,
    Failed(Error),
}

pub(crate) struct Status {
    pub(crate) feed: Arc<QueueContext>,
    /// Tells the calls that their time is running out: at a stop or a pause, but not at a shrink.
    pub(crate) cancelled: CancellationToken,
    phase: Mutex<Phase>,
    stalls: AtomicUsize,
    /// The worker's task has ended.
    pub(crate) gone: AtomicBool,
    /// Acks may have been written that no completed close has vouched for.
    pub(crate) unconfirmed: AtomicBool,
    /// Set by each settlement, and cleared by whoever looks for idleness.
    pub(crate) active: AtomicBool,
    pub(crate) busy_slots: AtomicUsize,
    /// Deliveries in a listener call.
    pub(crate) in_flight: AtomicUsize,
    /// Deliveries that are not finished.
    pub(crate) held: AtomicUsize,
    pub(crate) finished: AtomicU64,
    born: Instant,
    /// When the oldest held delivery arrived, in milliseconds after `born`.
    oldest: AtomicU64,
}

impl Status {
    pub(crate) fn new(feed: &Arc<QueueContext>) -> Arc<Self> {
        Arc::new(Self {
            feed: Arc::clone(feed),
            cancelled: feed.stopping.child_token(),
            phase: Mutex::new(Phase::Starting),
            stalls: 0.into(),
            gone: false.into(),
            unconfirmed: false.into(),
            active: false.into(),
            busy_slots: 0.into(),
            in_flight: 0.into(),
            held: 0.into(),
            finished: 0.into(),
            born: Instant::now(),
            oldest: 0.into(),
        })
    }

    pub(crate) fn phase(&self) -> Phase {
        lock(&self.phase).clone()
    }

    /// Changes the phase, and tells whoever should know.
    pub(crate) fn enter(&self, phase: Phase) {
        let feed = &self.feed;
        let failed_before =
            matches!(std::mem::replace(&mut *lock(&self.phase), phase.clone()), Phase::Failed(_));
        match phase {
            Phase::Consuming if failed_before => {
                feed.log_recovery();
                feed.emit(|queue| Event::ConsumerRecovered { queue });
            }
            Phase::Consuming => feed.emit(|queue| Event::ConsumerStarted { queue }),
            Phase::Failed(error) => {
                feed.meters.consumer_failures.increment(1);
                if feed.report(&error.to_string(), failed_before) || !failed_before {
                    feed.emit(|queue| Event::ConsumerFailed { queue, error });
                }
            }
            Phase::Starting | Phase::StandingBy => {}
        }
        feed.core.changed.notify_waiters();
    }

    pub(crate) fn show_held(&self, held: usize, oldest: Option<Instant>) {
        self.held.store(held, Relaxed);
        self.oldest
            .store(oldest.map_or(0, |arrived| (arrived - self.born).as_millis() as u64), Relaxed);
    }

    pub(crate) fn show_calls(&self, busy_slots: usize, in_flight: usize) {
        self.busy_slots.store(busy_slots, Relaxed);
        self.in_flight.store(in_flight, Relaxed);
    }

    pub(crate) fn oldest_unacked(&self) -> Option<Duration> {
        let arrived = self.born + Duration::from_millis(self.oldest.load(Relaxed));
        (self.held.load(Relaxed) > 0).then(|| arrived.elapsed())
    }

    /// Marks the worker as stalled for as long as `stall` is kept.
    pub(crate) fn stall(self: &Arc<Self>, stall: &mut Option<Stall>, cause: &str) {
        self.feed.report(cause, self.is_stalled());
        stall.get_or_insert_with(|| {
            self.stalls.fetch_add(1, Relaxed);
            Stall(Arc::clone(self))
        });
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.stalls.load(Relaxed) > 0
    }
}

pub(crate) struct Stall(Arc<Status>);

impl Drop for Stall {
    fn drop(&mut self) {
        self.0.stalls.fetch_sub(1, Relaxed);
    }
}
