//! The one gate that a worker asks before it takes a message or starts a call: the circuit breaker,
//! a throttle, the rate limit, the byte budget, the slots that partitions share, and the right to
//! run alone.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::time::Instant;

use super::{Gate, Share};
use crate::{
    amqp::{Budget, Charge},
    retry::{Attempt, RateLimit, Turn},
};

/// Lets one call run with no other in its process, so that a crash can be blamed on it.
#[derive(Debug, Default)]
pub(crate) struct Isolation {
    claimed: AtomicBool,
    /// The workers that are running calls.
    calling: AtomicUsize,
}

impl Isolation {
    pub(crate) fn of_this_process() -> Arc<Self> {
        static PROCESS: LazyLock<Arc<Isolation>> = LazyLock::new(Arc::default);
        Arc::clone(&PROCESS)
    }
}

#[derive(Debug)]
pub(crate) struct Admission {
    pub(super) gate: Gate,
    rate: Option<RateLimit>,
    turn: Option<Turn>,
    pace: Option<Duration>,
    /// The container's.
    budget: Budget,
    /// The part of it that this queue, or its group, has read back from disk or decompressed.
    unpacked: Budget,
    /// This worker's part of that.
    own: Budget,
    isolation: Arc<Isolation>,
    pub(super) share: Option<Share>,
    calling: bool,
    claiming: bool,
}

impl Admission {
    pub(crate) fn new(
        gate: Gate,
        rate: Option<RateLimit>,
        budget: Budget,
        unpacked: Budget,
        isolation: Arc<Isolation>,
    ) -> Self {
        let (turn, pace) = (None, None);
        Self {
            gate,
            rate,
            turn,
            pace,
            budget,
            unpacked,
            own: Budget::new(usize::MAX),
            isolation,
            share: None,
            calling: false,
            claiming: false,
        }
    }

    /// For the worker of a partition.
    pub(crate) fn sharing(mut self, share: Option<Share>) -> Self {
        self.share = share;
        self
    }

    pub(super) fn byte_budget(&self) -> usize {
        self.budget.limit()
    }

    /// Whether `bytes` more may be brought into memory. A queue may always have one message, so
    /// that neither a large one nor another queue can stop it. Partitions are too many for that, so
    /// a quarter of the budget is kept for those that have none.
    pub(super) fn has_room(&self, bytes: usize) -> bool {
        let (unpacked, used, limit) =
            (self.unpacked.used(), self.budget.used(), self.budget.limit());
        let kept = if self.share.is_some() { limit / 4 } else { 0 };
        unpacked == 0
            || (kept > 0 && self.own.used() == 0 && used < limit)
            || (unpacked <= self.unpacked.limit() && used + bytes <= limit - kept)
    }

    pub(super) fn charge(&self, bytes: usize) -> [Charge; 3] {
        [&self.budget, &self.unpacked, &self.own].map(|budget| budget.charge(bytes))
    }

    /// Lets a call start, past the breaker, a throttle and the rate, or gives when to ask again.
    pub(super) fn admit(&mut self, attempt: Attempt, now: Instant) -> Result<(), Instant> {
        let Self { gate, rate, turn, pace, .. } = self;
        gate.pass(attempt, now, || {
            let taken = rate.as_ref().map(|rate| rate.take(turn, now)).transpose()?;
            *pace = taken;
            Ok(())
        })
    }

    /// How far apart the rate lets this worker's calls start.
    pub(super) fn pace(&self) -> Option<Duration> {
        self.pace
    }

    pub(super) fn awaits_permit(&self) -> bool {
        self.turn.is_some()
    }

    /// Whether a call may start beside others. If so, the worker counts as calling.
    pub(super) fn join(&mut self) -> bool {
        // Counting first means that a claim either sees us or is seen.
        if !std::mem::replace(&mut self.calling, true) {
            self.isolation.calling.fetch_add(1, SeqCst);
        }
        !self.is_claimed()
    }

    pub(super) fn leave(&mut self) {
        if std::mem::take(&mut self.calling) {
            self.isolation.calling.fetch_sub(1, SeqCst);
        }
    }

    /// Keeps new calls from starting anywhere in the process, unless another worker does already.
    pub(super) fn claim(&mut self) -> bool {
        self.claiming = self.claiming || !self.isolation.claimed.swap(true, SeqCst);
        self.claiming
    }

    pub(super) fn is_claimed(&self) -> bool {
        self.isolation.claimed.load(SeqCst)
    }

    pub(super) fn is_alone(&self) -> bool {
        self.isolation.calling.load(SeqCst) == 0
    }

    pub(super) fn release_claim(&mut self) {
        if std::mem::take(&mut self.claiming) {
            self.isolation.claimed.store(false, SeqCst);
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.leave();
        self.release_claim();
    }
}
