//! Which queue is modelled.

/// The queue's `x-queue-type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// A returned message goes back to its place, and is only flagged.
    Classic,
    /// Returned messages are counted, and served first in the order of their return.
    Quorum,
}

/// The broker's release series.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Version {
    /// No delivery limit by default.
    V3_13,
    /// Every return counts against the delivery limit.
    V4_2,
    /// A nack does not count against the delivery limit.
    V4_3,
}

/// How the queue was declared, and on which broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rules {
    /// `x-queue-type`.
    pub kind: Kind,
    /// The broker's version.
    pub version: Version,
    /// `x-single-active-consumer`.
    pub single_active: bool,
    /// `x-delivery-limit`, or `None` for the version's default. A classic queue ignores it.
    pub delivery_limit: Option<u32>,
}

impl Rules {
    /// The delivery limit that a quorum queue applies.
    pub(crate) fn effective_limit(self) -> Option<u32> {
        self.delivery_limit.or((self.version > Version::V3_13).then_some(20))
    }
}
