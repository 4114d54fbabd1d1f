//! What a worker shares with others, and must ask before it takes a message or starts a call: the
//! circuit breaker, the byte budget, and the right to run alone.

use std::sync::{
    Arc, LazyLock, Mutex,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use tokio::time::Instant;

use crate::{
    amqp::{Budget, Charge},
    retry::{Breaker, Verdict},
    util::lock,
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
    breaker: Option<Arc<Mutex<Breaker>>>,
    /// The container's.
    budget: Budget,
    /// The part of it that this queue has read back from disk or decompressed.
    unpacked: Budget,
    isolation: Arc<Isolation>,
    calling: bool,
    claiming: bool,
}

impl Admission {
    pub(crate) fn new(
        breaker: Option<Arc<Mutex<Breaker>>>,
        budget: Budget,
        unpacked: Budget,
        isolation: Arc<Isolation>,
    ) -> Self {
        Self { breaker, budget, unpacked, isolation, calling: false, claiming: false }
    }

    pub(super) fn byte_budget(&self) -> usize {
        self.budget.limit()
    }

    /// Whether `bytes` more may be brought into memory. A queue may always have one message, so
    /// that neither a large one nor another queue can stop it.
    pub(super) fn has_room(&self, bytes: usize) -> bool {
        let unpacked = self.unpacked.used();
        unpacked == 0
            || (unpacked <= self.unpacked.limit()
                && self.budget.used() + bytes <= self.budget.limit())
    }

    pub(super) fn charge(&self, bytes: usize) -> [Charge; 2] {
        [self.budget.charge(bytes), self.unpacked.charge(bytes)]
    }

    pub(super) fn circuit_open(&self) -> bool {
        self.breaker.as_ref().is_some_and(|breaker| lock(breaker).is_open())
    }

    pub(super) fn breaker_admits(&self, now: Instant) -> bool {
        self.breaker.as_ref().is_none_or(|breaker| lock(breaker).admit(now))
    }

    pub(super) fn succeeded(&self) {
        self.breaker.iter().for_each(|breaker| lock(breaker).succeeded());
    }

    /// `excused` is how often this message has been excused.
    pub(super) fn failed(&self, excused: u32, now: Instant) -> Verdict {
        self.breaker.as_ref().map_or(Verdict::Counted, |breaker| lock(breaker).failed(excused, now))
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
