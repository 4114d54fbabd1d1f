//! How near a delivery is to being deleted at its queue's delivery limit.

use crate::{
    listener::Delivery, message::carried::ACQUIRED_COUNT, retry::copy::deaths, topology::QueueFacts,
};

/// RabbitMQ 4's limit for a queue that sets none.
pub(crate) const DEFAULT_LIMIT: u32 = 20;
/// The most returns that a listener may ask for, and the calls that this gives a message.
const REQUEUES: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Risk {
    Low,
    /// It has used half of the limit, and so may its neighbours. They are taken one at a time.
    High,
    /// It is so near the limit that one outage could delete it, so it is parked at once.
    Doomed,
    /// It brought such a count from another queue, through no fault of its own. It is called, and
    /// never returned.
    Inherited,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct DeliveryLimit {
    quorum: bool,
    /// `None` if it cannot be reached.
    limit: Option<u32>,
    /// With a dead-letter exchange nothing is lost at the limit, and its owner has asked for that.
    deletes: bool,
    /// From RabbitMQ 4.3 on, a count from another queue applies here too, and only
    /// `x-acquired-count` rises with every return.
    counts_apart: bool,
}

impl DeliveryLimit {
    /// `assumed` stands for a policy, which no client can read. The lower of a policy and an
    /// argument wins.
    pub(super) fn new(facts: QueueFacts, assumed: u32, version: (u32, u32)) -> Self {
        let limit = match facts.delivery_limit {
            Some(declared) if assumed == DEFAULT_LIMIT => declared,
            declared => declared.unwrap_or(assumed).min(assumed),
        };
        Self {
            quorum: facts.quorum,
            limit: Some(limit).filter(|&limit| facts.quorum && limit < i32::MAX as u32),
            deletes: !facts.dead_letters,
            counts_apart: version >= (4, 3),
        }
    }

    pub(super) fn get(&self) -> Option<u32> {
        self.limit
    }

    /// Whether any message may turn out to be one that a single return deletes.
    pub(super) fn can_be_inherited(&self) -> bool {
        self.limit.is_some() && self.deletes && self.counts_apart
    }

    /// How often it has come back. A classic queue passes on whatever count the sender wrote.
    pub(super) fn returns(&self, delivery: &Delivery) -> u32 {
        if !self.quorum || !delivery.redelivered() {
            return 0;
        }
        let acquired = delivery.headers().get_int(ACQUIRED_COUNT).filter(|_| self.counts_apart);
        acquired.unwrap_or_else(|| delivery.delivery_count())
    }

    pub(super) fn risk(&self, delivery: &Delivery) -> Risk {
        let Some(limit) = self.limit.filter(|_| delivery.redelivered()) else { return Risk::Low };
        let (count, inherited) = (delivery.delivery_count(), may_have_inherited(delivery));
        // It is alive, so either its count does not apply here or the limit is not what we think.
        if count < (limit / 2).max(1) || (count > limit && !(inherited && self.counts_apart)) {
            Risk::Low
        } else if !self.deletes || count < limit - limit / 5 {
            Risk::High
        } else if inherited {
            Risk::Inherited
        } else {
            Risk::Doomed
        }
    }

    /// How often a listener may still return it.
    pub(super) fn requeues_left(&self, delivery: &Delivery) -> u32 {
        let half = self.limit.filter(|_| self.deletes).map_or(REQUEUES, |limit| limit.div_ceil(2));
        let count = if self.quorum { delivery.delivery_count() } else { 0 };
        half.min(REQUEUES).saturating_sub(count.saturating_add(1))
    }
}

/// Whether it was dead-lettered after deliveries in another queue, whose count it then keeps.
pub(super) fn may_have_inherited(delivery: &Delivery) -> bool {
    let mut reasons = deaths(delivery.headers()).filter_map(|death| death.get_str("reason"));
    reasons.any(|reason| matches!(reason, "delivery_limit" | "rejected"))
}
