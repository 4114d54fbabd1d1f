//! The JMS headers that say how a message is to be carried.

use crate::{Error, error::ensure};

/// Whether a message outlives a restart of the broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum DeliveryMode {
    /// A durable queue keeps the message on disk.
    #[default]
    Persistent,
    /// A classic queue loses the message in a restart. A quorum queue keeps it anyway.
    Transient,
}

/// A priority. As in JMS, 0 to 4 are normal and 5 to 9 are expedited. For a queue with more levels,
/// see [`from_level`](Self::from_level).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Priority(pub(super) u8);

impl Priority {
    /// 0.
    pub const LOWEST: Self = Self(0);
    /// 4, the default.
    pub const NORMAL: Self = Self(4);
    /// 5, the lowest expedited priority.
    pub const EXPEDITED: Self = Self(5);
    /// 9, the highest in JMS.
    pub const HIGHEST: Self = Self(9);

    /// The JMS priority `level`.
    ///
    /// # Errors
    /// If `level` is above 9.
    pub fn new(level: u8) -> Result<Self, Error> {
        ensure!(
            level <= Self::HIGHEST.0,
            InvalidInput,
            "a JMS priority is 0 to 9, not {level}; for a queue with more levels, use `Priority::from_level`"
        );
        Ok(Self(level))
    }

    /// Any priority that AMQP can carry. A queue counts one above its own highest as that: a classic
    /// queue's `x-max-priority`, or 31 on a quorum queue from RabbitMQ 4.3.
    pub const fn from_level(level: u8) -> Self {
        Self(level)
    }

    /// The number, from 0 to 255.
    pub fn level(self) -> u8 {
        self.0
    }

    /// Whether it is 5 or more.
    pub fn is_expedited(self) -> bool {
        self >= Self::EXPEDITED
    }
}

impl Default for Priority {
    fn default() -> Self {
        Self::NORMAL
    }
}
