//! A model of one RabbitMQ queue and its channels, with no I/O, clock or randomness.
//!
//! A message is *ready* in the queue, then *in transit* to a channel, then *unacked* under a
//! delivery tag. Every operation on a [`Queue`] checks messages out to consumers with credit at
//! once. The caller decides when each leaves its channel, with [`Queue::deliver`].

mod channel;
mod classic;
mod message;
mod queue;
mod quorum;
mod rules;

pub use channel::{ChannelId, Delivery};
pub use queue::Queue;
pub use rules::{Kind, Rules, Version};
