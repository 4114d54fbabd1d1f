//! How a classic queue orders its messages and chooses among its consumers.

use std::collections::VecDeque;

use crate::{
    ChannelId, Rules, Version,
    channel::{Channels, ConsumerId, Held},
    message::{Message, Return},
};

/// A channel tells the queue of its progress once in this many deliveries.
const PROGRESS_INTERVAL: u64 = 50;

#[derive(Clone, Copy, Debug)]
struct Consumer {
    id: ConsumerId,
    credit: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Classic {
    rules: Rules,
    /// By position.
    ready: VecDeque<Message>,
    /// Whose turn is next. With a single active consumer, that one is first unless it is blocked.
    rotation: VecDeque<Consumer>,
    /// A consumer without credit keeps its place in the rotation until it misses a turn.
    blocked: Vec<ConsumerId>,
}

impl Classic {
    pub(crate) fn new(rules: Rules) -> Self {
        Self { rules, ready: VecDeque::new(), rotation: VecDeque::new(), blocked: Vec::new() }
    }

    pub(crate) fn ready(&self) -> usize {
        self.ready.len()
    }

    pub(crate) fn consumers(&self) -> usize {
        self.rotation.len() + self.blocked.len()
    }

    pub(crate) fn active(&self) -> Option<ConsumerId> {
        let first = self.rotation.front().map(|consumer| consumer.id);
        self.blocked.first().copied().or(first).filter(|_| self.rules.single_active)
    }

    /// A new message is offered to the consumers directly, even if older ones are ready.
    pub(crate) fn publish(&mut self, mut message: Message, channels: &mut Channels) {
        if !self.offer(message, channels) {
            // 4.3 flags a message that came with a count, but only if it has to wait.
            if self.rules.version >= Version::V4_3 && message.has_failed() {
                message.count(Return::Released);
            }
            self.ready.push_back(message);
        }
    }

    pub(crate) fn consume(&mut self, id: ConsumerId, prefetch: u16, channels: &mut Channels) {
        let credit = if prefetch == 0 { u32::MAX } else { prefetch.into() };
        self.rotation.push_back(Consumer { id, credit });
        self.check_out(channels);
    }

    pub(crate) fn cancel(&mut self, id: ConsumerId, channels: &mut Channels) {
        let was_subscribed = self.remove(|consumer| consumer == id);
        // 3.13 leaves the next single active consumer idle, so a new message overtakes the rest.
        if was_subscribed && self.rules.version > Version::V3_13 {
            self.check_out(channels);
        }
    }

    pub(crate) fn settle(&mut self, id: ConsumerId, count: u32, channels: &mut Channels) {
        if self.add_credit(id, count) {
            self.check_out(channels);
        }
    }

    pub(crate) fn requeue(&mut self, id: ConsumerId, message: Message, channels: &mut Channels) {
        self.add_credit(id, 1);
        self.put_back(message);
        self.check_out(channels);
    }

    pub(crate) fn close(&mut self, channel: ChannelId, channels: &mut Channels) {
        let unreported = !channels[channel].sent().is_multiple_of(PROGRESS_INTERVAL);
        let held = channels[channel].close();
        let had_consumers = self.remove(|consumer| consumer.channel == channel);
        // Otherwise the queue has forgotten the channel, and its end wakes no idle consumer.
        if had_consumers || unreported || !held.is_empty() {
            held.into_iter().for_each(|held| self.put_back(held.message));
            self.check_out(channels);
        }
    }

    /// Says whether there was any to remove.
    fn remove(&mut self, matches: impl Fn(ConsumerId) -> bool) -> bool {
        let before = self.consumers();
        self.rotation.retain(|consumer| !matches(consumer.id));
        self.blocked.retain(|id| !matches(*id));
        self.consumers() < before
    }

    /// Says whether that unblocked the consumer.
    fn add_credit(&mut self, id: ConsumerId, credit: u32) -> bool {
        if let Some(index) = self.blocked.iter().position(|blocked| *blocked == id) {
            self.blocked.swap_remove(index);
            let place = if self.rules.single_active { 0 } else { self.rotation.len() };
            self.rotation.insert(place, Consumer { id, credit });
            return true;
        }
        if let Some(consumer) = self.rotation.iter_mut().find(|consumer| consumer.id == id) {
            consumer.credit += credit;
        }
        false
    }

    fn put_back(&mut self, mut message: Message) {
        message.count(Return::Released);
        let place = self.ready.partition_point(|ready| ready.position < message.position);
        self.ready.insert(place, message);
    }

    fn check_out(&mut self, channels: &mut Channels) {
        while let Some(&message) = self.ready.front()
            && self.offer(message, channels)
        {
            self.ready.pop_front();
        }
    }

    /// Says whether a consumer took the message.
    fn offer(&mut self, message: Message, channels: &mut Channels) -> bool {
        while (!self.rules.single_active || self.blocked.is_empty())
            && let Some(consumer) = self.rotation.front_mut()
        {
            let id = consumer.id;
            if consumer.credit == 0 {
                self.rotation.pop_front();
                self.blocked.push(id);
                continue;
            }
            consumer.credit -= 1;
            if !self.rules.single_active {
                self.rotation.rotate_left(1);
            }
            let held = Held { consumer: id.tag, message, batch: 0 };
            channels[id.channel].in_transit.push_back(held);
            return true;
        }
        false
    }
}
