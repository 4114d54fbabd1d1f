//! How a quorum queue orders its messages and chooses among its consumers.

use std::{cmp::Reverse, collections::VecDeque};

use crate::{
    ChannelId, Rules, Version,
    channel::{Channels, ConsumerId, Held},
    message::{Message, Return},
};

/// What a quorum queue makes of a prefetch of 0.
const UNLIMITED_PREFETCH: u32 = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    /// Behind a single active consumer, and not counted.
    Waiting,
    Active,
    /// Kept, and counted, until it holds nothing.
    Cancelled,
}

#[derive(Clone, Copy, Debug)]
struct Consumer {
    id: ConsumerId,
    status: Status,
    prefetch: u32,
    held: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Quorum {
    rules: Rules,
    /// Served before `fresh`.
    returned: VecDeque<Message>,
    fresh: VecDeque<Message>,
    deleted: Vec<u32>,
    /// In the order in which they subscribed.
    consumers: Vec<Consumer>,
    /// The active consumers that have credit, by whose turn is next.
    rotation: VecDeque<ConsumerId>,
    batch: u32,
    /// Empty between operations, and kept for its allocation.
    outgoing: Vec<(ConsumerId, Message)>,
}

impl Quorum {
    pub(crate) fn new(rules: Rules) -> Self {
        Self {
            rules,
            returned: VecDeque::new(),
            fresh: VecDeque::new(),
            deleted: Vec::new(),
            consumers: Vec::new(),
            rotation: VecDeque::new(),
            batch: 0,
            outgoing: Vec::new(),
        }
    }

    pub(crate) fn ready(&self) -> usize {
        self.returned.len() + self.fresh.len()
    }

    pub(crate) fn consumers(&self) -> usize {
        self.consumers.iter().filter(|consumer| consumer.status != Status::Waiting).count()
    }

    pub(crate) fn deleted(&self) -> &[u32] {
        &self.deleted
    }

    pub(crate) fn active(&self) -> Option<ConsumerId> {
        let active = self.consumers.iter().find(|consumer| consumer.status == Status::Active);
        active.filter(|_| self.rules.single_active).map(|consumer| consumer.id)
    }

    pub(crate) fn publish(&mut self, message: Message, channels: &mut Channels) {
        self.fresh.push_back(message);
        self.check_out(channels);
    }

    pub(crate) fn consume(&mut self, id: ConsumerId, prefetch: u16, channels: &mut Channels) {
        let prefetch = if prefetch == 0 { UNLIMITED_PREFETCH } else { prefetch.into() };
        self.consumers.push(Consumer { id, status: Status::Waiting, prefetch, held: 0 });
        self.activate();
        self.check_out(channels);
    }

    pub(crate) fn cancel(&mut self, id: ConsumerId, channels: &mut Channels) {
        let Some(index) = self.consumers.iter().position(|consumer| consumer.id == id) else {
            return;
        };
        self.consumers[index].status = Status::Cancelled;
        self.rotation.retain(|next| *next != id);
        self.release(id, 0);
        self.activate();
        self.check_out(channels);

        // The channel waits for the cancel, and only then finds the deliveries and sends them back.
        let in_transit = channels[id.channel].take_in_transit(id.tag);
        for batch in in_transit.chunk_by(|a, b| a.batch == b.batch) {
            self.requeue(id, batch, Return::Released, channels);
        }
    }

    pub(crate) fn settle(&mut self, id: ConsumerId, count: u32, channels: &mut Channels) {
        self.release(id, count);
        self.check_out(channels);
    }

    pub(crate) fn requeue(
        &mut self,
        id: ConsumerId,
        batch: &[Held],
        how: Return,
        channels: &mut Channels,
    ) {
        if self.rules.effective_limit().is_some() {
            batch.iter().for_each(|held| self.put_back(held.message, how));
            self.settle(id, batch.len() as u32, channels);
            return;
        }
        // With no limit, each is enqueued anew, so that endless returns do not pin the queue's log.
        for &Held { mut message, .. } in batch {
            message.count(how);
            self.fresh.push_back(message);
            self.settle(id, 1, channels);
        }
    }

    pub(crate) fn close(&mut self, channel: ChannelId, channels: &mut Channels) {
        // Consumer by consumer, whatever the order of the delivery tags.
        let mut held = channels[channel].close();
        held.sort_by_key(|held| held.consumer);
        held.into_iter().for_each(|held| self.put_back(held.message, Return::Failed));
        self.consumers.retain(|consumer| consumer.id.channel != channel);
        self.rotation.retain(|next| next.channel != channel);
        self.activate();
        self.check_out(channels);
    }

    fn put_back(&mut self, mut message: Message, how: Return) {
        message.count(how);
        if message.is_past_limit(self.rules) {
            self.deleted.push(message.id);
        } else {
            self.returned.push_back(message);
        }
    }

    /// Notes that a consumer holds `count` messages fewer.
    fn release(&mut self, id: ConsumerId, count: u32) {
        let index = self.index_of(id);
        let consumer = &mut self.consumers[index];
        let was_full = consumer.held == consumer.prefetch;
        consumer.held -= count;
        match consumer.status {
            Status::Active if was_full => self.rotation.push_back(id),
            Status::Cancelled if consumer.held == 0 => drop(self.consumers.remove(index)),
            _ => {}
        }
    }

    /// Lets the next waiting consumer start, if it may. What a cancelled one holds is no obstacle.
    fn activate(&mut self) {
        if self.active().is_some() {
            return;
        }
        let mut waiting = self.consumers.iter_mut().filter(|next| next.status == Status::Waiting);
        let next = match self.rules.version {
            Version::V3_13 => waiting.next(),
            Version::V4_2 | Version::V4_3 => waiting.min_by_key(|next| Reverse(next.prefetch)),
        };
        if let Some(next) = next {
            next.status = Status::Active;
            self.rotation.push_back(next.id);
        }
    }

    fn check_out(&mut self, channels: &mut Channels) {
        while let Some(&id) = self.rotation.front()
            && let Some(message) = self.returned.pop_front().or_else(|| self.fresh.pop_front())
        {
            self.rotation.pop_front();
            let index = self.index_of(id);
            let consumer = &mut self.consumers[index];
            consumer.held += 1;
            if consumer.held < consumer.prefetch {
                self.rotation.push_back(id);
            }
            self.outgoing.push((id, message));
        }

        // Each consumer's share travels as one batch, so a channel with two sees them out of order.
        self.outgoing.sort_by_key(|(id, _)| *id);
        self.batch = self.batch.wrapping_add(1);
        for (id, message) in self.outgoing.drain(..) {
            let held = Held { consumer: id.tag, message, batch: self.batch };
            channels[id.channel].in_transit.push_back(held);
        }
    }

    fn index_of(&self, id: ConsumerId) -> usize {
        let index = self.consumers.iter().position(|consumer| consumer.id == id);
        index.expect("a consumer is kept while it is active or holds a message")
    }
}
