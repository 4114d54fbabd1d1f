//! Decides how wide a channel's prefetch should be. It does no I/O.
//!
//! A quorum queue charges every prefetched message for each lost channel, and a slow listener with
//! a full buffer hoards work and trips the broker's consumer timeout. So a channel starts at 1, and
//! widens only as far as its deliveries and its listener have earned.

use std::time::Duration;

use super::{ContainerSettings, settings::Shape};
use crate::listener::AckMode;

const USUAL_LIMIT: u16 = 250;
/// The buffer should hold about this much work, in seconds, and at most about this many bytes.
const WORK: f64 = 1.0;
const BYTES: f64 = (8 << 20) as f64;
/// A buffer that is too wide is handed back once its head has waited this long. It is more than the
/// default retries take.
const HOARDING: Duration = Duration::from_secs(3);
/// Each change costs round trips, so only one by this factor is worth it.
const STEP: u16 = 4;

/// What the worker sees of its channel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sight {
    pub(crate) width: u16,
    /// The latest delivery has not been returned often enough to be a suspect.
    pub(crate) trusted: bool,
    pub(crate) longest_wait: Duration,
    pub(crate) circuit_open: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resize {
    Widen(u16),
    Narrow(u16),
}

#[derive(Debug)]
pub(crate) struct Window {
    least: u16,
    most: u16,
    /// The consumer cannot be replaced while it runs, so it starts wide and stays so.
    rigid: bool,
    hoarding: Duration,
    /// The deliveries that can be in calls at once.
    at_once: f64,
    seconds_per_call: Option<f64>,
    bytes_per_body: f64,
}

impl Window {
    pub(crate) fn new(settings: &ContainerSettings, shape: Shape) -> Self {
        let at_once =
            u16::try_from(settings.in_flight * settings.call_size(shape)).unwrap_or(u16::MAX);
        let most = settings.prefetch.unwrap_or(at_once.saturating_mul(4).max(USUAL_LIMIT));
        // Keys need deliveries to choose from, and ack handles are held for as long as the user
        // likes.
        let fixed =
            settings.prefetch.is_some() || shape.keyed || settings.ack_mode == AckMode::Manual;
        Self {
            least: if fixed { most } else { at_once },
            most,
            rigid: settings.exclusive || settings.ack_mode == AckMode::OnReceipt,
            // With workers beside it, there is no order to keep and somebody to take the work.
            hoarding: if *settings.consumers.end() > 1 { HOARDING / 3 } else { HOARDING },
            at_once: at_once.into(),
            seconds_per_call: None,
            bytes_per_body: 0.0,
        }
    }

    pub(crate) fn first(&self) -> u16 {
        if self.rigid { self.most } else { 1 }
    }

    pub(crate) fn most(&self) -> u16 {
        self.most
    }

    /// A call kept its slot for `took`, and its bodies had about `bytes` each.
    pub(crate) fn record(&mut self, took: Duration, bytes: usize) {
        let blend = |old: f64, new: f64| old + (new - old) / 4.0;
        let (took, bytes) = (took.as_secs_f64(), bytes as f64);
        self.seconds_per_call = Some(self.seconds_per_call.map_or(took, |old| blend(old, took)));
        self.bytes_per_body = blend(self.bytes_per_body, bytes).max(bytes);
    }

    fn target(&self) -> u16 {
        let by_speed = self.seconds_per_call.map_or(0.0, |seconds| self.at_once * WORK / seconds);
        (by_speed.min(BYTES / self.bytes_per_body) as u16).clamp(self.least, self.most)
    }

    pub(crate) fn plan(
        &self,
        Sight { width, trusted, longest_wait, circuit_open }: Sight,
    ) -> Option<Resize> {
        let hoarding = longest_wait >= self.hoarding;
        if self.rigid || (width == self.most && !hoarding && !circuit_open) {
            return None;
        }
        if circuit_open {
            return (width > 1).then_some(Resize::Narrow(1));
        }
        let target = self.target();
        if target > width
            && trusted
            && (width < self.least || target == self.most || target / STEP >= width)
        {
            return Some(Resize::Widen(target));
        }
        (hoarding && target <= width / STEP).then_some(Resize::Narrow(target))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    const FRESH: Sight =
        Sight { width: 1, trusted: true, longest_wait: Duration::ZERO, circuit_open: false };

    fn window(in_flight: usize, prefetch: Option<u16>) -> Window {
        Window::new(
            &ContainerSettings { in_flight, prefetch, ..ContainerSettings::default() },
            Shape::default(),
        )
    }

    #[test]
    fn the_width_follows_the_listener() {
        let after = |took, bytes| {
            let mut window = window(1, None);
            window.record(took, bytes);
            window.plan(FRESH)
        };
        assert_eq!(window(1, None).plan(FRESH), None);
        assert_eq!(window(8, None).plan(FRESH), Some(Resize::Widen(8)));
        assert_eq!(window(1, Some(50)).plan(FRESH), Some(Resize::Widen(50)));
        assert_eq!(after(Duration::ZERO, 0), Some(Resize::Widen(250)));
        assert_eq!(after(Duration::ZERO, 1 << 20), Some(Resize::Widen(8)));
        assert_eq!(after(Duration::from_millis(125), 0), Some(Resize::Widen(8)));
        assert_eq!(after(Duration::from_secs(2), 0), None);
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn suspects_never_widen_it_and_a_steady_listener_settles_it(
            in_flight in 1..300_usize,
            micros in vec(0..5_000_000_u64, 1..9),
        ) {
            let (mut window, mut sight) =
                (window(in_flight, None), Sight { longest_wait: HOARDING, ..FRESH });
            for took in micros.into_iter().map(Duration::from_micros) {
                (0..200).for_each(|_| window.record(took, 256));
                let for_a_suspect = window.plan(Sight { trusted: false, ..sight });
                prop_assert!(!matches!(for_a_suspect, Some(Resize::Widen(_))));
                if let Some(Resize::Widen(width) | Resize::Narrow(width)) = window.plan(sight) {
                    sight.width = width;
                }
                prop_assert_eq!(window.plan(sight), None);
                prop_assert!(usize::from(sight.width) >= in_flight);
                let rounds = f64::from(sight.width) / in_flight as f64;
                prop_assert!(rounds < 4.0 || rounds * took.as_secs_f64() <= 8.0 * WORK);
            }
        }
    }
}
