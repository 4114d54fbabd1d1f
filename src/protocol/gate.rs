//! What holds back the calls of all of a queue's workers: an open circuit, or a listener that has
//! been throttled.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::time::Instant;

use crate::{
    retry::{Attempt, Breaker, CircuitBreaker},
    util::lock,
};

/// Clones share it.
#[derive(Clone, Debug)]
pub(crate) struct Gate(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// Nothing is held back and nothing has failed lately, so a call need not take the lock.
    calm: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    breaker: Option<Breaker>,
    throttled_until: Option<Instant>,
}

impl Gate {
    pub(crate) fn new(breaker: Option<CircuitBreaker>) -> Self {
        let state = State { breaker: breaker.map(Breaker::new), throttled_until: None };
        Self(Arc::new(Shared { calm: true.into(), state: Mutex::new(state) }))
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.0.state);
        let result = change(&mut state);
        let calm = state.throttled_until.is_none() && state.breaker.iter().all(Breaker::is_calm);
        self.0.calm.store(calm, Relaxed);
        result
    }

    fn is_calm(&self) -> bool {
        self.0.calm.load(Relaxed)
    }

    pub(super) fn breaker<T>(&self, change: impl FnOnce(&mut Breaker) -> T) -> Option<T> {
        self.change(|state| state.breaker.as_mut().map(change))
    }

    /// For what a calm breaker has no use or no answer for.
    pub(super) fn troubled_breaker<T>(&self, change: impl FnOnce(&mut Breaker) -> T) -> Option<T> {
        if self.is_calm() { None } else { self.breaker(change) }
    }

    pub(crate) fn circuit_open(&self) -> bool {
        self.troubled_breaker(|breaker| breaker.is_open()) == Some(true)
    }

    pub(crate) fn has_outage(&self, now: Instant) -> bool {
        self.troubled_breaker(|breaker| breaker.has_outage(now)) == Some(true)
    }

    pub(super) fn throttle(&self, until: Instant) {
        self.change(|state| state.throttled_until = state.throttled_until.max(Some(until)));
    }

    pub(super) fn is_throttled(&self, now: Instant) -> bool {
        !self.is_calm() && lock(&self.0.state).throttled_until > Some(now)
    }

    /// Lets a call through if `permit` then does too, or gives when to ask again.
    pub(super) fn pass(
        &self,
        attempt: Attempt,
        now: Instant,
        permit: impl FnOnce() -> Result<(), Instant>,
    ) -> Result<(), Instant> {
        if self.is_calm() {
            return permit();
        }
        self.change(|State { breaker, throttled_until }| {
            throttled_until.take_if(|until| *until <= now);
            let probe = breaker.as_ref().and_then(|breaker| breaker.next_probe(attempt));
            probe.max(*throttled_until).filter(|&due| due > now).map_or(Ok(()), Err)?;
            permit()?;
            breaker.iter_mut().for_each(|breaker| breaker.called(attempt, now));
            Ok(())
        })
    }
}
