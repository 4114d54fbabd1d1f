//! What a stop did.

/// What became of the deliveries that a container held when it was told to stop. None of them is
/// lost, except that with [`AckMode::OnReceipt`](crate::AckMode::OnReceipt) an abandoned one is
/// already acked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StopReport {
    /// Settled during the stop.
    pub finished: u64,
    /// Gone back to the queue: buffered, or waiting for a retry or for parking.
    pub returned: u64,
    /// Still in a call at the deadline. The calls were aborted, and the messages will come again.
    pub abandoned: u64,
    /// A channel did not close in time, so the broker may not have its last acks and may deliver
    /// those messages again.
    pub acks_unconfirmed: bool,
}

impl StopReport {
    /// Whether every call finished and the broker has every ack.
    pub fn is_clean(&self) -> bool {
        self.abandoned == 0 && !self.acks_unconfirmed
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            finished: self.finished + other.finished,
            returned: self.returned + other.returned,
            abandoned: self.abandoned + other.abandoned,
            acks_unconfirmed: self.acks_unconfirmed || other.acks_unconfirmed,
        }
    }
}
