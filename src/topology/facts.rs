//! What a client has found out about a queue on the broker.

use super::additions::Additions;
use crate::{Error, error::ensure};

/// A queue's type and the arguments that decide how to consume it. No policy shows here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct QueueFacts {
    pub(crate) quorum: bool,
    /// `None` if the broker would not tell.
    pub(crate) single_active: Option<bool>,
    /// Its `x-delivery-limit`. A negative one, which means no limit, is `u32::MAX`.
    pub(crate) delivery_limit: Option<u32>,
    /// It has a dead-letter exchange.
    pub(crate) dead_letters: bool,
    /// The broker may delete it while it has no consumer.
    pub(crate) needs_consumer: bool,
    /// What to declare it with next time, so that the broker does not refuse.
    pub(crate) additions: Additions,
}

impl QueueFacts {
    /// The careful assumptions about a queue whose arguments the broker would not tell.
    pub(crate) fn assumed(quorum: bool) -> Self {
        Self { quorum, needs_consumer: true, ..Self::default() }
    }

    pub(crate) fn check_partition(self, queue: &str) -> Result<(), Error> {
        ensure!(
            self.quorum,
            Mismatch,
            "partition {queue:?} must be a quorum queue; a classic queue has one copy, so its keys \
             would stop with its node"
        );
        ensure!(
            self.single_active != Some(false),
            Mismatch,
            "partition {queue:?} must have a single active consumer, or its keys would lose their order"
        );
        Ok(())
    }
}
