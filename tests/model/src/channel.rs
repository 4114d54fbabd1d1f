//! The broker's end of a channel: what is on its way there, and what awaits an ack.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
};

use crate::{Rules, message::Message};

/// A channel of one [`Queue`](crate::Queue). Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(usize);

/// A `basic.deliver`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery {
    /// The delivery tag, from 1 on each channel.
    pub tag: u64,
    /// The consumer that it is for.
    pub consumer: u32,
    /// What was published.
    pub message: u32,
    /// The `redelivered` flag.
    pub redelivered: bool,
    /// The `x-delivery-count` header.
    pub delivery_count: Option<u32>,
    /// The `x-acquired-count` header.
    pub acquired_count: Option<u32>,
}

/// A consumer tag means something only on its channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConsumerId {
    pub(crate) channel: ChannelId,
    pub(crate) tag: u32,
}

/// A message that is checked out to a consumer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Held {
    pub(crate) consumer: u32,
    pub(crate) message: Message,
    /// Equal for the messages that travel to the channel together.
    pub(crate) batch: u32,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Channel {
    pub(crate) closed: bool,
    pub(crate) in_transit: VecDeque<Held>,
    /// By rising delivery tag.
    unacked: VecDeque<(u64, Held)>,
    last_tag: u64,
}

impl Channel {
    pub(crate) fn held(&self) -> usize {
        self.in_transit.len() + self.unacked.len()
    }

    /// How many messages were ever given a tag or are about to be.
    pub(crate) fn sent(&self) -> u64 {
        self.last_tag + self.in_transit.len() as u64
    }

    pub(crate) fn deliver(&mut self, rules: Rules) -> Option<Delivery> {
        let held = self.in_transit.pop_front()?;
        self.last_tag += 1;
        self.unacked.push_back((self.last_tag, held));
        Some(held.message.delivery(rules, self.last_tag, held.consumer))
    }

    pub(crate) fn take(&mut self, tag: u64) -> Held {
        let index = self.index_of(tag);
        self.unacked.remove(index).expect("the index was just found").1
    }

    /// Takes what a multiple ack covers. Tag 0 stands for everything.
    pub(crate) fn take_through(&mut self, tag: u64) -> impl Iterator<Item = Held> {
        let end = if tag == 0 { self.unacked.len() } else { self.index_of(tag) + 1 };
        self.unacked.drain(..end).map(|(_, held)| held)
    }

    pub(crate) fn take_in_transit(&mut self, consumer: u32) -> Vec<Held> {
        let taken = self.in_transit.iter().filter(|held| held.consumer == consumer).copied();
        let taken = taken.collect();
        self.in_transit.retain(|held| held.consumer != consumer);
        taken
    }

    /// Gives up everything, each consumer's messages in the order in which it was sent them.
    pub(crate) fn close(&mut self) -> Vec<Held> {
        let Self { unacked, in_transit, .. } = std::mem::take(self);
        self.closed = true;
        unacked.into_iter().map(|(_, held)| held).chain(in_transit).collect()
    }

    fn index_of(&self, tag: u64) -> usize {
        let found = self.unacked.binary_search_by_key(&tag, |(tag, _)| *tag);
        found.unwrap_or_else(|_| panic!("unknown delivery tag {tag}"))
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Channels(Vec<Channel>);

impl Channels {
    pub(crate) fn open(&mut self) -> ChannelId {
        self.0.push(Channel::default());
        ChannelId(self.0.len() - 1)
    }
}

impl Index<ChannelId> for Channels {
    type Output = Channel;

    fn index(&self, id: ChannelId) -> &Channel {
        &self.0[id.0]
    }
}

impl IndexMut<ChannelId> for Channels {
    fn index_mut(&mut self, id: ChannelId) -> &mut Channel {
        &mut self.0[id.0]
    }
}
