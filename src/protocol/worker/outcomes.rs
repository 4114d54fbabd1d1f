//! The one place where an outcome becomes a disposition or a settlement.

use std::time::Duration;

use tokio::time::Instant;

use super::{POLL, Worker};
use crate::{
    listener::{self, Fault},
    protocol::{
        Action, Call, Disposed, Disposition, Settlement, Unsettled, delivery_limit::Risk,
        unsettled::Receipt,
    },
    util::after,
};

impl Worker {
    pub(super) fn end_call(
        &mut self,
        Call { id, mut batch }: Call,
        took: Duration,
        frees_slot: bool,
        now: Instant,
    ) {
        if frees_slot {
            self.slots.release();
        }
        let started = self.slots.end(id, batch.len(), took).unwrap_or(now);
        self.prefetch.record_call(took);
        self.meters.call_duration.record(took);
        self.end_trial(id, &mut batch[0]);
        let (size, last_success) = (batch.len(), batch.iter().rposition(|one| one.outcome.is_ok()));
        for (index, mut unsettled) in batch.drain(..).enumerate() {
            // Before each item, so that those which fail beside a success make no run of failures.
            if last_success.is_some() {
                self.admission.gate.troubled_breaker(|breaker| breaker.succeeded(started));
            }
            if let Err(fault) = &unsettled.outcome {
                unsettled.batched = size > 1 && fault.action.is_blameless();
                // No outage is why it has failed, if a later item has succeeded.
                if Some(index) < last_success {
                    self.admission.gate.breaker(|breaker| breaker.succeeded(started));
                    unsettled.failures(started);
                }
            }
            self.heed(&mut unsettled, took, now);
            self.conclude(unsettled, took, now);
        }
        if self.batches.len() < self.rules.in_flight {
            self.batches.push(batch);
        }
    }

    fn conclude(&mut self, mut unsettled: Unsettled, took: Duration, now: Instant) {
        if self.is_stale(&unsettled) {
            tracing::debug!(
                queue = self.queue.name(),
                message_id = unsettled.delivery.id(),
                "a call outlived its channel; the message will come again"
            );
            // A message that is held through an outage times out too, in one of many short calls.
            if unsettled.receipt == self.timed_out && took >= (now - unsettled.arrived) / 2 {
                self.timeouts.record(unsettled.fingerprint());
            }
            return self.schedule.release(&unsettled);
        }
        let reply = match unsettled.take_outcome() {
            Ok(reply) => reply,
            Err(fault) => return self.fail(unsettled, *fault, now),
        };
        unsettled.failures = None;
        let Some(mut reply) = reply else {
            self.meters.acked.increment(1);
            return self.settle(&unsettled, Settlement::Ack);
        };
        match unsettled.address(&mut reply, self.rules.reply_to.as_ref()) {
            Ok(destination) => self.dispose(unsettled, Disposition::Reply(destination, reply)),
            Err(fault) => self.fail(unsettled, fault, now),
        }
    }

    /// Takes out of the queue, ahead of their turn, the deliveries that the broker is about to
    /// delete.
    pub(super) fn rescue(&mut self, now: Instant) {
        while let Some(session) = &mut self.session
            && !session.rescues.is_empty()
            && let Some(mut next) = session.take(true, &self.admission, &mut self.out, now)
        {
            next.restore();
            if next.risk == Risk::Inherited {
                self.dispose(next, Disposition::Renew);
            } else {
                let text = format!(
                    "it was parked without a call, because it has been returned {} times and the \
                     broker deletes it at the delivery limit of {}; it may be healthy, or it may \
                     be crashing its consumer",
                    next.delivery.delivery_count(),
                    session.limit.get().unwrap_or_default(),
                );
                self.set_aside(next, text, now);
            }
        }
    }

    /// Whether calls may start. One could kill the process before a rescue is confirmed.
    pub(super) fn may_call(&mut self, now: Instant) -> bool {
        let Some(session) = &self.session else { return false };
        if (session.rescuing > 0 || !session.rescues.is_empty()) && !self.stalls.any() {
            self.out.wake(now + 10 * POLL);
            return false;
        }
        !session.returned.is_unsorted()
            && !session.closing
            && self.stop.as_ref().is_none_or(|stop| stop.allows_calls(session))
    }

    /// It keeps its key, so that nothing overtakes it before the close returns it.
    pub(super) fn keep_until_closed(&mut self, unsettled: Unsettled, now: Instant) {
        self.schedule.retry_at(unsettled, after(now, Duration::MAX));
    }

    /// Gives a message the policy's last action, with no call.
    pub(super) fn set_aside(&mut self, unsettled: Unsettled, text: String, now: Instant) {
        self.fail(unsettled, Fault { action: listener::Action::Undeliverable, text }, now);
    }

    pub(super) fn dispose(&mut self, unsettled: Unsettled, disposition: Disposition) {
        self.dispositions += 1;
        if let Some(session) = self.session.as_mut().filter(|_| unsettled.is_rescue()) {
            session.rescuing += 1;
        }
        self.out.push(Action::Dispose(Box::new(unsettled), disposition));
    }

    pub(super) fn disposed(&mut self, unsettled: Unsettled, disposed: Disposed, now: Instant) {
        self.dispositions -= 1;
        if self.is_stale(&unsettled) {
            return self.schedule.release(&unsettled);
        }
        if let Some(session) = self.session.as_mut().filter(|_| unsettled.is_rescue()) {
            session.rescuing -= 1;
        }
        match disposed {
            Disposed::Settle(settlement) => {
                self.settle(&unsettled, settlement);
                if let Some(session) = self.session.as_mut().filter(|_| unsettled.convicted) {
                    session.parked_killers.push(unsettled.fingerprint());
                }
            }
            Disposed::Failed(fault) => self.fail(unsettled, fault, now),
            Disposed::Hold(wait) => self.retry_after(unsettled, wait, now),
            // It keeps its key, so that nothing overtakes it before the close returns it.
            Disposed::Interrupted => self.stop.iter_mut().for_each(|stop| stop.leave_buffer()),
        }
    }

    pub(super) fn settle(&mut self, unsettled: &Unsettled, settlement: Settlement) {
        self.schedule.release(unsettled);
        self.finish(unsettled.receipt, settlement);
    }

    pub(super) fn finish(&mut self, receipt: Option<Receipt>, settlement: Settlement) {
        if let (Some(session), Some(receipt)) = (&mut self.session, receipt) {
            self.finished += u64::from(session.acks.finish(receipt.tag, settlement));
        }
    }

    /// Whether its channel is gone, so that the broker has taken it back.
    fn is_stale(&self, unsettled: &Unsettled) -> bool {
        let channel = self.session.as_ref().map(|session| session.number);
        unsettled.receipt.is_some_and(|receipt| Some(receipt.channel) != channel)
    }
}
