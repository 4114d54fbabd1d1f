//! Keeps the order of the messages that earlier channels have returned to a quorum queue.
//!
//! The queue serves them first, in the order in which they came back. So a channel that takes only
//! some, and is lost, puts those behind the rest. Each loss raises the counts of what the channel
//! held, and a stable sort of them all by count, highest first, undoes any number of such turns.
//!
//! An ordered worker whose first delivery is a returned one therefore gathers all the others, and
//! sorts them, before it calls. It never holds more than its widest prefetch and one, so that is
//! the most that there can be.

use std::time::Duration;

use tokio::time::Instant;

use super::delivery_limit::Risk;

/// Messages that were counted and do not come may have expired. The next census settles it.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Returned {
    /// Nothing has been delivered yet.
    Unseen,
    /// The latest delivery was a returned one, and a census must say whether more wait.
    Uncounted,
    /// A consumer has been made for the messages that wait.
    Gathering { missing: u32, until: Instant },
    /// More wait, but taking them would bring them nearer to the delivery limit.
    Left,
    /// None waits, or the order does not matter.
    Taken,
}

impl Returned {
    /// Whether calls must wait.
    pub(super) fn is_unsorted(self) -> bool {
        matches!(self, Self::Uncounted | Self::Gathering { .. })
    }

    /// `full` says that the worker now holds all that it may.
    pub(super) fn delivered(self, redelivered: bool, risk: Risk, full: bool, now: Instant) -> Self {
        match self {
            // Only a delivery with no count proves that the returned ones have run out.
            _ if !redelivered || full => Self::Taken,
            Self::Left if risk != Risk::Low => Self::Left,
            Self::Gathering { missing, .. } if missing > 1 => {
                Self::Gathering { missing: missing - 1, until: now + QUIET }
            }
            Self::Taken => Self::Taken,
            _ => Self::Uncounted,
        }
    }

    /// `ready` is unknown while the queue has no leader. `prefetch` is that of the consumer that
    /// would gather more, if there may be one.
    pub(super) fn counted(ready: Option<u32>, prefetch: Option<u16>, now: Instant) -> Self {
        match (ready, prefetch) {
            (Some(0), _) => Self::Taken,
            (_, None) => Self::Left,
            (_, Some(prefetch)) => {
                let missing = ready.unwrap_or(u32::MAX).min(prefetch.into());
                Self::Gathering { missing, until: now + QUIET }
            }
        }
    }
}
