//! What a replica makes of one partition's counts. The broker never tells a consumer whether it is
//! the active one.

use std::time::Duration;

use tokio::time::Instant;

use super::Role;

/// A worker that has held a delivery this long may be keeping a successor waiting.
const HELD_LONG: Duration = Duration::from_millis(500);
/// How often a partition is counted while something may be wrong with it, and otherwise.
const OFTEN: Duration = Duration::from_secs(1);
const RARELY: Duration = Duration::from_secs(10);
/// A partition that is assigned here and has a backlog should deliver within this time.
const STARVED: Duration = Duration::from_secs(10);

/// What a partition's worker has.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Holding {
    /// The age of the oldest delivery in hand.
    pub(crate) oldest: Option<Duration>,
    /// How many it has ever received.
    pub(crate) received: u64,
    /// It holds fewer than its prefetch.
    pub(crate) has_room: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Partition {
    role: Role,
    backlog: Option<u32>,
    asked: Option<Instant>,
    worked: Option<Instant>,
    /// Since when it has been assigned here with a backlog, and has delivered nothing.
    waiting_since: Option<Instant>,
    /// What the worker had received at the latest count, if it had room and messages waited.
    passed_over: Option<u64>,
    /// When it last gave way since the seats changed, and how long it is not to do so again.
    gave_way: Option<(Instant, Duration)>,
}

impl Partition {
    pub(crate) fn role(&self) -> Role {
        self.role
    }

    /// The seats have changed. Even in the same role, it may now be in the way of another replica.
    pub(crate) fn assign(&mut self, role: Role) {
        (self.role, self.gave_way) = (role, None);
    }

    /// Its worker holds a delivery, or has just finished one.
    pub(crate) fn note_work(&mut self, now: Instant) {
        (self.worked, self.waiting_since) = (Some(now), None);
    }

    /// It has no consumer here, so no delivery is owed.
    pub(crate) fn note_absence(&mut self) {
        self.waiting_since = None;
    }

    /// Whether to ask the broker for its backlog now.
    pub(crate) fn asks(&mut self, holding: Holding, now: Instant) -> bool {
        let urgent = holding.oldest >= Some(HELD_LONG) || self.waiting_since.is_some();
        let due = self.asked.is_none_or(|asked| now >= asked + if urgent { OFTEN } else { RARELY });
        self.asked = if due { Some(now) } else { self.asked };
        due
    }

    /// Takes in the answer, and returns whether the worker should give way: end, and be replaced.
    ///
    /// A consumer that has been outranked gets nothing more, even if its rival has left, and the
    /// partition goes on only when it holds nothing. Closing its channel gets there sooner than a
    /// retry, an outage or a slow listener's buffer would.
    pub(crate) fn counted(&mut self, ready: u32, holding: Holding, now: Instant) -> bool {
        self.backlog = Some(ready);
        let waiting = self.role.assigned && ready > 0 && !self.has_worked(now);
        self.waiting_since = waiting.then(|| self.waiting_since.unwrap_or(now));

        let holds = holding.oldest >= Some(HELD_LONG);
        let passed_over = (holds && ready > 0 && holding.has_room).then_some(holding.received);
        let outranked = std::mem::replace(&mut self.passed_over, passed_over)
            .is_some_and(|it| Some(it) == passed_over);
        // The replica that should have it may be unable to subscribe, and retries must still end.
        let (at, pause) = self.gave_way.unwrap_or((now, Duration::ZERO));
        let gives_way = outranked || (holds && !self.role.assigned && now >= at + pause);
        if gives_way {
            let pause = if outranked { pause } else { 2 * pause.max(OFTEN) };
            (self.passed_over, self.gave_way) = (None, Some((now, pause)));
        }
        gives_way
    }

    fn has_worked(&self, now: Instant) -> bool {
        self.worked.is_some_and(|worked| now < worked + OFTEN)
    }

    pub(crate) fn backlog(&self) -> Option<u32> {
        self.backlog
    }

    pub(crate) fn is_serving(&self, now: Instant) -> bool {
        self.has_worked(now) || (self.role.assigned && !self.is_starved(now))
    }

    pub(crate) fn is_starved(&self, now: Instant) -> bool {
        self.role.assigned && self.waiting_since.is_some_and(|since| now >= since + STARVED)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// Counts it each second, and gives the seconds at which it gave way.
    fn ways_given(assigned: bool, counts: impl IntoIterator<Item = (u32, u64, bool)>) -> Vec<u32> {
        let (mut partition, start) = (Partition::default(), Instant::now());
        partition.assign(Role { priority: 1, assigned });
        let gives_way = |(second, (ready, received, has_room))| {
            let holding = Holding { oldest: Some(OFTEN), received, has_room };
            partition.counted(ready, holding, start + OFTEN * second).then_some(second)
        };
        (0..).zip(counts).filter_map(gives_way).collect()
    }

    #[test]
    fn a_worker_that_is_passed_over_gives_way_and_one_that_is_in_the_way_more_and_more_rarely() {
        assert_eq!(ways_given(true, [(5, 9, true); 3]), [1]);
        assert_eq!(ways_given(false, [(5, 9, false); 40]), [0, 2, 6, 14, 30]);
    }

    #[test]
    fn a_worker_that_is_in_the_way_gives_way_again_as_soon_as_the_seats_change() {
        let (mut partition, now) = (Partition::default(), Instant::now());
        let holding = Holding { oldest: Some(OFTEN), received: 1, has_room: true };
        for _ in 0..2 {
            partition.assign(Role::default());
            assert!(partition.counted(0, holding, now));
            assert!(!partition.counted(0, holding, now));
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn the_owner_stays_while_it_is_sent_all_that_it_has_room_for(
            counts in vec((0..3_u32, 0..3_u64, any::<bool>()), 0..30),
        ) {
            let (mut received, mut owed) = (0, false);
            let served = counts.into_iter().map(|(ready, more, has_room)| {
                received += more.max(std::mem::replace(&mut owed, ready > 0 && has_room).into());
                (ready, received, has_room)
            });
            prop_assert_eq!(ways_given(true, served), [0; 0]);
        }
    }
}
