//! What a replica makes of one partition's backlog. The broker never tells a consumer whether it is
//! the active one.

use std::time::Duration;

use tokio::time::Instant;

/// A delivery within this time shows that it is being served.
const LATELY: Duration = Duration::from_secs(1);
/// A partition that is assigned here and has a backlog should deliver within this time.
const STARVED: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    /// It is another replica's.
    #[default]
    None,
    /// The other replicas cannot be seen, or its own cannot subscribe, so this one does.
    Standby,
    Assigned,
}

#[derive(Debug, Default)]
pub(crate) struct Partition {
    pub(crate) role: Role,
    worked: Option<Instant>,
    /// Since when it has been assigned here with a backlog, and has delivered nothing.
    waiting_since: Option<Instant>,
}

impl Partition {
    /// Its worker holds a delivery, or has just finished one.
    pub(crate) fn note_work(&mut self, now: Instant) {
        (self.worked, self.waiting_since) = (Some(now), None);
    }

    /// It has no consumer here, so no delivery is owed.
    pub(crate) fn note_absence(&mut self) {
        self.waiting_since = None;
    }

    /// It is then counted often.
    pub(crate) fn may_starve(&self) -> bool {
        self.waiting_since.is_some()
    }

    /// Takes the latest count, again and again.
    pub(crate) fn counted(&mut self, ready: u32, now: Instant) {
        let waiting = self.role == Role::Assigned && ready > 0 && !self.has_worked(now);
        self.waiting_since = waiting.then(|| self.waiting_since.unwrap_or(now));
    }

    fn has_worked(&self, now: Instant) -> bool {
        self.worked.is_some_and(|worked| now < worked + LATELY)
    }

    pub(crate) fn is_serving(&self, now: Instant) -> bool {
        self.has_worked(now) || (self.role == Role::Assigned && !self.is_starved(now))
    }

    pub(crate) fn is_starved(&self, now: Instant) -> bool {
        self.role == Role::Assigned
            && self.waiting_since.is_some_and(|since| now >= since + STARVED)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn it_is_starved_after_ten_seconds_of_a_backlog_and_no_work(seconds in vec(0..16_u8, 0..80)) {
            let mut partition = Partition { role: Role::Assigned, ..Partition::default() };
            let (mut now, mut waited) = (Instant::now(), 0);
            for second in seconds {
                let (ready, worked) = (u32::from(second != 0), second == 1);
                if worked {
                    partition.note_work(now);
                }
                partition.counted(ready, now);
                waited = if ready > 0 && !worked { waited + 1 } else { 0 };
                prop_assert_eq!(partition.is_starved(now), waited > 10);
                prop_assert_eq!(partition.is_serving(now), waited <= 10);
                now += LATELY;
            }
        }
    }
}
