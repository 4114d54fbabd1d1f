//! How many deliveries a worker should hold.
//!
//! A quick listener needs many, to hide the round trip to the broker. A slow one that holds many
//! keeps them from other replicas, and large ones take memory.

use std::time::Duration;

use tokio::time::Instant;

use super::Rules;
use crate::listener::AckMode;

pub(super) const USUAL_LIMIT: u16 = 250;
/// For concurrent calls that the round trip starves. An ordered worker stays within the usual limit,
/// since its successor must gather all that it returns.
const WIDEST: u16 = 4000;
/// The buffer should hold about this much work, in seconds, and at most about this many bytes.
const WORK: f64 = 1.0;
const BYTES: usize = 8 << 20;
/// Each change costs round trips, so only one by this factor is worth it.
const STEP: u16 = 4;

#[derive(Debug)]
pub(super) struct Prefetch {
    /// With no limit on the rate.
    least: u16,
    most: u16,
    /// What the round trip has made of `most`, up to `widest`.
    reach: u16,
    widest: u16,
    lap: Option<Lap>,
    /// The deliveries that can be in calls at once.
    at_once: f64,
    bytes: f64,
    seconds_per_call: Option<f64>,
    bytes_per_body: f64,
    call_size: u16,
    /// The seconds between calls that a rate limit imposes.
    pace: Option<f64>,
}

/// The time in which a worker finishes as many deliveries as its prefetch.
#[derive(Debug)]
struct Lap {
    began: Instant,
    finished_before: u64,
    starved: bool,
}

impl Prefetch {
    pub(super) fn new(rules: &Rules, byte_budget: usize) -> Self {
        let at_once = u16::try_from(rules.in_flight * rules.call_size()).unwrap_or(u16::MAX);
        let most = rules.prefetch.unwrap_or(at_once.saturating_mul(4).max(USUAL_LIMIT));
        // Keys need deliveries to choose from, and only an ack after the call measures the work.
        let follows =
            rules.prefetch.is_none() && rules.key.is_none() && rules.ack_mode == AckMode::Auto;
        Self {
            least: if follows { at_once } else { most },
            most,
            reach: most,
            widest: if follows && rules.in_flight > 1 { most.max(WIDEST) } else { most },
            lap: None,
            at_once: at_once.into(),
            bytes: BYTES.min(byte_budget / 4) as f64,
            seconds_per_call: None,
            bytes_per_body: 1.0,
            call_size: u16::try_from(rules.call_size()).unwrap_or(u16::MAX),
            pace: None,
        }
    }

    pub(super) fn least(&self) -> u16 {
        self.least.min(self.paced())
    }

    /// What the rate limit lets it use: the calls that overlap, or else a buffer's worth.
    fn paced(&self) -> u16 {
        let Some(pace) = self.pace.filter(|_| !self.is_constant()) else { return self.reach };
        let calls = (2.0 * self.seconds_per_call.unwrap_or(0.0)).max(WORK) / pace;
        (calls.ceil() as u16).saturating_mul(self.call_size).clamp(1, self.most)
    }

    pub(super) fn set_pace(&mut self, pace: Option<Duration>) {
        self.pace = pace.map(|pace| pace.as_secs_f64());
    }

    pub(super) fn most(&self) -> u16 {
        self.most
    }

    pub(super) fn widest(&self) -> u16 {
        self.widest
    }

    /// Reaches further if the listener has had to wait, though it went through the `current` prefetch
    /// so quickly that a wider one would still be no more than a buffer's worth.
    pub(super) fn follow_round_trip(
        &mut self,
        current: u16,
        hungry: bool,
        finished: u64,
        now: Instant,
    ) {
        if self.reach == self.widest {
            return;
        }
        let lap =
            self.lap.get_or_insert(Lap { began: now, finished_before: finished, starved: false });
        lap.starved |= hungry;
        if let Some(lap) = self.lap.take_if(|lap| finished - lap.finished_before >= current.into())
            && lap.starved
            && (now - lap.began).as_secs_f64() * f64::from(STEP) <= WORK
        {
            self.reach = current.saturating_mul(STEP).clamp(self.reach, self.widest);
        }
    }

    pub(super) fn is_constant(&self) -> bool {
        self.least == self.most
    }

    pub(super) fn record_call(&mut self, took: Duration) {
        let took = took.as_secs_f64();
        self.seconds_per_call = Some(self.seconds_per_call.map_or(took, |old| blend(old, took)));
    }

    pub(super) fn record_body(&mut self, bytes: usize) {
        let bytes = bytes.max(1) as f64;
        self.bytes_per_body = blend(self.bytes_per_body, bytes).max(bytes);
    }

    pub(super) fn target(&self) -> u16 {
        let by_speed = self.seconds_per_call.map_or(0.0, |seconds| self.at_once * WORK / seconds);
        (by_speed.min(self.bytes / self.bytes_per_body) as u16).clamp(self.least(), self.paced())
    }

    /// The prefetch to change to, if `current` is so narrow that this is worth it.
    pub(super) fn wider(&self, current: u16) -> Option<u16> {
        if current >= self.least() && current >= self.reach - self.reach / STEP {
            return None;
        }
        Some(self.target()).filter(|&target| {
            current < self.least() || target == self.reach || target / STEP >= current
        })
    }
}

/// Whether `held` deliveries are so many more than `target` that a change is worth it.
pub(super) fn is_excess(held: usize, target: u16) -> bool {
    held / usize::from(STEP) >= target.into()
}

fn blend(old: f64, new: f64) -> f64 {
    old + (new - old) / 4.0
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::ContainerSettings;

    fn prefetch(in_flight: usize, prefetch: Option<u16>) -> Prefetch {
        let settings = ContainerSettings { in_flight, prefetch, ..ContainerSettings::default() };
        Prefetch::new(&settings.rules(false, None), settings.byte_budget)
    }

    #[test]
    fn the_width_follows_the_listener() {
        let after = |took, bytes| {
            let mut prefetch = prefetch(1, None);
            prefetch.record_call(took);
            prefetch.record_body(bytes);
            prefetch.wider(1)
        };
        assert_eq!(prefetch(1, None).wider(1), None);
        assert_eq!(prefetch(8, None).wider(1), Some(8));
        assert_eq!(prefetch(1, Some(50)).wider(1), Some(50));
        assert_eq!(after(Duration::ZERO, 0), Some(250));
        assert_eq!(after(Duration::ZERO, 1 << 20), Some(8));
        assert_eq!(after(Duration::from_millis(125), 0), Some(8));
        assert_eq!(after(Duration::from_secs(2), 0), None);
    }

    #[test]
    fn only_concurrent_calls_that_a_short_round_trip_starves_go_past_the_usual_limit() {
        let settled = |in_flight, round_trip, hungry| {
            let (mut prefetch, mut now) = (prefetch(in_flight, None), Instant::now());
            let (mut width, mut finished) = (1, 0);
            prefetch.record_call(Duration::from_micros(10));
            for _ in 0..30 {
                prefetch.follow_round_trip(width, hungry, finished, now);
                width = prefetch.wider(width).unwrap_or(width);
                (finished, now) =
                    (finished + u64::from(width), now + Duration::from_millis(round_trip));
            }
            width
        };
        assert_eq!(settled(32, 10, true), 4000);
        assert_eq!(
            [settled(1, 10, true), settled(32, 10, false), settled(32, 300, true)],
            [250; 3]
        );
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_steady_listener_settles_it(
            in_flight in 1..300_usize,
            micros in vec(0..5_000_000_u64, 1..9),
        ) {
            let (mut prefetch, mut width) = (prefetch(in_flight, None), 1);
            for took in micros.into_iter().map(Duration::from_micros) {
                (0..200).for_each(|_| prefetch.record_call(took));
                let target = prefetch.target();
                let narrower = is_excess(width.into(), target).then_some(target);
                width = prefetch.wider(width).or(narrower).unwrap_or(width);
                prop_assert!(prefetch.wider(width).is_none() && !is_excess(width.into(), target));
                prop_assert!(usize::from(width) >= in_flight);
                let rounds = f64::from(width) / in_flight as f64;
                prop_assert!(rounds < 4.0 || rounds * took.as_secs_f64() <= 8.0 * WORK);
            }
        }
    }
}
