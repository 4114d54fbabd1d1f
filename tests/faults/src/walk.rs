//! The faults that a seed chooses for the partitions: a walk from one replica to all and back.

use std::time::Duration;

use fastrand::Rng;

/// Faults come no faster than this on average, so that they spread over all the traffic.
pub const SLOT: Duration = Duration::from_secs(4);
/// The sizes that the fleet takes between one end of its range and the other.
const WAYPOINTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The traffic begins, with one replica.
    Start,
    /// This many replicas at once.
    Join(usize),
    Stop(usize),
    Kill(usize),
    /// One replica gets SIGTERM, and another starts at the same time.
    Deploy,
    /// The same, with SIGKILL.
    Crash,
    CutOne,
    CutAll,
    KillNode,
    /// Follows each `KillNode`.
    NodeReturns,
}

impl Event {
    pub fn is_fault(self) -> bool {
        !matches!(self, Self::Start | Self::NodeReturns)
    }

    pub fn is_graceful(self) -> bool {
        matches!(self, Self::Join(_) | Self::Stop(_) | Self::Deploy)
    }

    pub fn kills_replicas(self) -> bool {
        matches!(self, Self::Kill(_) | Self::Crash)
    }
}

/// Laps of twelve faults. Each goes from one replica to `most` and back, by both stops and kills.
pub fn laps(seed: u64, most: usize, cluster: bool) -> impl Iterator<Item = Event> {
    let mut rng = Rng::with_seed(seed);
    (0..).flat_map(move |number| {
        let mut lap = resizes(most, &mut rng);
        let outage = if cluster && number % 2 == 0 { Event::KillNode } else { Event::CutAll };
        for event in [Event::Deploy, Event::Crash, Event::CutOne, outage] {
            // Not at either end, where a lone replica has nobody to hand over to.
            lap.insert(rng.usize(1..lap.len()), event);
        }
        lap
    })
}

fn resizes(most: usize, rng: &mut Rng) -> Vec<Event> {
    let (mut size, mut kills, mut events) = (1_usize, rng.bool(), Vec::new());
    for end in [most, 1] {
        for step in 0..=WAYPOINTS {
            // Half of the steps are of one replica, as most are in service.
            let reach = if rng.bool() { 1 } else { most };
            let near = (2..most).filter(|&next| (1..=reach).contains(&size.abs_diff(next)));
            let next = if step == WAYPOINTS { Some(end) } else { rng.choice(Vec::from_iter(near)) };
            // A fleet of three has only one size between its ends.
            let next = next.unwrap_or(size);
            kills ^= next < size;
            events.push(match size.abs_diff(next) {
                count if next >= size => Event::Join(count),
                count if kills => Event::Kill(count),
                count => Event::Stop(count),
            });
            size = next;
        }
    }
    events
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn sizes(seed: u64, faults: usize) -> BTreeSet<usize> {
        let resize = |size: &mut usize, event| {
            match event {
                Event::Join(count) => *size += count,
                Event::Stop(count) | Event::Kill(count) => *size -= count,
                _ => {}
            }
            Some(*size)
        };
        laps(seed, 16, false).take(faults).scan(1, resize).collect()
    }

    #[test]
    fn one_lap_reaches_both_ends_with_stops_and_kills() {
        for seed in 0..200 {
            let sizes = sizes(seed, 12);
            assert_eq!((sizes.first(), sizes.last()), (Some(&1), Some(&16)));
            let lap: Vec<_> = laps(seed, 16, false).take(12).collect();
            assert!(lap.iter().any(|event| matches!(event, Event::Stop(_))));
            assert!(lap.iter().any(|event| matches!(event, Event::Kill(_))));
        }
    }

    #[test]
    fn a_long_walk_visits_every_size() {
        assert!(sizes(1, 240).into_iter().eq(1..=16));
    }
}
