//! A message, what the broker counts about it, and what a client sees of those counts.

use crate::{Delivery, Kind, Rules, Version};

/// How a message came back to the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Return {
    /// By a nack, or by a channel whose consumer was cancelled.
    Released,
    /// By a reject, or with a closed channel.
    Failed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Message {
    pub(crate) id: u32,
    /// Its rank among all that were published.
    pub(crate) position: u32,
    /// How often it came back to this queue.
    returns: u32,
    /// How many returns were failures, including those in a queue that dead-lettered it.
    failures: u32,
}

impl Message {
    pub(crate) fn new(id: u32, position: u32, failures: u32) -> Self {
        Self { id, position, returns: 0, failures }
    }

    pub(crate) fn count(&mut self, how: Return) {
        self.returns += 1;
        self.failures += u32::from(how == Return::Failed);
    }

    pub(crate) fn has_failed(self) -> bool {
        self.failures > 0
    }

    pub(crate) fn is_past_limit(self, rules: Rules) -> bool {
        let count = if rules.version >= Version::V4_3 { self.failures } else { self.returns };
        rules.effective_limit().is_some_and(|limit| count > limit)
    }

    pub(crate) fn delivery(self, rules: Rules, tag: u64, consumer: u32) -> Delivery {
        // An inherited count stands in for this queue's own until the first return, so the
        // number that a client sees can fall.
        let returns = if self.returns > 0 { self.returns } else { self.failures };
        let header = |count: u32| (count > 0).then_some(count);
        let (redelivered, delivery_count, acquired_count) = match (rules.kind, rules.version) {
            (Kind::Classic, _) => (self.returns > 0, None, None),
            (Kind::Quorum, Version::V3_13 | Version::V4_2) => (returns > 0, header(returns), None),
            (Kind::Quorum, Version::V4_3) => (returns > 0, header(self.failures), header(returns)),
        };
        Delivery { tag, consumer, message: self.id, redelivered, delivery_count, acquired_count }
    }
}
