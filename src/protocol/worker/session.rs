//! What a worker knows of one channel, and the deliveries on it that no call has touched.

use std::{cmp::Reverse, collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::Output;
use crate::{
    amqp::Inbound,
    listener::{AckMode, Source},
    protocol::{
        Action, Admission, ChannelFacts, Notice, Rules, Unsettled,
        acks::Acks,
        buffer::Buffer,
        delivery_limit::{DeliveryLimit, Risk, may_have_inherited},
        prefetch::Prefetch,
        returned::Returned,
        subscription::Subscription,
        suspects::Watch,
    },
    topology::QueueFacts,
};

/// With no delivery for this long after the broker was given room, none is in transit.
const TRANSIT: Duration = Duration::from_millis(250);

pub(super) struct Session {
    /// Counts the worker's channels from 1.
    pub(super) number: u32,
    source: Arc<Source>,
    pub(super) facts: QueueFacts,
    pub(super) limit: DeliveryLimit,
    expedite: bool,
    /// The most that an ordered worker holds.
    pub(super) capacity: usize,
    pub(super) subscription: Subscription,
    /// The prefetch of its first consumer, until that has been asked for.
    pub(super) first_prefetch: Option<u16>,
    pub(super) acks: Acks,
    pub(super) buffer: Buffer<Unsettled>,
    /// Deliveries that must leave the queue before the broker deletes them.
    pub(super) rescues: VecDeque<Unsettled>,
    /// The rescues whose copies are not yet confirmed.
    pub(super) rescuing: usize,
    /// The delivery whose body is being read back, and whether it is to be rescued.
    loading: Option<(Unsettled, bool)>,
    pub(super) returned: Returned,
    pub(super) watch: Watch,
    /// The fingerprints of those whose marks are still to be erased.
    pub(super) parked_killers: Vec<u128>,
    /// Of the latest delivery.
    pub(super) risk: Option<Risk>,
    /// It has had a delivery that any return deletes, so one may be in transit.
    pub(super) fragile: bool,
    /// A body has gone to disk since the prefetch last changed.
    pub(super) spilling: bool,
    /// Lets acks gather, so that the consumer reaches its limit.
    pub(super) patient: bool,
    /// When the latest census was answered, and whether it found another consumer at work.
    pub(super) census: Option<(Instant, bool)>,
    /// The consumers that it had when it asked for that.
    pub(super) own_consumers: u32,
    /// When a delivery last left the buffer.
    pub(super) last_taken: Instant,
    /// When the broker was last given room for more deliveries.
    pub(super) last_credit: Instant,
    pub(super) closing: bool,
}

impl Session {
    pub(super) fn new(
        number: u32,
        ChannelFacts { source, queue: mut facts, version }: ChannelFacts,
        rules: &Rules,
        prefetch: &Prefetch,
        now: Instant,
    ) -> Self {
        facts.single_active = if rules.exclusive { Some(true) } else { facts.single_active };
        let limit = DeliveryLimit::new(facts, rules.assumed_delivery_limit, version);
        // Replacing a single active consumer would move it, and acks on receipt cannot wait for
        // that to be safe. Otherwise one delivery shows what it is right to take.
        let starts_wide = facts.single_active != Some(false)
            || rules.ack_mode == AckMode::OnReceipt
            || (prefetch.is_constant() && limit.get().is_none());
        let may_turn = rules.is_ordered() && facts.quorum && !starts_wide;
        Self {
            number,
            source,
            facts,
            limit,
            expedite: rules.expedite,
            capacity: usize::from(prefetch.most()) + 1,
            subscription: Subscription::default(),
            first_prefetch: Some(if starts_wide { prefetch.most() } else { 1 }),
            acks: Acks::default(),
            buffer: Buffer::new(),
            rescues: VecDeque::new(),
            rescuing: 0,
            loading: None,
            returned: if may_turn { Returned::Unseen } else { Returned::Taken },
            watch: Watch::default(),
            parked_killers: Vec::new(),
            risk: None,
            fragile: false,
            spilling: false,
            patient: false,
            census: None,
            own_consumers: 0,
            last_taken: now,
            last_credit: now,
            closing: false,
        }
    }

    pub(super) fn receive(
        &mut self,
        inbound: Box<Inbound>,
        prefetch: &mut Prefetch,
        out: &mut Output,
        now: Instant,
    ) {
        let (tag, redelivered) = (inbound.envelope.tag, inbound.envelope.redelivered);
        self.acks.open(tag, inbound.envelope.consumer, now);
        let mut unsettled = Unsettled::new(inbound, Arc::clone(&self.source), self.number, now);
        let risk = self.limit.risk(&unsettled.delivery);
        (unsettled.returns, unsettled.risk) = (self.limit.returns(&unsettled.delivery), risk);

        let spilled = unsettled.spilled_size();
        self.spilling |= spilled.is_some();
        prefetch.record_body(spilled.unwrap_or(unsettled.delivery.body().len()));
        self.fragile |= risk == Risk::Inherited;
        if self.risk.replace(risk).is_none_or(|before| before == Risk::Low) && risk != Risk::Low {
            out.report(Notice::Slowed(format!(
                "a message has a delivery count of {}, near the queue's limit of {}; where it \
                 can, the worker takes such messages one at a time",
                unsettled.delivery.delivery_count(),
                self.limit.get().unwrap_or_default(),
            )));
        }
        if risk == Risk::Doomed {
            self.rescues.push_back(unsettled);
        } else {
            if unsettled.is_suspect() {
                self.watch.note_suspect(tag);
            }
            let expedited = self.expedite && unsettled.delivery.priority().is_expedited();
            self.buffer.push(unsettled, expedited);
        }
        if !redelivered {
            self.watch.note_fresh();
        }
        if self.returned != Returned::Taken {
            let full = self.acks.unsettled() >= self.capacity;
            self.set_returned(self.returned.delivered(redelivered, risk, full, now));
        }
    }

    pub(super) fn set_returned(&mut self, next: Returned) {
        let gathered = self.returned.is_unsorted() && !next.is_unsorted();
        // A count from another queue says nothing of the order in this one.
        if gathered && !self.buffer.iter().any(|held| may_have_inherited(&held.delivery)) {
            self.buffer.sort_by_key(|held| Reverse(held.returns));
        }
        self.returned = next;
    }

    /// The next delivery to rescue, or else to call, once its body is in memory.
    pub(super) fn take(
        &mut self,
        rescue: bool,
        admission: &Admission,
        out: &mut Output,
        now: Instant,
    ) -> Option<Unsettled> {
        if self.loading.is_some() {
            return None;
        }
        let next = if rescue { self.rescues.front() } else { self.buffer.peek() }?;
        if !next.fits(admission) {
            out.wake(now + super::POLL);
            return None;
        }
        let mut next = if rescue { self.rescues.pop_front() } else { self.buffer.pop() }?;
        self.last_taken = now;
        let Some(spilled) = next.begin_load(admission) else { return Some(next) };
        self.loading = Some((next, rescue));
        out.push(Action::Load(spilled));
        None
    }

    /// Puts the delivery back at the head of its line.
    pub(super) fn loaded(&mut self, body: Bytes) {
        let Some((mut unsettled, rescue)) = self.loading.take() else { return };
        unsettled.end_load(body);
        if rescue { self.rescues.push_front(unsettled) } else { self.buffer.put_back(unsettled) }
    }

    /// Whether a delivery is in the buffer, or on its way there from disk.
    pub(super) fn has_waiting(&self) -> bool {
        self.is_loading() || self.buffer.peek().is_some()
    }

    pub(super) fn is_loading(&self) -> bool {
        self.loading.is_some()
    }

    /// Whether the broker can send nothing more until it gets an ack.
    pub(super) fn is_at_limit(&self) -> bool {
        self.subscription.consumer().is_some_and(|consumer| {
            self.acks.unsettled() >= consumer.prefetch.into()
                && self.acks.unsettled_of(consumer.number) >= consumer.prefetch.into()
        })
    }

    /// Whether every delivery that the broker has sent has arrived, as far as can be told.
    pub(super) fn nothing_in_transit(&self, out: &mut Output, now: Instant) -> bool {
        self.subscription.consumer().is_none()
            || self.is_at_limit()
            || out.is_due(self.last_credit + TRANSIT, now)
    }

    pub(super) fn flush_if_due(&mut self, out: &mut Output, now: Instant) {
        let prefetch = self.subscription.consumer().map_or(0, |consumer| consumer.prefetch);
        let enough = if self.patient { prefetch } else { prefetch / 4 };
        if !self.subscription.is_withholding()
            && self.acks.due(enough.into(), now).is_some_and(|due| out.is_due(due, now))
        {
            self.flush(out, now);
        }
    }

    pub(super) fn flush(&mut self, out: &mut Output, now: Instant) {
        if self.acks.has_finished() {
            let mut frames = SmallVec::new();
            self.acks.flush(now, |tag, how, multiple| frames.push((tag, how, multiple)));
            out.push(Action::Settle(frames));
            self.last_credit = now;
            self.forget_former(now);
        }
    }

    pub(super) fn forget_former(&mut self, now: Instant) {
        self.subscription.forget_former(|consumer| self.acks.unsettled_of(consumer) > 0, now);
    }
}
