//! The settings that a worker decides by.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use super::Key;
use crate::{
    listener::{AckMode, Delivery},
    message::Destination,
    retry::{CircuitBreaker, RateLimit, RetryPolicy},
};

pub(crate) type KeyFn = Box<dyn Fn(&Delivery) -> Option<Key> + Send + Sync>;

/// Each field means what the container's setting of that name does.
pub(crate) struct Rules {
    pub(crate) in_flight: usize,
    pub(crate) prefetch: Option<u16>,
    pub(crate) ack_mode: AckMode,
    pub(crate) retry: RetryPolicy,
    pub(crate) circuit_breaker: Option<CircuitBreaker>,
    pub(crate) rate_limit: Option<RateLimit>,
    pub(crate) reply_to: Option<Destination>,
    pub(crate) expedite: bool,
    pub(crate) exclusive: bool,
    pub(crate) assumed_delivery_limit: u32,
    pub(crate) max_decompressed_size: usize,
    /// The size of a batch, and how long it may take to fill.
    pub(crate) batch: Option<(usize, Duration)>,
    pub(crate) key: Option<KeyFn>,
    /// The key is the user's function, which can kill the process.
    pub(crate) users_key: bool,
    pub(crate) partitioned: bool,
    /// The queue may have other workers in this container, which can change while it runs.
    pub(crate) pooled: AtomicBool,
    /// The most by which a wait for a retry is stretched, so that replicas do not retry in step.
    pub(crate) jitter: f32,
}

impl Rules {
    /// The deliveries in one call.
    pub(crate) fn call_size(&self) -> usize {
        self.batch.map_or(1, |(size, _)| size)
    }

    pub(super) fn is_pooled(&self) -> bool {
        self.pooled.load(Relaxed)
    }

    /// Whether calls must follow the queue's order, in all or for each key.
    pub(crate) fn is_ordered(&self) -> bool {
        self.key.is_some() || (self.in_flight == 1 && !self.is_pooled())
    }

    /// Whether a delivery that waits for a retry holds up all the others of its worker.
    pub(super) fn is_serial(&self, single_active: Option<bool>) -> bool {
        self.in_flight == 1 && self.key.is_none() && self.keeps_order(single_active)
    }

    /// Whether there may be an order to keep, as there is in a pool with only one active worker.
    pub(super) fn keeps_order(&self, single_active: Option<bool>) -> bool {
        self.is_ordered() || (self.in_flight == 1 && single_active != Some(false))
    }
}
