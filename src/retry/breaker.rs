//! The circuit breaker. It does no I/O.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use crate::{Error, error::ensure, lenient, util::after};

/// A message is given up on after this many failed probes, in case it is the one at fault. The next
/// gets four times as many, up to the most, so a long outage costs only a few.
const FIRST_PATIENCE: u32 = 8;
const MOST_PATIENCE: u32 = 512;

/// Stops a container from parking its backlog while something that every call needs is down.
///
/// After a number of retryable failures in a row, the container stops calling and hands its buffers
/// back. It then probes with one call in each interval, and resumes when one succeeds. Failures use
/// up no retries meanwhile. The default is 5 failures and a probe every 5 s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CircuitBreaker {
    #[serde(deserialize_with = "lenient::one")]
    failures: u32,
    #[serde(deserialize_with = "lenient::one")]
    probe_every: Duration,
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self::new(5, Duration::from_secs(5))
    }
}

impl CircuitBreaker {
    /// Opens after `failures` failed calls in a row, retries included. Choose more than one message
    /// can fail by itself, which is 4 by default.
    pub fn new(failures: u32, probe_every: Duration) -> Self {
        Self { failures, probe_every }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        ensure!(
            self.failures > 0,
            InvalidSettings,
            "`circuit_breaker.failures` must be at least 1"
        );
        ensure!(
            !self.probe_every.is_zero(),
            InvalidSettings,
            "`circuit_breaker.probe_every` must be above zero"
        );
        Ok(())
    }
}

/// What a retryable failure means for its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// The retry policy applies.
    Counted,
    /// The outage is to blame, so the message waits.
    Excused,
    /// The message has failed too many probes, and skips the retries in process.
    GivenUp,
}

#[derive(Debug)]
pub(crate) struct Breaker {
    settings: CircuitBreaker,
    streak: u32,
    /// Set while the circuit is open.
    next_probe: Option<Instant>,
    patience: u32,
}

impl Breaker {
    pub(crate) fn new(settings: CircuitBreaker) -> Self {
        Self { settings, streak: 0, next_probe: None, patience: FIRST_PATIENCE }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.next_probe.is_some()
    }

    /// Whether a call may start now.
    pub(crate) fn admit(&mut self, now: Instant) -> bool {
        let admitted = self.next_probe.is_none_or(|due| due <= now);
        if admitted && self.is_open() {
            self.next_probe = Some(after(now, self.settings.probe_every));
        }
        admitted
    }

    pub(crate) fn succeeded(&mut self) {
        *self = Self::new(self.settings);
    }

    /// `excused` is how often this message has been excused.
    pub(crate) fn failed(&mut self, excused: u32, now: Instant) -> Verdict {
        self.streak = self.streak.saturating_add(1);
        if self.streak < self.settings.failures {
            return Verdict::Counted;
        }
        self.next_probe.get_or_insert(after(now, self.settings.probe_every));
        if excused < self.patience {
            return Verdict::Excused;
        }
        self.patience = MOST_PATIENCE.min(self.patience * 4);
        Verdict::GivenUp
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn an_outage_of_up_to_an_hour_costs_a_few_messages_and_few_calls(seconds in 1..3600_u64) {
            let (mut breaker, start) = (Breaker::new(CircuitBreaker::default()), Instant::now());
            let (mut calls, mut given_up, mut excused) = (0, 0, 0);
            for now in (0..seconds).map(|second| start + Duration::from_secs(second)) {
                if breaker.admit(now) {
                    calls += 1;
                    match breaker.failed(excused, now) {
                        Verdict::Counted => {}
                        Verdict::Excused => excused += 1,
                        Verdict::GivenUp => (given_up, excused) = (given_up + 1, 0),
                    }
                }
            }
            prop_assert!(given_up <= 4 && calls <= 5 + seconds / 5);

            let later = start + Duration::from_secs(seconds + 5);
            prop_assert!(breaker.admit(later));
            breaker.succeeded();
            prop_assert!(!breaker.is_open() && breaker.admit(later));
        }
    }
}
