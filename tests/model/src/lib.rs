//! A model of one RabbitMQ queue and its channels, with no I/O, clock or randomness.
//!
//! A message is *ready* in the queue, then *in transit* to a channel, then *unacked* under a
//! delivery tag. Every operation on a [`Queue`] checks messages out to consumers with credit at
//! once. The caller decides when each leaves its channel, with [`Queue::deliver`].
//!
//! # How far to trust it
//!
//! `cargo test -p model` plays seeded operations to the model and to a real broker, lets both
//! settle after each, and compares every delivery, the deletions and the counts of a passive
//! declare. `RABBITMQ_VERSION` picks the broker, and `MODEL_SEEDS=100` plays more seeds.
//!
//! A settled broker has nothing in transit, so the comparison cannot show:
//!
//! - **What is in transit at a cancel.** It sends a cancel right behind an ack, sees which won, and
//!   checks the consequences. A quorum queue mostly takes the new deliveries back, and a classic
//!   queue never does. Several batches in transit at once follow from the broker's source alone.
//! - **What is in transit at a close.** The model returns it as it does what is unacked, since the
//!   queue cannot tell them apart. For the same reason, a dead connection is compared only as a
//!   channel that settles nothing.
//! - **Operations that overlap.** Here each takes effect at once. A real channel with some 32
//!   commands outstanding to a quorum queue holds back further settlements and regroups them.
//! - **[`Queue::active`]**, except by who gets the next delivery.
//!
//! The model also allows a little more than the broker: a cancel may fall in the middle of a batch,
//! which a real channel delivers whole. And it leaves out:
//!
//! - priorities, timeouts, expiry, length limits, clusters and restarts;
//! - that a classic queue pauses a channel which has 200 deliveries yet to write;
//! - that 3.13, given a delivery limit, shuffles a batch of over 32 that a cancel returns;
//! - that a classic queue on 3.13 can crash after a new message has overtaken its backlog.

mod channel;
mod classic;
mod message;
mod queue;
mod quorum;
mod rules;

pub use channel::{ChannelId, Delivery};
pub use queue::Queue;
pub use rules::{Kind, Rules, Version};
