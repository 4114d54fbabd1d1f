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

#[derive(Debug, Default)]
pub(crate) struct Partition {
    pub(crate) role: Role,
    backlog: Option<u32>,
    asked: Option<Instant>,
    worked: Option<Instant>,
    /// Since when it has been assigned here with a backlog, and has delivered nothing.
    waiting_since: Option<Instant>,
}

impl Partition {
    /// Its worker holds a delivery, or has just finished one.
    pub(crate) fn note_work(&mut self, now: Instant) {
        (self.worked, self.waiting_since) = (Some(now), None);
    }

    /// Whether to ask the broker for its counts now. `held` is the age of the oldest delivery in hand.
    pub(crate) fn asks(&mut self, held: Option<Duration>, now: Instant) -> bool {
        let urgent = held >= Some(HELD_LONG) || self.waiting_since.is_some();
        let due = self.asked.is_none_or(|asked| now >= asked + if urgent { OFTEN } else { RARELY });
        self.asked = if due { Some(now) } else { self.asked };
        due
    }

    /// Takes in the answer, and returns whether the worker should end and be replaced.
    ///
    /// A consumer that is outranked gets nothing more and is no longer counted, but its successor
    /// starts only when it holds nothing. Closing its channel gets there sooner than a retry, an
    /// outage or a slow listener's buffer would.
    pub(crate) fn counted(
        &mut self,
        (ready, consumers): (u32, u32),
        held: Option<Duration>,
        now: Instant,
    ) -> bool {
        self.backlog = Some(ready);
        let waiting = self.role.assigned && ready > 0 && !self.has_worked(now);
        self.waiting_since = waiting.then(|| self.waiting_since.unwrap_or(now));
        consumers == 0 && held >= Some(HELD_LONG + (now - self.asked.unwrap_or(now)))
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
