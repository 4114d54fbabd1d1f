//! The operations of AMQP, passed on to a queue of either kind.

use crate::{
    ChannelId, Delivery, Kind, Rules, Version,
    channel::{Channels, ConsumerId},
    classic::Classic,
    message::{Message, Return},
    quorum::Quorum,
};

/// One queue and the channels that consume from it.
#[derive(Clone, Debug)]
pub struct Queue {
    rules: Rules,
    state: State,
    channels: Channels,
    published: u32,
    /// Acked, or rejected without requeue.
    settled: usize,
    /// The consumers of a multiple ack. Empty between operations, and kept for its allocation.
    acked: Vec<u32>,
}

#[derive(Clone, Debug)]
enum State {
    Classic(Classic),
    Quorum(Quorum),
}

/// Calls a method that both kinds have.
macro_rules! either {
    ($state:expr, $($call:tt)*) => {
        match $state {
            State::Classic(queue) => queue.$($call)*,
            State::Quorum(queue) => queue.$($call)*,
        }
    };
}

impl Queue {
    /// An empty queue with no channels.
    pub fn new(rules: Rules) -> Self {
        let state = match rules.kind {
            Kind::Classic => State::Classic(Classic::new(rules)),
            Kind::Quorum => State::Quorum(Quorum::new(rules)),
        };
        let channels = Channels::default();
        Self { rules, state, channels, published: 0, settled: 0, acked: Vec::new() }
    }

    /// Adds a message.
    pub fn publish(&mut self, message: u32) {
        self.publish_dead_lettered(message, 0);
    }

    /// Adds a message that passed the limit of a quorum queue by `count` lost channels.
    ///
    /// Only such failures are inherited, and only from 4.0. A message that 4.2 dead-letters for
    /// nacks or rejects alone arrives as new, as with [`publish`](Self::publish).
    pub fn publish_dead_lettered(&mut self, message: u32, count: u32) {
        let inherited = if self.rules.version == Version::V3_13 { 0 } else { count };
        let message = Message::new(message, self.published, inherited);
        self.published += 1;
        either!(&mut self.state, publish(message, &mut self.channels));
    }

    /// Opens a channel.
    pub fn open(&mut self) -> ChannelId {
        self.channels.open()
    }

    /// Subscribes with a prefetch of its own, where 0 is no limit. Consumers must be numbered in
    /// rising order on a channel, and stand for tags that sort the same way.
    ///
    /// # Panics
    /// If the channel is closed.
    pub fn consume(&mut self, channel: ChannelId, consumer: u32, prefetch: u16) {
        assert!(!self.channels[channel].closed, "{channel:?} is closed");
        let id = ConsumerId { channel, tag: consumer };
        either!(&mut self.state, consume(id, prefetch, &mut self.channels));
    }

    /// Cancels a consumer, if there is one. What it was delivered stays unacked.
    ///
    /// On a quorum queue, what is in transit for it is returned as if by a nack. **On a classic
    /// queue it stays in transit**, and a client gets it before the `cancel-ok`.
    pub fn cancel(&mut self, channel: ChannelId, consumer: u32) {
        let id = ConsumerId { channel, tag: consumer };
        either!(&mut self.state, cancel(id, &mut self.channels));
    }

    /// Acknowledges a delivery, and with `multiple` all before it on the channel.
    ///
    /// # Panics
    /// If the tag is not unacked, for which the broker closes the channel.
    pub fn ack(&mut self, channel: ChannelId, tag: u64, multiple: bool) {
        if !multiple {
            let consumer = self.channels[channel].take(tag).consumer;
            return self.settle(ConsumerId { channel, tag: consumer }, 1);
        }
        // The queue hears of one consumer at a time, and checks out in between.
        let mut acked = std::mem::take(&mut self.acked);
        acked.extend(self.channels[channel].take_through(tag).map(|held| held.consumer));
        acked.sort_unstable();
        for run in acked.chunk_by(|a, b| a == b) {
            self.settle(ConsumerId { channel, tag: run[0] }, run.len());
        }
        acked.clear();
        self.acked = acked;
    }

    /// Nacks one delivery with requeue. Panics as [`ack`](Self::ack) does.
    pub fn nack(&mut self, channel: ChannelId, tag: u64) {
        self.requeue(channel, tag, Return::Released);
    }

    /// Rejects one delivery. Panics as [`ack`](Self::ack) does.
    pub fn reject(&mut self, channel: ChannelId, tag: u64, requeue: bool) {
        if requeue {
            self.requeue(channel, tag, Return::Failed);
        } else {
            self.ack(channel, tag, false);
        }
    }

    /// Closes a channel, or drops it with its dead connection, and returns all that it holds.
    /// Until then its consumers take their turns. A second close does nothing.
    pub fn close(&mut self, channel: ChannelId) {
        either!(&mut self.state, close(channel, &mut self.channels));
    }

    /// How many messages are checked out to the channel's consumers and have no tag yet.
    pub fn in_transit(&self, channel: ChannelId) -> usize {
        self.channels[channel].in_transit.len()
    }

    /// Gives the next message in transit its tag, and sends it to the client.
    pub fn deliver(&mut self, channel: ChannelId) -> Option<Delivery> {
        self.channels[channel].deliver(self.rules)
    }

    /// The `message_count` of a passive declare.
    pub fn ready(&self) -> u32 {
        either!(&self.state, ready()) as u32
    }

    /// The `consumer_count` of a passive declare. A quorum queue leaves out those that wait behind
    /// a single active consumer, and counts a cancelled one for as long as it holds a message.
    pub fn consumers(&self) -> u32 {
        either!(&self.state, consumers()) as u32
    }

    /// The single active consumer, on a queue that has them.
    pub fn active(&self) -> Option<(ChannelId, u32)> {
        either!(&self.state, active()).map(|id| (id.channel, id.tag))
    }

    /// How many messages are in transit to the channel or unacked on it.
    pub fn held(&self, channel: ChannelId) -> usize {
        self.channels[channel].held()
    }

    /// How many messages are ready or held.
    pub fn len(&self) -> usize {
        self.published as usize - self.settled - self.deleted().len()
    }

    /// Whether no message is ready or held.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The messages that passed the delivery limit, in that order.
    pub fn deleted(&self) -> &[u32] {
        match &self.state {
            State::Classic(_) => &[],
            State::Quorum(queue) => queue.deleted(),
        }
    }

    fn settle(&mut self, id: ConsumerId, count: usize) {
        self.settled += count;
        either!(&mut self.state, settle(id, count as u32, &mut self.channels));
    }

    fn requeue(&mut self, channel: ChannelId, tag: u64, how: Return) {
        let held = self.channels[channel].take(tag);
        let id = ConsumerId { channel, tag: held.consumer };
        match &mut self.state {
            State::Classic(queue) => queue.requeue(id, held.message, &mut self.channels),
            State::Quorum(queue) => queue.requeue(id, &[held], how, &mut self.channels),
        }
    }
}
