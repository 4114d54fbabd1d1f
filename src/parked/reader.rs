//! Reads a queue in pages. What is not acked stays held, and so unseen, until the reader closes.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::{
    Broker, Error,
    amqp::{Channel, ChannelEvent, ConsumeOptions, Inbound, Inbox},
    error::ensure,
    retry::queues::parking_queue,
    topology::UNREACHABLE_LIMIT,
    util::after,
};

/// A page holds at most this many messages, and about this many bytes.
const PAGE_MESSAGES: u16 = 1000;
const PAGE_BYTES: usize = 16 << 20;
/// With 32 commands pending at a quorum queue, the broker keeps further acks in the channel, and a
/// close drops them. Each page's `basic.consume` flushes the earlier acks, so the last page is
/// short.
const LAST_PAGE: u16 = 16;
/// After this long without a delivery, the reader checks whether someone else has emptied the
/// queue.
const QUIET: Duration = Duration::from_millis(250);
/// How long to wait for the held messages to show in the queue again.
const RETURN_LIMIT: Duration = Duration::from_secs(5);
const TAG: &str = "parked";

pub(super) struct Reader<'a> {
    broker: &'a Broker,
    queue: &'a str,
    channel: Channel,
    inbox: Inbox,
    consumer: u32,
    next_size: u16,
    largest_size: u16,
    largest_body: usize,
    /// The latest delivery tag. Tags count from 1, so it is also the number of deliveries.
    delivered: u64,
    acked: u64,
    /// More acks have been written since the last `basic.consume` than a close is sure to keep.
    unflushed: bool,
}

impl<'a> Reader<'a> {
    pub(super) async fn open(broker: &'a Broker, queue: &'a str) -> Result<Self, Error> {
        let (channel, inbox) = broker.0.admin.channel(2 * usize::from(PAGE_MESSAGES) + 8).await?;
        let singly = return_may_delete(broker, &channel, queue).await?;
        Ok(Self {
            broker,
            queue,
            channel,
            inbox,
            // A quorum queue returns messages in the order of their consumers' tags, as text.
            consumer: 1_000_000_000,
            next_size: 1,
            largest_size: if singly { 1 } else { PAGE_MESSAGES },
            largest_body: 1,
            delivered: 0,
            acked: 0,
            unflushed: false,
        })
    }

    /// Reads some of the `wanted` messages. An empty page means that the queue has no more.
    pub(super) async fn page(&mut self, wanted: u64) -> Result<Vec<Inbound>, Error> {
        let last = u64::from(LAST_PAGE);
        let size = if wanted > last { wanted - last } else { wanted };
        let size = size.min(self.next_size.into()) as u16;
        self.consumer += 1;
        let (queue, number) = (self.queue, self.consumer);
        let options =
            ConsumeOptions { queue, tag: TAG, number, prefetch: Some(size), ..Default::default() };
        self.channel.consume(options).await?;
        self.unflushed = false;

        let mut page = Vec::with_capacity(size.into());
        let limit = self.broker.settings().timeout;
        let mut deadline = after(Instant::now(), limit);
        while page.len() < size.into() {
            if let Ok(event) = timeout(QUIET, self.inbox.next()).await {
                self.take(event?, &mut page)?;
                deadline = after(Instant::now(), limit);
            } else if self.waiting().await? == 0 {
                break;
            } else {
                ensure!(
                    Instant::now() < deadline,
                    Timeout,
                    "nothing was delivered within {limit:?}; another consumer may be the active one"
                );
            }
        }
        // Before any ack, which would let the broker send more.
        self.channel.cancel(TAG, number).await?;
        while let Some(event) = self.inbox.try_next() {
            self.take(event, &mut page)?;
        }
        let by_bytes = (PAGE_BYTES / self.largest_body).clamp(1, self.largest_size.into()) as u16;
        self.next_size = by_bytes.min(self.next_size * 8);
        Ok(page)
    }

    fn take(&mut self, event: ChannelEvent, page: &mut Vec<Inbound>) -> Result<(), Error> {
        ensure!(!matches!(event, ChannelEvent::Cancelled), NotFound, "the queue is gone");
        if let ChannelEvent::Delivered(inbound) = event {
            self.delivered = inbound.envelope.tag;
            self.largest_body = self.largest_body.max(inbound.message.body.len());
            page.push(*inbound);
        }
        Ok(())
    }

    /// Removes these deliveries of the latest page from the queue.
    pub(super) fn ack(&mut self, tags: &[u64]) {
        self.acked += tags.len() as u64;
        let nothing_held = self.acked == self.delivered;
        self.unflushed = !nothing_held && tags.len() > LAST_PAGE.into();
        self.channel.write(|frames| match tags.iter().max() {
            Some(&last) if nothing_held => frames.ack(last, true),
            _ => tags.iter().for_each(|&tag| frames.ack(tag, false)),
        });
    }

    /// Returns what is held, and waits until the next reader would find it.
    pub(super) async fn close(self) -> Result<(), Error> {
        if self.unflushed {
            // Only a scan that is cut short gets here. Consuming again would charge another
            // message.
            sleep(QUIET).await;
        }
        let held = self.delivered - self.acked;
        let expected = self.waiting().await? + held;
        self.channel.close().await?;
        // The queue hears of the close after the client does.
        let deadline = Instant::now() + RETURN_LIMIT;
        while held > 0
            && Instant::now() < deadline
            && u64::from(self.broker.queue_info(self.queue).await?.messages) < expected
        {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    async fn waiting(&self) -> Result<u64, Error> {
        Ok(self.channel.inspect_queue(self.queue).await?.0.into())
    }
}

/// From RabbitMQ 4.3, a dead-lettered message keeps its count of returns in the next quorum queue,
/// where it may be past the limit already. Nothing shows that before it is delivered, and if the
/// reader then dies, the broker deletes it.
async fn return_may_delete(broker: &Broker, channel: &Channel, queue: &str) -> Result<bool, Error> {
    if channel.broker_version() < (4, 3) {
        return Ok(false);
    }
    let facts = broker.0.admin.discover(&parking_queue(queue)).await?;
    Ok(facts.quorum && facts.delivery_limit.is_none_or(|limit| limit < UNREACHABLE_LIMIT))
}
