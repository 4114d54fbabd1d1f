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

/// A priority from 0 to 9. As in JMS, 0 to 4 are normal and 5 to 9 are expedited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Priority(pub(super) u8);

impl Priority {
    /// 0.
    pub const LOWEST: Self = Self(0);
    /// 4, the default.
    pub const NORMAL: Self = Self(4);
    /// 5, the lowest expedited priority.
    pub const EXPEDITED: Self = Self(5);
    /// 9.
    pub const HIGHEST: Self = Self(9);

    /// The priority `level`.
    ///
    /// # Errors
    /// If `level` is above 9.
    pub fn new(level: u8) -> Result<Self, Error> {
        ensure!(level <= Self::HIGHEST.0, InvalidInput, "a priority is 0 to 9, not {level}");
        Ok(Self(level))
    }

    /// The number. A message from another client can carry one above 9.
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
