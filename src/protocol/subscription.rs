//! A channel's consumer, and the request that the broker has yet to answer.
//!
//! `basic.qos` affects only new consumers, so a new prefetch means a new consumer. The new one
//! comes first, or an auto-delete queue would go with its messages.

use std::time::Duration;

use tokio::time::Instant;

use super::Request;

/// A quorum queue has taken in an ack by this long after it was written.
const ACKS_APPLIED: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Consumer {
    pub(super) number: u32,
    pub(super) prefetch: u16,
}

#[derive(Debug, Default)]
pub(super) struct Subscription {
    /// From the moment that it is asked for until the moment that its cancel is.
    consumer: Option<Consumer>,
    /// To be cancelled when its successor is confirmed.
    replaced: Option<Consumer>,
    /// Those that were cancelled, each with when its last ack was written.
    former: Vec<(u32, Option<Instant>)>,
    consumers_made: u32,
    pending: Option<Request>,
    /// A quorum queue takes back what is in transit at a cancel, ahead of what we hold. So a
    /// consumer that is at its limit gets no acks, and no more deliveries, until it is gone.
    withholding: bool,
}

impl Subscription {
    pub(super) fn consumer(&self) -> Option<Consumer> {
        self.consumer
    }

    pub(super) fn is_busy(&self) -> bool {
        self.pending.is_some()
    }

    pub(super) fn awaits_census(&self) -> bool {
        self.pending == Some(Request::Census)
    }

    /// A census changes nothing, so another request can take its place.
    pub(super) fn drop_census(&mut self) {
        self.pending.take_if(|pending| *pending == Request::Census);
    }

    pub(super) fn is_withholding(&self) -> bool {
        self.withholding
    }

    /// Holds acks back until the consumer that is there now has been cancelled.
    pub(super) fn withhold(&mut self) {
        self.withholding = true;
    }

    /// Asks for a consumer, which replaces the present one.
    pub(super) fn consume(&mut self, prefetch: u16) -> Request {
        self.replaced = self.consumer;
        self.consume_beside(prefetch)
    }

    /// Asks for a consumer, and leaves the present one to the close.
    pub(super) fn consume_beside(&mut self, prefetch: u16) -> Request {
        self.consumers_made += 1;
        let number = self.consumers_made;
        self.consumer = Some(Consumer { number, prefetch });
        self.ask(Request::Consume { consumer: number, prefetch })
    }

    pub(super) fn cancel(&mut self) -> Option<Request> {
        let Consumer { number, .. } = self.consumer.take()?;
        Some(self.ask(Request::Cancel { consumer: number }))
    }

    pub(super) fn ask(&mut self, request: Request) -> Request {
        debug_assert_eq!(self.pending, None);
        if let Request::Cancel { consumer } = request {
            self.former.push((consumer, None));
        }
        *self.pending.insert(request)
    }

    /// Notes the cancelled consumers that no longer hold anything.
    pub(super) fn forget_former(&mut self, holds: impl Fn(u32) -> bool, now: Instant) {
        self.former.retain_mut(|(number, emptied)| {
            if emptied.is_none() && !holds(*number) {
                *emptied = Some(now);
            }
            emptied.is_none_or(|emptied| now < emptied + ACKS_APPLIED)
        });
    }

    /// How many of a queue's consumers may be this channel's. A quorum queue counts a cancelled one
    /// for as long as it holds a delivery.
    pub(super) fn counted_by(&self, quorum: bool) -> u32 {
        u32::from(self.consumer.is_some()) + if quorum { self.former.len() as u32 } else { 0 }
    }

    /// Gives the request that has been answered, and the one that must follow it.
    pub(super) fn answered(&mut self) -> (Option<Request>, Option<Request>) {
        let answered = self.pending.take();
        self.withholding &= !matches!(answered, Some(Request::Cancel { .. }));
        let next =
            self.replaced.take().map(|old| self.ask(Request::Cancel { consumer: old.number }));
        (answered, next)
    }
}
