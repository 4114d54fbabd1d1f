//! Takes a worker from running to closed.
//!
//! It lets its calls and dispositions end, and closes the channel, which returns the rest in order
//! and only then lets a single active consumer's standby start. The other steps here keep that
//! close from charging, deleting or turning messages.

use std::time::Duration;

use tokio::time::Instant;

use super::{Worker, session::Session};
use crate::protocol::{Disposition, Forget, Request, delivery_limit::Risk, returned::Returned};

/// How long the buffer of a worker that keeps no order waits for its calls.
const BUFFER_KEPT: Duration = Duration::from_secs(1);
/// A worker that is to finish its buffer does not, if its rate limit gives it a call more rarely.
const SLOWEST_DRAIN: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Stop {
    since: Instant,
    calls: Calls,
    handed_back: usize,
    /// What it held when its work was done. Whatever arrives later was never its own.
    held_at_end: Option<usize>,
    /// It has made its one consumer that is not for work.
    consumed: bool,
}

/// The calls that may still start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Calls {
    /// All that the buffer gives.
    Buffered,
    /// The batches that are being gathered, full or not, in the slots that are free now.
    Gathered,
    /// The one delivery of a worker that has left other returned messages in the queue. Returning
    /// it would either put it behind them, or bring them all nearer to the delivery limit.
    Head,
    None,
}

impl Stop {
    pub(super) fn finishes_buffer(&self) -> bool {
        self.calls == Calls::Buffered
    }

    pub(super) fn leave_buffer(&mut self) {
        self.calls = Calls::None;
    }

    pub(super) fn allows_calls(&self, session: &Session) -> bool {
        let unsubscribed =
            session.subscription.consumer().is_none() && !session.subscription.is_busy();
        self.calls == Calls::Gathered || (self.drains(session) && unsubscribed)
    }

    /// Whether what waits for its first call is to get it.
    fn drains(&self, session: &Session) -> bool {
        self.finishes_buffer()
            || (self.calls == Calls::Head && session.returned == Returned::Left && !session.fragile)
    }

    /// The deliveries that go back to the queue, if the worker holds `held` now.
    pub(super) fn returned(&self, held: usize) -> usize {
        self.handed_back + self.held_at_end.unwrap_or(held)
    }

    pub(super) fn lose_channel(&mut self, held: usize) {
        self.held_at_end.get_or_insert(held);
    }
}

impl Worker {
    pub(super) fn begin_stop(&mut self, finish_buffered: bool, now: Instant) {
        let calls = match (finish_buffered, self.rules.batch) {
            (true, _) => Calls::Buffered,
            (false, Some(_)) => Calls::Gathered,
            (false, None) => Calls::Head,
        };
        let stop = Stop { since: now, calls, handed_back: 0, held_at_end: None, consumed: false };
        self.stop.get_or_insert(stop);
    }

    pub(super) fn wind_down(&mut self, now: Instant) {
        let (Some(stop), Some(session)) = (&mut self.stop, &mut self.session) else { return };
        session.subscription.drop_census();
        let admission = &self.admission;
        let draining = stop.finishes_buffer() && admission.pace() <= Some(SLOWEST_DRAIN);
        let stuck = self.stalls.any()
            || admission.gate.circuit_open()
            || admission.gate.is_throttled(now)
            || (admission.awaits_permit() && !draining);
        if session.returned == Returned::Uncounted && !session.may_gather() {
            session.returned = Returned::Left;
        }
        let retrying = stop.calls == Calls::Head && self.schedule.next_retry().is_some();
        if stuck || retrying || session.returned.is_unsorted() {
            stop.leave_buffer();
        } else if stop.calls == Calls::Gathered {
            stop.calls = Calls::Head;
        }
        if !stop.drains(session) {
            self.end_trials(|trial| trial.suspect.is_none(), now);
        }
        if self.session.as_ref().is_some_and(|session| !session.subscription.is_busy())
            && self.unsubscribe(now)
            && self.finish_work(now)
        {
            self.close(now);
        }
    }

    /// Cancels the consumer where that does more good than harm, and returns whether there is
    /// nothing more to do about it.
    fn unsubscribe(&mut self, now: Instant) -> bool {
        let (Some(stop), Some(session)) = (&self.stop, &mut self.session) else { return false };
        if session.subscription.consumer().is_none() || (stop.consumed && !session.fragile) {
            return true;
        }
        // What is in transit must arrive first: it would be deleted, or redelivered, or turned.
        let careful =
            session.fragile || stop.finishes_buffer() || session.returned != Returned::Taken;
        if careful {
            session.subscription.withhold();
        }
        // A cancel lets a standby start.
        if session.facts.single_active != Some(false) && !stop.finishes_buffer() {
            if !session.fragile {
                return true;
            } else if !self.slots.is_idle() {
                return false;
            }
        }
        if self.rules.is_ordered() && !careful && !session.is_at_limit() {
            return true;
        }
        if careful || self.rules.is_ordered() || session.limit.can_be_inherited() {
            session.subscription.withhold();
            if !session.nothing_in_transit(&mut self.out, now) {
                return false;
            }
        }
        self.out.request(session.subscription.cancel());
        false
    }

    /// Returns whether every call and disposition has ended, and none is to come.
    fn finish_work(&mut self, now: Instant) -> bool {
        let (Some(stop), Some(session)) = (&mut self.stop, &mut self.session) else { return false };
        let retrying = stop.finishes_buffer() && !self.schedule.is_empty();
        let uncalled = session.has_waiting() || !self.schedule.ready().is_empty();
        if retrying || (stop.drains(session) && uncalled) {
            return false;
        }
        if !self.rules.is_ordered()
            && !self.slots.is_idle()
            && session.subscription.consumer().is_none()
            && self.out.is_due(stop.since + BUFFER_KEPT, now)
        {
            stop.handed_back += session.hand_back();
        }
        if session.fragile && !stop.finishes_buffer() {
            let rescues = session.buffer.extract(|held| held.risk == Risk::Inherited);
            session.rescues.extend(rescues);
            self.rescue(now);
            if self.slots.is_idle() {
                let mut waiting = self.schedule.drain();
                waiting.retain(|unsettled| unsettled.risk == Risk::Inherited);
                waiting.into_iter().for_each(|one| self.dispose(one, Disposition::Renew));
            }
        }
        let waiting = |session: &Session| session.is_loading() || !session.rescues.is_empty();
        self.is_quiet() && self.trials.is_empty() && !self.session.as_deref().is_some_and(waiting)
    }

    fn close(&mut self, now: Instant) {
        let (Some(stop), Some(session)) = (&mut self.stop, &mut self.session) else { return };
        let held = session.acks.unfinished();
        stop.held_at_end.get_or_insert(held);
        stop.leave_buffer();
        session.flush(&mut self.out, now);
        // The returned messages that it has asked for may be so near the limit that they must be
        // rescued.
        let endangered =
            stop.consumed && session.returned != Returned::Taken && session.limit.get().is_some();
        if (endangered || session.limit.can_be_inherited())
            && !session.nothing_in_transit(&mut self.out, now)
        {
            return;
        }
        // With 32 commands pending at a quorum queue, the broker keeps further acks in the channel,
        // and a close drops them. A new consumer goes through the queue's log, behind them.
        let linger = session.facts.quorum && session.acks.had_burst(now);
        let harmless = !self.rules.is_ordered() || session.facts.single_active == Some(true);
        let prefetch = if session.returned != Returned::Taken && held > 0 {
            // Alone, what it holds would go back behind the returned messages that it has not
            // taken.
            Some(session.room().max(1))
        } else {
            (linger && harmless).then_some(1)
        };
        let request = match prefetch.filter(|_| !stop.consumed && !session.fragile) {
            Some(prefetch) => {
                stop.consumed = true;
                session.subscription.consume_beside(prefetch)
            }
            None => {
                session.closing = true;
                self.out.mark(session.watch.retract(Forget::No));
                session.subscription.ask(Request::Close { linger: linger && !stop.consumed })
            }
        };
        self.out.request(request);
    }
}
