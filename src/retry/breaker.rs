//! The circuit breaker, which tells an outage from bad messages. It does no I/O.
//!
//! A message is to blame for its failures once a call that began after them has succeeded. Where no
//! call does, or none may overtake it, only time can tell. So one message is given up on now and
//! then, more and more rarely, in case the failures are a run of bad messages.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use crate::{Error, error::ensure, lenient, util::after};

/// The pause between retries is this part of the time that the circuit has been open.
const PROBE_PART: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// Untried messages go this many times as often as retries at their slowest, to get past a long run
/// of bad ones. A worker holds each that fails, so its prefetch ends that.
const UNTRIED_PER_RETRY: u32 = 20;
/// Failed calls in a row that have taken this long are reported before the circuit opens.
const SLOW_FAILURES: Duration = Duration::from_secs(2);
/// A circuit that closes again sooner than this was opened by a few bad messages.
const LASTING: Duration = Duration::from_millis(500);
/// The first messages are given up on this far apart, and later ones after a further fifth of the
/// time that the circuit has been open.
const PATIENCE: Duration = Duration::from_secs(8);
const FIRST_GIVEN_UP: u32 = 10;
const MOST_PATIENCE: Duration = Duration::from_secs(300);

/// Keeps a queue's backlog from being parked while something that every call needs is down. Each
/// queue of a container has its own, and it is on by default.
///
/// After a number of retryable failures in a row, the circuit opens: failures use up no retries,
/// and the only calls are probes. It closes at the first success. The default is 5 failures, and
/// probes at most 2 s apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CircuitBreaker {
    #[serde(deserialize_with = "lenient::one")]
    failures: u32,
    #[serde(deserialize_with = "lenient::one")]
    probe_every: Duration,
}

impl From<bool> for CircuitBreaker {
    /// The default, or [`off`](Self::off).
    fn from(on: bool) -> Self {
        if on { Self::default() } else { Self::off() }
    }
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self::new(5, Duration::from_secs(2))
    }
}

impl CircuitBreaker {
    /// Opens after `failures` failed calls in a row, retries included. Choose more than one message
    /// can fail by itself, which is 4 by default. Retries then start 100 ms apart, and slow down
    /// to `probe_every`. Messages that have not been tried go up to 20 times as often.
    pub fn new(failures: u32, probe_every: Duration) -> Self {
        Self { failures, probe_every }
    }

    /// No breaker: the retry policy applies to every failure, even in an outage.
    pub fn off() -> Self {
        Self { failures: u32::MAX, ..Self::default() }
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

/// The two kinds of call are paced apart, so that messages which fail cannot take every probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attempt {
    First,
    Retry,
}

/// What is left for a message that has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Left {
    /// It has had fewer calls than its retries in process would have given it.
    Calls,
    /// A delay, which does no harm to a healthy message.
    Delay,
    LastAction,
}

/// What a retryable failure means for its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// The retry policy applies.
    Counted,
    /// An outage may be to blame, so the message waits.
    Excused,
    /// The message has waited long enough, and skips the retries in process.
    GivenUp,
}

#[derive(Debug)]
pub(crate) struct Breaker {
    settings: CircuitBreaker,
    streak: u32,
    /// How long those calls took.
    wasted: Duration,
    open: Option<Open>,
    latest_failure: Option<Instant>,
    /// The latest start of a call that has succeeded.
    worked_at: Option<Instant>,
}

#[derive(Debug)]
struct Open {
    since: Instant,
    /// For each kind of attempt.
    next_probe: [Instant; 2],
    given_up: u32,
    next_give_up: Instant,
}

impl Breaker {
    pub(crate) fn new(settings: CircuitBreaker) -> Self {
        let (streak, wasted, open, latest_failure, worked_at) = Default::default();
        Self { settings, streak, wasted, open, latest_failure, worked_at }
    }

    /// Whether another success would change nothing.
    pub(crate) fn is_calm(&self) -> bool {
        self.streak == 0 && self.wasted.is_zero() && self.worked_at >= self.latest_failure
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Whether the failures have gone on for long enough to report.
    pub(crate) fn has_outage(&self, now: Instant) -> bool {
        // It lasts for as long as the next failure can be expected to take.
        let slow = |latest| now < after(latest, self.wasted.saturating_add(SLOW_FAILURES));
        self.open.as_ref().is_some_and(|open| now >= open.since + LASTING)
            || (self.streak > 1
                && self.wasted >= SLOW_FAILURES
                && self.latest_failure.is_some_and(slow))
    }

    /// When the next such call may start, if the circuit is open.
    pub(crate) fn next_probe(&self, attempt: Attempt) -> Option<Instant> {
        self.open.as_ref().map(|open| open.next_probe[attempt as usize])
    }

    pub(crate) fn called(&mut self, attempt: Attempt, now: Instant) {
        if let Some(open) = &mut self.open {
            let longest = self.settings.probe_every;
            let pause = match attempt {
                Attempt::First => longest / UNTRIED_PER_RETRY,
                Attempt::Retry => (now - open.since) / PROBE_PART,
            };
            open.next_probe[attempt as usize] = after(now, pause.max(SHORTEST_PAUSE).min(longest));
        }
    }

    /// A message has failed for good, which shows nothing of an outage and so was no probe.
    pub(crate) fn refund_probe(&mut self, now: Instant) {
        self.open.iter_mut().for_each(|open| open.next_probe[Attempt::First as usize] = now);
    }

    pub(crate) fn succeeded(&mut self, started: Instant) {
        (self.streak, self.wasted, self.open) = (0, Duration::ZERO, None);
        self.worked_at = self.worked_at.max(Some(started));
    }

    /// A call has taken this long to fail.
    pub(crate) fn wasted(&mut self, took: Duration) {
        self.wasted = self.wasted.saturating_add(took);
    }

    /// The message has been failing `since`.
    pub(crate) fn failed(&mut self, since: Instant, left: Left, now: Instant) -> Verdict {
        self.latest_failure = Some(now);
        let to_blame = since < now && self.worked_at >= Some(since);
        self.streak = self.streak.saturating_add((!to_blame).into());
        if self.streak < self.settings.failures {
            return Verdict::Counted;
        }
        let next_probe = [now + SHORTEST_PAUSE.min(self.settings.probe_every); 2];
        let opened = Open { since: now, next_probe, given_up: 0, next_give_up: now + PATIENCE };
        let open = self.open.get_or_insert(opened);
        match left {
            Left::Delay => return Verdict::GivenUp,
            Left::LastAction if now >= open.next_give_up => {}
            _ => return Verdict::Excused,
        }
        open.given_up += 1;
        open.next_give_up += if open.given_up < FIRST_GIVEN_UP {
            PATIENCE
        } else {
            MOST_PATIENCE.min((open.next_give_up - open.since) / 5)
        };
        Verdict::GivenUp
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Fails every call of a queue that keeps its order, and gives when each message was given up on.
    fn outage(breaker: &mut Breaker, start: Instant, length: Duration) -> Vec<Duration> {
        let (mut now, mut given_up) = (start, Vec::new());
        let (mut since, mut calls) = (start, 0);
        while now - start < length {
            let attempt = if calls == 0 { Attempt::First } else { Attempt::Retry };
            let next = breaker.next_probe(attempt).unwrap_or(now).max(now);
            assert!(next - now <= Duration::from_secs(2));
            now = next;
            breaker.called(attempt, now);
            (since, calls) = (if calls == 0 { now } else { since }, calls + 1);
            let left = if calls > 3 { Left::LastAction } else { Left::Calls };
            if breaker.failed(since, left, now) != Verdict::Excused && calls > 3 {
                given_up.push(now - start);
                calls = 0;
            }
        }
        given_up
    }

    #[test]
    fn messages_are_given_up_on_more_and_more_rarely() {
        let mut breaker = Breaker::new(CircuitBreaker::default());
        let given_up = outage(&mut breaker, Instant::now(), Duration::from_secs(3600));
        let within = |seconds| given_up.iter().filter(|at| at.as_secs() < seconds).count();
        assert_eq!([60, 80, 600, 3600].map(within), [8, 10, 22, 34]);
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_success_ends_any_outage_and_blames_what_failed_before_it_began(
            seconds in 1..900_u64,
            began_after: bool,
        ) {
            let (mut breaker, start) = (Breaker::new(CircuitBreaker::default()), Instant::now());
            outage(&mut breaker, start, Duration::from_secs(seconds));
            let [before, failed, after, later] =
                [3, 4, 5, 6].map(|more| start + Duration::from_secs(seconds + more));
            breaker.failed(failed, Left::Calls, failed);
            breaker.succeeded(if began_after { after } else { before });
            prop_assert!(!breaker.is_open());
            prop_assert_eq!(breaker.is_calm(), began_after);
            (0..20).for_each(|_| _ = breaker.failed(failed, Left::Calls, later));
            prop_assert_eq!(breaker.is_open(), !began_after);
        }
    }
}
