//! A limit on how often calls start. It does no I/O.

use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    Error,
    error::ensure,
    lenient::Setting,
    util::{after, lock},
};

/// A call may start this part of the period early, up to the most, to make up for one that a timer
/// made late.
const SLACK_PART: u32 = 100;
const MOST_SLACK: Duration = Duration::from_millis(10);

/// Limits how often listener calls start, retries included, **in this process**. Three replicas with
/// the same limit make three times as many calls.
///
/// Calls are spaced evenly, and no period has more than its number. A batch is one call. Clones
/// share the limit, so give one to each container that uses the same service, and keep one to
/// [change](Self::set) it.
///
/// ```
/// # use rabbit_listener::{ContainerBuilder, Error, RateLimit};
/// # use std::time::Duration;
/// # fn example(orders: ContainerBuilder, refunds: ContainerBuilder) -> Result<(), Error> {
/// let limit = RateLimit::per_second(20);
/// let orders = orders.rate_limit(limit.clone());
/// let refunds = refunds.rate_limit(limit.clone());
/// limit.set(600, Duration::from_secs(60))?;
/// # Ok(()) }
/// ```
///
/// In [settings](crate::ContainerSettings) it is text, such as `"20/s"`, `"600/min"` or `"5/10s"`.
#[derive(Clone)]
pub struct RateLimit(Arc<Mutex<State>>);

struct State {
    rate: Rate,
    /// When the latest call was due.
    called: Option<Instant>,
    /// The latest turn that has been handed out.
    turn: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Rate {
    calls: u32,
    period: Duration,
}

impl Rate {
    fn check(self) -> Result<(), Error> {
        ensure!(
            self.calls > 0 && !self.period.is_zero(),
            InvalidSettings,
            "`rate_limit` needs at least one call, and a period above zero; to stop calls, pause"
        );
        Ok(())
    }

    fn slack(self) -> Duration {
        MOST_SLACK.min(self.period / SLACK_PART)
    }

    /// The slack is part of it, so that no period has a call too many.
    fn interval(self) -> Duration {
        (self.period.saturating_add(self.slack()) / self.calls)
            .saturating_add(Duration::from_nanos(1))
    }
}

/// A worker's place in the line for a call. Without one, the same worker could win every time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    at: Instant,
    rate: Rate,
    /// How long the line was.
    wait: Duration,
}

impl RateLimit {
    /// At most `calls` in any `period`. With zero for either, the container does not start.
    pub fn new(calls: u32, period: Duration) -> Self {
        let state = State { rate: Rate { calls, period }, called: None, turn: None };
        Self(Arc::new(Mutex::new(state)))
    }

    /// At most `calls` in any second.
    pub fn per_second(calls: u32) -> Self {
        Self::new(calls, Duration::from_secs(1))
    }

    /// Changes the limit for every container that has it, and for the calls that are waiting.
    ///
    /// # Errors
    /// If `calls` or `period` is zero. The limit then stays as it was.
    pub fn set(&self, calls: u32, period: Duration) -> Result<(), Error> {
        let (rate, mut state) = (Rate { calls, period }, lock(&self.0));
        rate.check()?;
        if std::mem::replace(&mut state.rate, rate) != rate {
            state.turn = None;
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.rate().check()
    }

    fn rate(&self) -> Rate {
        lock(&self.0).rate
    }

    /// Takes a permit, and gives how far apart this caller's permits are. Otherwise it gives when to
    /// ask again, with the same `turn`.
    pub(crate) fn take(&self, turn: &mut Option<Turn>, now: Instant) -> Result<Duration, Instant> {
        let state = &mut *lock(&self.0);
        let rate = state.rate;
        let next = |latest: Option<Instant>| {
            latest.map_or(now, |latest| after(latest, rate.interval()).max(now))
        };
        turn.take_if(|turn| turn.rate != rate);
        let Turn { at, wait, .. } = *turn.get_or_insert_with(|| {
            let at = *state.turn.insert(next(state.turn));
            Turn { at, rate, wait: at - now }
        });
        let due = at.max(next(state.called));
        if due > after(now, rate.slack()) {
            return Err(now + (due - now - rate.slack()));
        }
        (state.called, *turn) = (Some(next(state.called)), None);
        Ok(rate.interval().max(wait.saturating_sub(rate.slack())))
    }
}

impl Setting for RateLimit {
    const EXPECTED: &'static str = r#"calls and a period, such as "20/s", "600/min" or "5/10s""#;

    fn parse(text: &str) -> Option<Self> {
        let (calls, period) = text.split_once('/').or_else(|| text.split_once(" per "))?;
        let period = period.trim();
        let period = Duration::parse(period).or_else(|| Duration::parse(&format!("1{period}")))?;
        Some(Self::new(calls.trim().parse().ok()?, period))
    }
}

/// Compares the rates.
impl PartialEq for RateLimit {
    fn eq(&self, other: &Self) -> bool {
        self.rate() == other.rate()
    }
}

impl fmt::Debug for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Rate { calls, period } = self.rate();
        write!(f, "RateLimit({calls}/{period:?})")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn no_period_has_too_many_calls_and_every_worker_gets_its_share(
            calls in 1..2000_usize,
            workers in 1..9_usize,
            stalls: bool,
            seed: u64,
        ) {
            let (limit, start) = (RateLimit::per_second(calls as u32), Instant::now());
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut waiting, mut starts) = (vec![(start, None, 0_usize); workers], Vec::new());
            while starts.len() < 2 * calls + 50 {
                let (now, turn, count) = waiting.iter_mut().min_by_key(|it| it.0).unwrap();
                match limit.take(turn, *now) {
                    Ok(_) => (starts.push(*now), *count += 1).0,
                    Err(due) => {
                        let most = if stalls && random.u8(..20) == 0 { 3_000_000 } else { 2000 };
                        *now = due + Duration::from_micros(random.u64(..most));
                    }
                }
            }
            prop_assert!(starts.windows(calls + 1).all(|run| run[calls] - run[0] >= SECOND));
            if !stalls {
                let ideal = SECOND * starts.len() as u32 / calls as u32;
                prop_assert!(starts[starts.len() - 1] - start <= ideal.mul_f32(1.02));
                prop_assert!(waiting.iter().all(|it| it.2 >= starts.len() / workers / 2));
            }
        }
    }

    #[test]
    fn a_new_rate_applies_to_a_call_that_is_waiting() {
        let (limit, now, mut turn) = (RateLimit::new(1, 3600 * SECOND), Instant::now(), None);
        assert!(limit.take(&mut turn, now).is_ok() && limit.take(&mut turn, now + SECOND).is_err());
        assert!(limit.set(0, SECOND).is_err() && limit.take(&mut turn, now + SECOND).is_err());
        limit.set(10, SECOND).unwrap();
        assert!(limit.take(&mut turn, now + SECOND).is_ok());
    }

    #[test]
    fn a_long_period_starts_with_no_burst() {
        for (calls, period) in [(10_000, 86_400 * SECOND), (1, Duration::MAX)] {
            let (limit, now, mut turn) = (RateLimit::new(calls, period), Instant::now(), None);
            assert!(limit.take(&mut turn, now).is_ok());
            assert!(limit.take(&mut turn, now).unwrap_err() > now + 8 * SECOND);
        }
    }

    #[test]
    fn a_rate_is_read_as_people_write_it() {
        for (text, calls, seconds) in
            [("20/s", 20, 1), ("600 / min", 600, 60), ("5/10s", 5, 10), ("9 per hour", 9, 3600)]
        {
            assert_eq!(RateLimit::parse(text), Some(RateLimit::new(calls, seconds * SECOND)));
        }
        assert!(
            ["20", "/s", "20/", "-1/s", "20/x"].map(RateLimit::parse).iter().all(Option::is_none)
        );
    }
}
