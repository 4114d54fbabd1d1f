//! Keeps the prefetch at what the listener needs, and gives back what others could do sooner.
//!
//! A worker that keeps no order changes its consumer whenever it likes. One that does changes it
//! only at its limit, when nothing can be in transit, and gives nothing back unless a census has
//! just found a competing consumer, beside which there is no order to keep.

use std::time::Duration;

use tokio::time::Instant;

use super::{Worker, session::Session};
use crate::{
    protocol::{
        Census, Request, Settlement, Unsettled, delivery_limit::Risk, prefetch::is_excess,
        returned::Returned,
    },
    util::after,
};

/// A buffer is hoarded once its head has waited this long, which is more than the default retries
/// take. In a pool a third of it is enough, since somebody is there to take the work.
const HOARDED: Duration = Duration::from_secs(3);
/// How long a census is believed.
const CENSUS_LIFE: Duration = Duration::from_secs(1);
/// A listener that may be slow gathers this many returned messages one by one. Each takes a
/// consumer, which hides a rival from the census until that message is done.
const GATHERED_SINGLY: usize = 3;
/// While the circuit is open, a worker takes this many untried messages at a time to probe with.
const PROBES: u16 = 4;

/// Why a buffer holds more than it should.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hoarding {
    Slow,
    /// Nothing at all is leaving it.
    Stuck,
}

impl Worker {
    /// `hungry` says that a slot is free for want of a delivery.
    pub(super) fn resize(&mut self, hungry: bool, now: Instant) {
        let Some(session) = self.session.as_mut().filter(|open| !open.subscription.is_busy())
        else {
            return;
        };
        session.patient = false;
        if let Some(consumer) = session.subscription.consumer() {
            self.prefetch.follow_round_trip(consumer.prefetch, hungry, self.finished, now);
        }
        if let Returned::Gathering { until, .. } = session.returned
            && self.out.is_due(until, now)
        {
            session.set_returned(Returned::Uncounted);
        }
        if let Some(prefetch) = session.first_prefetch.take() {
            self.out.request(session.subscription.consume(prefetch));
        } else if session.returned == Returned::Uncounted {
            self.out.request(session.ask_census(now));
        } else if session.subscription.consumer().is_none() && hungry {
            let narrow = session.risk != Some(Risk::Low);
            let prefetch = if narrow { 1 } else { self.target() };
            self.replace_consumer(prefetch, false);
        } else if session.returned == Returned::Taken {
            let hoarding = self.hoarding(now);
            if !hoarding.is_some_and(|hoarding| self.give_back(hoarding, now)) {
                self.follow_listener(hungry, hoarding.is_some());
            }
        }
    }

    fn target(&self) -> u16 {
        let target = self.prefetch.target();
        if self.admission.gate.circuit_open() { target.min(PROBES) } else { target }
    }

    fn replace_consumer(&mut self, prefetch: u16, withhold: bool) {
        let Some(session) = &mut self.session else { return };
        if withhold {
            session.subscription.withhold();
        }
        session.spilling = false;
        self.out.request(session.subscription.consume(prefetch));
    }

    /// Changes the prefetch without returning anything.
    fn follow_listener(&mut self, hungry: bool, hoarding: bool) {
        let Some(session) = &self.session else { return };
        let Some(current) = session.subscription.consumer().map(|consumer| consumer.prefetch)
        else {
            return;
        };
        let (ordered, probing) = (self.rules.is_ordered(), self.admission.gate.circuit_open());
        let wanted = match session.risk {
            _ if session.facts.single_active != Some(false) => None,
            Some(Risk::Inherited) if self.rules.ack_mode != crate::AckMode::OnReceipt => Some(1),
            Some(Risk::Low) if probing && self.rules.key.is_none() => {
                // The messages that have failed fill its prefetch, but not that of a new consumer.
                let room = session.room().saturating_sub(1).min(PROBES);
                if !ordered && hungry && room > 0 && session.is_at_limit() {
                    self.replace_consumer(room, true);
                }
                return;
            }
            Some(Risk::Low) => self.prefetch.wider(current).or_else(|| {
                let target = (hoarding || session.spilling).then(|| self.prefetch.target());
                target.filter(|&target| is_excess(current.into(), target))
            }),
            _ => None,
        };
        let Some(wanted) = wanted.filter(|&wanted| wanted != current) else { return };
        if !(ordered || session.fragile || session.limit.can_be_inherited()) {
            return self.replace_consumer(wanted, false);
        }
        if !session.is_at_limit() {
            return self.session.iter_mut().for_each(|session| session.patient = true);
        }
        // The next channel must be able to gather all that this one returns. If the two consumers
        // together would hold more, and less will not do, a consumer of 1 stands between them.
        let (possible, least) = (wanted.min(session.room()), self.prefetch.least());
        let enough = possible >= least && (current < least || possible >= wanted - wanted / 4);
        let prefetch = if !ordered {
            wanted
        } else if enough {
            possible
        } else {
            1
        };
        if prefetch != current {
            self.replace_consumer(prefetch, true);
        }
    }

    fn hoarding(&mut self, now: Instant) -> Option<Hoarding> {
        let session = self.session.as_ref()?;
        let Unsettled { arrived, delivery, .. } = session.buffer.oldest()?;
        let arrived = *arrived;
        let limit = if self.rules.is_pooled() { HOARDED / 3 } else { HOARDED };
        if !self.out.is_due(arrived + limit, now) {
            return None;
        }
        let prefetch = (session.subscription.consumer())
            .filter(|current| current.number == delivery.envelope().consumer)
            .map(|current| current.prefetch);
        if prefetch.is_some_and(|it| it <= PROBES) && self.admission.gate.circuit_open() {
            return None;
        }
        // Whoever sets a prefetch wants a buffer, as long as the calls are no slower than usual.
        let patience = if self.prefetch.is_constant() { self.slots.patience() } else { limit };
        let patience = patience.saturating_add(self.admission.pace().unwrap_or_default());
        // Suspects that run alone leave it one by one, however many slots there are.
        let stuck = self.out.is_due(after(session.last_taken.max(arrived), patience), now)
            || (self.admission.is_claimed() && !self.rules.is_ordered());
        let needed = prefetch.is_some_and(|prefetch| !is_excess(prefetch.into(), self.target()));
        if stuck { Some(Hoarding::Stuck) } else { (!needed).then_some(Hoarding::Slow) }
    }

    /// Takes the next step towards giving the buffer back, and returns whether it has.
    fn give_back(&mut self, hoarding: Hoarding, now: Instant) -> bool {
        let stuck = hoarding == Hoarding::Stuck;
        let (target, ordered) = (if stuck { 1 } else { self.target() }, self.rules.is_ordered());
        let Some(session) = &mut self.session else { return false };
        if self.rules.key.is_some() || session.fragile || session.facts.single_active == Some(true)
        {
            return false;
        }
        if ordered || session.facts.single_active.is_none() {
            match session.census.filter(|(at, _)| !self.out.is_due(*at + CENSUS_LIFE, now)) {
                Some((_, true)) => {}
                Some((_, false)) => return false,
                None if session.subscription.consumer().is_none() && !ordered => {}
                None => {
                    self.out.request(session.ask_census(now));
                    return true;
                }
            }
        }
        let careful = session.limit.can_be_inherited();
        let consumer = session.subscription.consumer();
        let cancels = consumer.is_some_and(|current| {
            (stuck && !session.facts.needs_consumer) || current.prefetch > target
        });
        if cancels && careful {
            if !session.nothing_in_transit(&mut self.out, now) {
                return false;
            }
            session.subscription.withhold();
        }
        match consumer {
            // A new consumer would only be given more to wait behind the same calls.
            Some(_) if stuck && !session.facts.needs_consumer => {
                self.out.request(session.subscription.cancel());
            }
            Some(current) if current.prefetch > target => self.replace_consumer(target, false),
            _ => return session.hand_back() > 0,
        }
        true
    }

    pub(super) fn take_census(&mut self, census: Option<Census>, now: Instant) {
        let Some(session) = &self.session else { return };
        let ready = census.filter(|census| census.consumers > 0).map(|census| census.ready);
        let singly = ready.is_some()
            && self.prefetch.least() == 1
            && session.acks.unsettled() < GATHERED_SINGLY;
        let gathering = session.may_gather().then(|| if singly { 1 } else { session.room() });
        let wide = session.subscription.consumer().is_some_and(|consumer| consumer.prefetch > 1);
        let Some(session) = &mut self.session else { return };

        session.facts.single_active =
            (session.facts.single_active).or(census.and_then(|census| census.single_active));
        let rivals = census.is_some_and(|census| census.consumers > session.own_consumers);
        let free = rivals || !self.rules.is_ordered();
        session.census = Some((now, free && session.facts.single_active == Some(false)));

        if session.returned == Returned::Uncounted && self.stop.is_none() {
            // Beside a competing consumer there is no order to keep.
            let next = if wide || rivals {
                Returned::Taken
            } else {
                Returned::counted(ready, gathering, now)
            };
            session.set_returned(next);
            if let (Returned::Gathering { .. }, Some(prefetch)) = (next, gathering) {
                self.replace_consumer(prefetch, true);
            }
        }
    }
}

impl Session {
    fn ask_census(&mut self, now: Instant) -> Request {
        self.forget_former(now);
        self.own_consumers = self.subscription.counted_by(self.facts.quorum);
        self.subscription.ask(Request::Census)
    }

    /// Returns the buffered deliveries of consumers that are gone, unless that could take them to
    /// the delivery limit, and gives their number.
    pub(super) fn hand_back(&mut self) -> usize {
        let current = self.subscription.consumer().map(|consumer| consumer.number);
        let spare = self.buffer.extract(|held| {
            held.risk == Risk::Low && Some(held.delivery.envelope().consumer) != current
        });
        for receipt in spare.iter().filter_map(|held| held.receipt) {
            self.acks.finish(receipt.tag, Settlement::HandBack);
        }
        spare.len()
    }

    /// How many more deliveries an ordered worker may take.
    pub(super) fn room(&self) -> u16 {
        u16::try_from(self.capacity.saturating_sub(self.acks.unsettled())).unwrap_or(u16::MAX)
    }

    /// Whether to take the other returned messages, though that charges them all. A worker that has
    /// lost a channel may have turned them, and their order comes first.
    pub(super) fn may_gather(&self) -> bool {
        let bearable = if self.number > 1 { Risk::High } else { Risk::Low };
        self.risk <= Some(bearable) && !self.fragile
    }

    /// Whether the prefetch is about to grow to `wanted`.
    pub(super) fn will_widen(&self, wanted: usize) -> bool {
        self.risk == Some(Risk::Low)
            && self.returned == Returned::Taken
            && usize::from(self.room()) >= wanted
    }
}
