//! One channel, its subscription, and the buffer that the subscription fills.

mod prefetch;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::prefetch::Handover;
use super::{
    acks::{Acks, Settlement},
    buffer::Buffer,
    context::QueueContext,
};
use crate::{
    Error, ErrorKind,
    amqp::{Channel, ChannelEvent, ConsumeOptions, Inbound, Inbox},
    listener::{AckMode, Source, delivery_count},
};

/// See [`BlockingQueueConsumer::catch_up`].
const BURST_FRAMES: u32 = 24;
const BURST_TIME: Duration = Duration::from_secs(1);
/// See [`BlockingQueueConsumer::expects_deliveries`].
const TRANSIT_TIME: Duration = Duration::from_millis(250);

/// The right to settle one delivery. No channel but its own accepts it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Receipt {
    channel: u64,
    tag: u64,
}

#[derive(Debug)]
pub(crate) struct Received {
    pub(crate) inbound: Box<Inbound>,
    pub(crate) receipt: Receipt,
    pub(crate) arrived: Instant,
}

/// One `basic.consume`.
#[derive(Clone, Copy, Debug, Default)]
struct Subscription {
    number: u32,
    prefetch: u16,
    /// The channel's last tag before it began.
    after_tag: u64,
}

/// Wraps one channel, calls `basic.consume` on it, and keeps the deliveries in a buffer that the
/// prefetch bounds. It lives as long as the channel, so a delivery tag cannot reach another one.
///
/// The socket's task hands over a whole read at a time, and the worker's own task drives the rest.
pub(crate) struct BlockingQueueConsumer {
    feed: Arc<QueueContext>,
    /// The worker's, for the next channel.
    cancelled: CancellationToken,
    pub(crate) source: Arc<Source>,
    id: u64,
    // Dropped before the inbox, whose consumers would otherwise be cancelled before the close.
    channel: Channel,
    inbox: Inbox,
    /// Taken from the inbox by `wait`, for `fill`.
    early: Option<ChannelEvent>,
    buffer: Buffer<Received>,
    acks: Acks,
    current: Subscription,
    subscribed: bool,
    consumers_made: u32,
    handover: Option<Handover>,
    next_handover: Instant,
    last_tag: u64,
    /// How often the latest delivery had been returned.
    latest_returns: Option<u32>,
    withholding: bool,
    hand_back_next: bool,
    /// The settlement frames written since an instant, and when there were last many.
    frames: (Instant, u32),
    last_burst: Option<Instant>,
    /// When the broker was last given room for more deliveries.
    last_credit: Instant,
}

impl BlockingQueueConsumer {
    /// Opens a channel, declares what the queue needs, and subscribes.
    pub(crate) async fn start(
        feed: Arc<QueueContext>,
        cancelled: CancellationToken,
        first: u16,
        most: u16,
    ) -> Result<Self, Error> {
        static CHANNELS: AtomicU64 = AtomicU64::new(0);
        feed.declare().await?;
        // Two consumers overlap during a handover.
        let (channel, inbox) = feed.link.channel(2 * usize::from(most) + 8).await?;
        let settings = feed.settings();
        let source = Arc::new(Source {
            queue: feed.queue.name().to_owned(),
            cancelled: if settings.finish_buffered {
                CancellationToken::new()
            } else {
                cancelled.child_token()
            },
            lost: CancellationToken::new(),
            manual_ack: settings.ack_mode == AckMode::Manual,
        });
        let now = Instant::now();
        let mut consumer = Self {
            feed,
            cancelled,
            source,
            id: CHANNELS.fetch_add(1, Relaxed),
            channel,
            inbox,
            early: None,
            buffer: Buffer::new(),
            acks: Acks::default(),
            current: Subscription::default(),
            subscribed: true,
            consumers_made: 0,
            handover: None,
            next_handover: now,
            last_tag: 0,
            latest_returns: None,
            withholding: false,
            hand_back_next: false,
            frames: (now, 0),
            last_burst: None,
            last_credit: now,
        };
        consumer.current = consumer.subscribe(first).await?;
        Ok(consumer)
    }

    async fn subscribe(&mut self, prefetch: u16) -> Result<Subscription, Error> {
        self.consumers_made += 1;
        let (settings, queue, number) =
            (self.feed.settings(), self.feed.queue.name(), self.consumers_made);
        let (tag, exclusive, priority) =
            (&settings.consumer_tag, settings.exclusive, settings.consumer_priority);
        let options = ConsumeOptions {
            queue,
            tag,
            number,
            prefetch: Some(prefetch),
            exclusive,
            priority,
            ..Default::default()
        };
        self.channel.consume(options).await.map_err(|error| self.feed.cannot_consume(error))?;
        self.last_credit = Instant::now();
        Ok(Subscription { number, prefetch, after_tag: self.last_tag })
    }

    async fn cancel(&mut self, subscription: Subscription) -> Result<(), Error> {
        self.channel.cancel(&self.feed.settings().consumer_tag, subscription.number).await
    }

    /// Waits until [`fill`](Self::fill) has something to do.
    pub(crate) async fn wait(&mut self) {
        self.early = self.inbox.next().await.ok();
    }

    /// Moves what has arrived into the buffer. It stops to return a delivery that the broker is
    /// about to delete, which must not wait its turn. It fails if the subscription is gone, and
    /// then nothing in the buffer may reach the listener.
    pub(crate) fn fill(&mut self, now: Instant) -> Result<Option<Received>, Error> {
        self.channel.check()?;
        while let Some(event) = self.early.take().or_else(|| self.inbox.try_next()) {
            let inbound = match event {
                ChannelEvent::Delivered(inbound) => inbound,
                ChannelEvent::Cancelled(number) if number == self.current.number => {
                    let causes = "its queue was deleted, its node is down, or it timed out";
                    return Err(Error::new(
                        ErrorKind::NotFound,
                        format_args!("the broker cancelled the consumer: {causes}"),
                    ));
                }
                _ => continue,
            };
            let Inbound { envelope, message, .. } = &*inbound;
            self.last_tag = envelope.tag;
            self.acks.open(envelope.tag, now);
            self.feed.meters.received.increment(1);
            if let Some(handover) = &mut self.handover {
                handover.overtaken |= envelope.consumer == self.current.number;
            }
            let (returns, expedited) =
                (delivery_count(envelope, message), message.priority().is_expedited());
            let received = Received {
                receipt: Receipt { channel: self.id, tag: envelope.tag },
                inbound,
                arrived: now,
            };
            // A quorum queue gives out returned messages first, so one of those has overtaken
            // nothing.
            if std::mem::take(&mut self.hand_back_next) && returns == 0 {
                self.settle(received.receipt, Settlement::HandBack);
                continue;
            }
            self.latest_returns = Some(returns);
            if returns >= self.feed.limits.park {
                return Ok(Some(received));
            }
            self.buffer.push(received, expedited && self.feed.settings().expedite);
        }
        Ok(None)
    }

    pub(crate) fn next_message(&mut self) -> Option<Received> {
        self.buffer.pop()
    }

    /// How long the head of the buffer has waited, if there is one.
    pub(crate) fn longest_wait(&self, now: Instant) -> Option<Duration> {
        self.buffer.oldest().map(|received| now - received.arrived)
    }

    /// Whether the latest delivery was no suspect.
    pub(crate) fn is_trusted(&self) -> bool {
        self.latest_returns.is_some_and(|returns| returns < self.feed.limits.suspect)
    }

    /// A quorum queue puts what is returned behind what was returned before. So if an earlier,
    /// wider channel may have returned more than this one has taken, closing would change the
    /// order.
    pub(crate) fn closing_would_reorder(&self, widest: u16) -> bool {
        self.latest_returns != Some(0)
            && (self.current.prefetch < widest || self.handover.is_some())
    }

    /// Until when deliveries may still be on their way. A quorum queue takes those back on their
    /// own at a cancel or a close, which puts them out of order.
    pub(crate) fn expects_deliveries(&self, now: Instant) -> Option<Instant> {
        let ordered = self.feed.core.pipeline.is_ordered();
        Some(self.last_credit + TRANSIT_TIME)
            .filter(|&until| ordered && self.subscribed && now < until && !self.is_at_limit())
    }

    /// While acks are withheld, the broker sends nothing beyond the prefetch.
    pub(crate) fn withhold_acks(&mut self, withhold: bool) {
        self.withholding = withhold;
    }

    pub(crate) fn acks(&self) -> &Acks {
        &self.acks
    }

    /// Whether the delivery can still be settled here.
    pub(crate) fn honours(&self, receipt: Receipt) -> bool {
        receipt.channel == self.id && self.channel.check().is_ok()
    }

    /// The delivery has `parts` messages in it, each of which will be settled.
    pub(crate) fn split(&mut self, receipt: Receipt, parts: usize) {
        self.acks.split(receipt.tag, parts);
    }

    /// Notes a settlement for the next flush, and returns whether it finishes a delivery.
    pub(crate) fn settle(&mut self, receipt: Receipt, settlement: Settlement) -> bool {
        receipt.channel == self.id && self.acks.finish(receipt.tag, settlement)
    }

    /// Writes the settlements if they are due, and returns when to ask again. `patient` lets them
    /// gather until the consumer is at its limit.
    pub(crate) fn flush_if_due(&mut self, patient: bool, now: Instant) -> Option<Instant> {
        if self.withholding {
            return None;
        }
        if let Some(handover) = &self.handover {
            return self.acks.has_finished().then_some(handover.deadline);
        }
        let prefetch = usize::from(self.current.prefetch);
        let due = self.acks.due(if patient { prefetch } else { prefetch / 4 }, now)?;
        if due > now {
            return Some(due);
        }
        self.flush(now);
        None
    }

    pub(crate) fn flush_unless_held(&mut self, now: Instant) {
        if self.handover.is_none() && !self.withholding {
            self.flush(now);
        }
    }

    pub(crate) fn flush(&mut self, now: Instant) {
        if !self.acks.has_finished() {
            return;
        }
        self.last_credit = now;
        if now - self.frames.0 >= BURST_TIME {
            self.frames = (now, 0);
        }
        self.channel.write(|frames| {
            self.acks.flush(now, |tag, settlement, multiple| {
                self.frames.1 += 1;
                match settlement {
                    Settlement::Ack => frames.ack(tag, multiple),
                    Settlement::Reject => frames.reject(tag, false),
                    Settlement::Requeue => frames.reject(tag, true),
                    Settlement::HandBack => frames.hand_back(tag),
                }
            });
        });
        self.last_burst = if self.frames.1 >= BURST_FRAMES { Some(now) } else { self.last_burst };
    }

    pub(crate) fn prefetch(&self) -> u16 {
        self.current.prefetch
    }

    /// Takes no more deliveries, and keeps those that have been sent.
    pub(crate) async fn unsubscribe(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.subscribed) {
            if let Some(handover) = self.handover.take() {
                self.cancel(handover.old).await?;
            }
            self.cancel(self.current).await?;
        }
        Ok(())
    }

    /// Waits until the queue has taken our settlements, and what it sent before has arrived.
    ///
    /// With 32 commands pending at a quorum queue, the broker keeps further acks in the channel,
    /// and a close drops them. Subscribing goes through the queue's log, so its answer comes behind
    /// them.
    pub(crate) async fn catch_up(&mut self) -> Result<(), Error> {
        self.flush(Instant::now());
        if self.last_burst.is_some_and(|burst| burst.elapsed() < 2 * BURST_TIME) {
            // What a second consumer is given can go back ahead of what the first one holds.
            let would_reorder = self.feed.core.pipeline.is_ordered() && self.acks.unfinished() > 0;
            if self.subscribed && !self.feed.settings().exclusive && !would_reorder {
                self.subscribe(1).await?;
            } else {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
        self.channel.qos(1).await
    }

    /// Closes the channel, which returns the buffer. Cancelling first would let a single active
    /// consumer's standby start ahead of it.
    pub(crate) async fn close(&mut self) -> Result<(), Error> {
        self.flush(Instant::now());
        self.channel.close().await
    }
}

impl Drop for BlockingQueueConsumer {
    fn drop(&mut self) {
        self.flush(Instant::now());
        self.source.lost.cancel();
        self.source.cancelled.cancel();
    }
}
