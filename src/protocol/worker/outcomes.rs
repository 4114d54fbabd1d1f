//! The one place where an outcome becomes a retry, a disposition or a settlement.

use std::time::Duration;

use tokio::time::Instant;

use super::{POLL, Worker};
use crate::{
    listener::{self, AckMode, Fault},
    protocol::{
        Action, Call, Disposed, Disposition, Notice, Settlement, Unsettled, delivery_limit::Risk,
        unsettled::Receipt,
    },
    retry::{Decision, Situation, Verdict},
    util::after,
};

/// Waits for something that is down, before the worker counts as stalled. They take about a second.
const WAITS_BEFORE_STALL: u32 = 4;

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
        self.slots.end(id, batch.len(), took);
        self.prefetch.record_call(took);
        self.meters.call_duration.record(took);
        self.end_trial(id, &mut batch[0]);
        for unsettled in batch {
            self.conclude(unsettled, took, now);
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
        unsettled.outage = None;
        self.admission.succeeded();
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

    pub(super) fn fail(&mut self, mut unsettled: Unsettled, fault: Fault, now: Instant) {
        let Fault { mut action, text } = fault;
        let unacked = unsettled.receipt.is_some();
        if action.is_retryable() && unacked && unsettled.delivery.is_cancelled() {
            // The stop may be why it failed.
            return self.keep_until_closed(unsettled, now);
        }
        // A batch is one call, and its items are about to show which of them fail.
        if matches!(action, listener::Action::Retry | listener::Action::RetryAfter(_)) {
            let continuing = self.admission.circuit_open();
            let excuses = unsettled.outage.as_ref().map_or(0, |outage| outage.excuses);
            let verdict = self.admission.failed(excuses, now);
            if verdict != Verdict::Counted {
                let cause = format!("the circuit breaker is open: {text}");
                self.out.report(Notice::Stalled { cause, continuing });
            }
            match verdict {
                Verdict::Excused if unacked => {
                    unsettled.outage.get_or_insert_default().excuses += 1;
                    return self.schedule.retry_at(unsettled, now);
                }
                Verdict::GivenUp => action = listener::Action::SkipInProcess,
                _ => {}
            }
        }
        let limit = self.session.as_ref().map(|session| session.limit);
        let situation = Situation {
            queue: &self.queue,
            requeues_left: limit.map_or(0, |limit| limit.requeues_left(&unsettled.delivery)),
            keep_place: self.rules.key.is_some(),
            fragment: unsettled.fragment,
            acked: self.rules.ack_mode == AckMode::OnReceipt && !unacked,
        };
        let decision = self.rules.retry.decide(action, &mut unsettled.progress, &situation);
        tracing::debug!(
            queue = self.queue.name(),
            message_id = unsettled.delivery.id(),
            error = text,
            ?decision,
            "an attempt failed"
        );
        self.follow(decision, unsettled, text, now);
    }

    fn follow(
        &mut self,
        decision: Decision,
        mut unsettled: Unsettled,
        error: String,
        now: Instant,
    ) {
        let outage = unsettled.outage.take();
        match decision {
            Decision::Retry(wait) => {
                self.meters.retried.increment(1);
                if self.rules.is_serial() && !wait.is_zero() {
                    self.prefetch.record_call(wait);
                }
                let jitter = wait.mul_f32(self.rules.jitter * fastrand::f32());
                self.schedule.retry_at(unsettled, after(now, wait.saturating_add(jitter)));
            }
            Decision::Hold => {
                let outage = unsettled.outage.insert(outage.unwrap_or_default());
                outage.waits = outage.waits.saturating_add(1);
                if outage.waits >= WAITS_BEFORE_STALL {
                    let continuing = self.stalls.keep(&mut outage.stall);
                    self.out.report(Notice::Stalled { cause: error, continuing });
                }
                let due = now + outage.backoff.next_pause();
                self.schedule.retry_at(unsettled, due);
            }
            Decision::Delay(wait) => self.dispose(unsettled, Disposition::Delay { wait, error }),
            Decision::Park(place) => self.dispose(unsettled, Disposition::Park { place, error }),
            Decision::Requeue(pause) => {
                self.meters.requeued.increment(1);
                self.dispose(unsettled, Disposition::Requeue { pause });
            }
            Decision::Reject => {
                self.meters.rejected.increment(1);
                self.drop_failed(unsettled, error, Settlement::Reject);
            }
            Decision::Discard => {
                self.meters.discarded.increment(1);
                self.drop_failed(unsettled, error, Settlement::Ack);
            }
        }
    }

    fn drop_failed(&mut self, unsettled: Unsettled, error: String, settlement: Settlement) {
        self.settle(&unsettled, settlement);
        self.out.report(Notice::Dropped { delivery: unsettled.delivery, error, settlement });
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
            // It keeps its key, so that nothing overtakes it before the close returns it.
            Disposed::Interrupted => self.stop.iter_mut().for_each(|stop| stop.leave_buffer()),
        }
    }

    fn settle(&mut self, unsettled: &Unsettled, settlement: Settlement) {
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
