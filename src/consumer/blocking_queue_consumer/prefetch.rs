//! Changing the prefetch of a channel that is consuming.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{BlockingQueueConsumer, Subscription};
use crate::{
    Error,
    consumer::{acks::Settlement, prefetch::Window},
};

/// How long finished deliveries may wait for their acks while a consumer is being replaced, and how
/// long to leave it alone after that was not enough.
const HANDOVER_LIMIT: Duration = Duration::from_millis(250);
const HANDOVER_PAUSE: Duration = Duration::from_secs(5);

/// `basic.qos` affects only new consumers, so a new prefetch means a new consumer on the same
/// channel. Until the old one is cancelled it gets no acks, and so no more deliveries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handover {
    pub(crate) old: Subscription,
    /// When acks have been withheld for long enough.
    pub(crate) deadline: Instant,
    /// The new consumer has had a delivery, so the queue has no single active consumer.
    pub(crate) overtaken: bool,
}

impl BlockingQueueConsumer {
    pub(crate) fn can_resize(&self, now: Instant) -> bool {
        self.handover.is_none() && now >= self.next_handover
    }

    /// Whether the broker can send nothing more until it gets an ack.
    pub(crate) fn is_at_limit(&self) -> bool {
        self.acks.unsettled_after(self.current.after_tag) >= self.current.prefetch.into()
    }

    /// Changes the prefetch at once, for a listener that needs no order.
    pub(crate) async fn resize(&mut self, prefetch: u16) -> Result<(), Error> {
        let (old, new) = (self.current, self.subscribe(prefetch).await?);
        self.current = new;
        self.cancel(old).await?;
        self.wake_queue().await
    }

    /// An older classic queue picks its next single active consumer at a cancel, but delivers to it
    /// only after the next publish or subscription. So this subscribes for a moment.
    async fn wake_queue(&mut self) -> Result<(), Error> {
        if self.channel.broker_version() >= (4, 2) || self.feed.queue.is_quorum() {
            return Ok(());
        }
        let passing = self.subscribe(1).await?;
        self.cancel(passing).await
    }

    pub(crate) fn hand_back_buffer(&mut self) {
        while let Some(received) = self.buffer.pop() {
            self.settle(received.receipt, Settlement::HandBack);
        }
    }

    /// Begins to widen the prefetch without breaking order. The consumer must be at its limit.
    pub(crate) async fn begin_handover(&mut self, prefetch: u16) -> Result<(), Error> {
        let (old, new) = (self.current, self.subscribe(prefetch).await?);
        (self.current, self.handover) = (
            new,
            Some(Handover { old, deadline: Instant::now() + HANDOVER_LIMIT, overtaken: false }),
        );
        Ok(())
    }

    /// Cancelling a single active consumer lets a standby start, so the old consumer stays until
    /// all that it was given has finished.
    pub(crate) async fn advance_handover(&mut self, now: Instant) -> Result<(), Error> {
        let Some(Handover { old, deadline, overtaken }) = self.handover else { return Ok(()) };
        let retired = if overtaken || self.acks.unfinished() == 0 {
            old
        } else if self.acks.has_finished() && now >= deadline {
            self.next_handover = now + HANDOVER_PAUSE;
            std::mem::replace(&mut self.current, old)
        } else {
            return Ok(());
        };
        self.handover = None;
        self.cancel(retired).await?;
        if overtaken || retired.number != old.number { Ok(()) } else { self.wake_queue().await }
    }

    /// Returns the buffer without breaking order, by moving to a new channel. Nothing may be
    /// running.
    ///
    /// The new consumer comes first, or an auto-delete queue would go with its messages. What it is
    /// given meanwhile may have overtaken the buffer, and goes back too.
    pub(crate) async fn reopen(&mut self, window: &Window) -> Result<(), Error> {
        let mut next =
            Self::start(Arc::clone(&self.feed), self.cancelled.clone(), 1, window.most()).await?;
        next.hand_back_next = true;
        self.catch_up().await?;
        self.close().await?;
        next.channel.qos(1).await?;
        *self = next;
        Ok(())
    }
}
