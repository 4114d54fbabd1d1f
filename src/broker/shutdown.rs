//! One deadline for a whole shutdown: the stops of whatever runs on a broker, and then its close.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    connection::BrokerSettings,
    util::{after, lock},
};

/// Within the 30 s that Kubernetes gives a pod.
const USUAL_LIMIT: Duration = Duration::from_secs(25);
/// A stop that ended longer ago than this was no part of the shutdown.
const GAP: Duration = Duration::from_secs(5);
/// What a close gets when the stops have used up the time. A healthy broker needs far less to
/// confirm the last sends.
const GRACE: Duration = Duration::from_secs(1);
/// What a stop gets when earlier ones have used up the time: enough to send its acks.
const LEAST_STOP: Duration = Duration::from_millis(500);

pub(crate) struct Shutdown {
    /// The user's limit.
    set: Option<Duration>,
    clock: Arc<Mutex<Clock>>,
}

impl Shutdown {
    pub(super) fn new(settings: &BrokerSettings) -> Self {
        let limit = settings.shutdown_timeout.unwrap_or(USUAL_LIMIT.min(settings.timeout));
        Self { set: settings.shutdown_timeout, clock: Arc::new(Clock::new(limit).into()) }
    }

    /// Cuts a stop's limit down to the user's for the whole shutdown.
    pub(crate) fn cap(&self, stop_timeout: Duration) -> Duration {
        self.set.map_or(stop_timeout, |set| set.min(stop_timeout))
    }

    /// For something that starts to run, and whose stop may take `stop_timeout`.
    pub(crate) fn join(&self, stop_timeout: Duration) -> Participant {
        lock(&self.clock).started(self.cap(stop_timeout));
        Participant { clock: Arc::clone(&self.clock), strict: self.set.is_some(), stopping: false }
    }

    /// Gives the deadline, which holds for every stop from now on.
    pub(super) fn begin_close(&self) -> Instant {
        lock(&self.clock).close(Instant::now())
    }
}

/// Something that runs on a broker. It is dropped when it has stopped.
pub(crate) struct Participant {
    clock: Arc<Mutex<Clock>>,
    /// The user has set the limit, so no stop may ask for more.
    strict: bool,
    stopping: bool,
}

impl Participant {
    /// Begins its stop, unless that has begun, and gives the deadline.
    pub(crate) fn stop_within(&mut self, limit: Duration) -> Instant {
        let (mut clock, now) = (lock(&self.clock), Instant::now());
        if !std::mem::replace(&mut self.stopping, true) {
            clock.stopping(now);
        }
        let own = after(now, limit);
        match clock.deadline {
            Some(closing) => own.min(closing),
            // No `stop_timeout` is above the clock's limit, so this one was asked for by name.
            None if limit > clock.limit && !self.strict => own,
            None => own.min(clock.end(now, LEAST_STOP)),
        }
    }
}

impl Drop for Participant {
    fn drop(&mut self) {
        if self.stopping {
            lock(&self.clock).stopped(Instant::now());
        }
    }
}

/// A stop does not say whether the program is ending. So a stop or a close looks back, and
/// counts from the first of the stops that lead up to it with no start and no long gap in between.
#[derive(Debug)]
struct Clock {
    limit: Duration,
    began: Option<Instant>,
    under_way: usize,
    last_ended: Option<Instant>,
    /// Set by the close.
    deadline: Option<Instant>,
}

impl Clock {
    fn new(limit: Duration) -> Self {
        Self { limit, began: None, under_way: 0, last_ended: None, deadline: None }
    }

    fn started(&mut self, stop_timeout: Duration) {
        self.limit = self.limit.max(stop_timeout);
        self.began = None;
    }

    fn stopping(&mut self, now: Instant) {
        self.began = Some(self.beginning(now));
        self.under_way += 1;
    }

    fn stopped(&mut self, now: Instant) {
        self.under_way -= 1;
        self.last_ended = Some(now);
    }

    fn close(&mut self, now: Instant) -> Instant {
        let deadline = self.end(now, GRACE);
        *self.deadline.get_or_insert(deadline)
    }

    fn end(&self, now: Instant, at_least: Duration) -> Instant {
        after(self.beginning(now), self.limit).max(now + at_least.min(self.limit))
    }

    fn beginning(&self, now: Instant) -> Instant {
        let unbroken =
            self.under_way > 0 || self.last_ended.is_some_and(|ended| now - ended <= GAP);
        self.began.filter(|_| unbroken).unwrap_or(now)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn up_to(most: Duration) -> impl Strategy<Value = Duration> {
        (0..=most.as_millis() as u64).prop_map(Duration::from_millis)
    }

    /// How long each stop takes, and the pause behind it.
    fn stops() -> impl Strategy<Value = Vec<(Duration, Duration)>> {
        vec((up_to(USUAL_LIMIT), up_to(GAP)), 0..4)
    }

    fn play(clock: &mut Clock, now: &mut Instant, stops: &[(Duration, Duration)]) {
        for &(took, pause) in stops {
            clock.stopping(*now);
            clock.stopped(*now + took);
            *now += took + pause;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_limit_that_is_not_set_gives_way_to_a_longer_stop() {
        let minute = Duration::from_secs(60);
        for (set, stop_timeout, limit) in [
            (None, GRACE, USUAL_LIMIT),
            (None, minute, minute),
            (Some(GAP), minute, GAP),
            (Some(minute), GAP, minute),
        ] {
            let settings = BrokerSettings { shutdown_timeout: set, ..BrokerSettings::default() };
            let shutdown = Shutdown::new(&settings);
            let mut participant = shutdown.join(stop_timeout);
            assert_eq!(shutdown.begin_close(), Instant::now() + limit);
            assert_eq!(participant.stop_within(Duration::MAX), Instant::now() + limit);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_later_stop_gets_what_is_left_unless_it_asks_for_more_than_a_limit_that_is_not_set() {
        for (set, asked, given) in [
            (None, USUAL_LIMIT, LEAST_STOP),
            (None, 2 * USUAL_LIMIT, 2 * USUAL_LIMIT),
            (Some(USUAL_LIMIT), 2 * USUAL_LIMIT, LEAST_STOP),
            (None, Duration::ZERO, Duration::ZERO),
        ] {
            let settings = BrokerSettings { shutdown_timeout: set, ..BrokerSettings::default() };
            let shutdown = Shutdown::new(&settings);
            let [mut first, mut second] = [(); 2].map(|()| shutdown.join(USUAL_LIMIT));
            tokio::time::sleep_until(first.stop_within(USUAL_LIMIT)).await;
            drop(first);
            assert_eq!(second.stop_within(asked), Instant::now() + given);
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_close_counts_the_stops_that_lead_up_to_it_and_no_earlier_ones(
            earlier in stops(),
            restarted: bool,
            last in stops(),
        ) {
            let (mut clock, mut now) = (Clock::new(USUAL_LIMIT), Instant::now());
            play(&mut clock, &mut now, &earlier);
            if restarted { clock.started(USUAL_LIMIT) } else { now += 2 * GAP }
            let began = now;
            play(&mut clock, &mut now, &last);
            let deadline = clock.close(now);
            prop_assert_eq!(deadline, (began + USUAL_LIMIT).max(now + GRACE));
            prop_assert_eq!(clock.close(now + GAP), deadline);
        }
    }
}
