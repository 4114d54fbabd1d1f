//! Picks what to call next.

use std::time::Duration;

use tokio::time::Instant;

use super::{POLL, Worker};
use crate::{
    listener::AckMode,
    protocol::{
        Action, Call, Settlement, Unsettled,
        delivery_limit::may_have_inherited,
        suspects::{Care, Purpose, TIMEOUTS, Trial},
    },
    retry::Attempt,
    util::after,
};

/// How soon a worker that is held back sees a circuit that another has closed, or a new rate.
const GATE_POLL: Duration = Duration::from_millis(100);

impl Worker {
    /// Fills the free slots. Returns whether one is left for want of a delivery.
    pub(super) fn start_calls(&mut self, now: Instant) -> bool {
        self.advance_trials(now);
        while self.free_slots() > 0 {
            let due = self.schedule.next_retry().is_some_and(|due| self.out.is_due(due, now))
                && self.stop.as_ref().is_none_or(|stop| stop.finishes_buffer());
            let probing = self.admission.gate.circuit_open();
            // A message that has not failed yet is the better probe, so it goes ahead of a retry.
            let wants_untried = !self.schedule.is_blocked() && (probing || !due);
            if wants_untried {
                self.fill(now);
            }
            if self.free_slots() == 0 {
                return false;
            }
            let untried = wants_untried.then(|| self.ready_batch(probing, now)).flatten();
            let next =
                untried.map(|size| (Attempt::First, size)).or(due.then_some((Attempt::Retry, 1)));
            let Some((size, care)) =
                next.and_then(|(attempt, size)| Some((size, self.admit(attempt, size, now)?)))
            else {
                let waiting = self.session.as_ref().is_some_and(|open| open.has_waiting());
                return wants_untried && untried.is_none() && !waiting;
            };
            let mut batch = self.batches.pop().unwrap_or_else(|| Vec::with_capacity(1));
            if untried.is_none() {
                self.take_retries(care, &mut batch);
            } else {
                batch.extend(self.schedule.take_ready(if care == Care::None { size } else { 1 }));
            }
            if care == Care::Marked {
                self.begin_trial(batch.remove(0), Purpose::Call);
            } else {
                let id = self.ids.next();
                self.start_call(Call { id, batch }, now);
            }
        }
        false
    }

    fn take_retries(&mut self, care: Care, batch: &mut Vec<Unsettled>) {
        let together = |one: &&Unsettled| one.batched && self.care(one) == Some(Care::None);
        let size =
            self.schedule.retries().take(self.rules.call_size()).take_while(together).count();
        batch.extend(self.schedule.take_retries(if care == Care::None { size.max(1) } else { 1 }));
    }

    /// If the next such call may start, the care that it needs.
    fn admit(&mut self, attempt: Attempt, size: usize, now: Instant) -> Option<Care> {
        let care = self.care_of_next(attempt, size).filter(|care| match care {
            Care::Marked => self.trials.len() < Trial::MOST,
            Care::Singly => self.slots.is_idle(),
            Care::None => true,
        })?;
        if self.admission.share.as_mut().is_some_and(|share| !share.take()) {
            return None;
        }
        // With acks on receipt each failed probe costs its message, so they go as rarely as retries.
        let attempt =
            if self.rules.ack_mode == AckMode::OnReceipt { Attempt::Retry } else { attempt };
        let admitted =
            if self.join(now) { self.admission.admit(attempt, now) } else { Err(now + POLL) };
        match admitted {
            Ok(()) => self.prefetch.set_pace(self.admission.pace()),
            Err(due) => self.out.wake(due.min(now + GATE_POLL)),
        }
        admitted.is_ok().then_some(care)
    }

    /// Unpacks deliveries from the buffer until there are enough for a call.
    fn fill(&mut self, now: Instant) {
        while self.schedule.ready().len() < self.rules.call_size()
            && !self.trials.iter().any(|trial| trial.purpose == Purpose::Unpack)
            && let Some(care) =
                self.session.as_ref().and_then(|open| self.care(open.buffer.peek()?))
            && let Some(session) = &mut self.session
            && let Some(mut next) = session.take(false, &self.admission, &mut self.out, now)
        {
            let own_returns = next.returns > 0 && !may_have_inherited(&next.delivery);
            if session.watch.blames(if own_returns { next.returns } else { 0 }) {
                let text = format!(
                    "it has been returned {} times and never settled; it may be crashing its \
                     consumer, or it may be healthy",
                    next.returns
                );
                next.restore();
                self.set_aside(next, text, now);
            } else if care == Care::Marked && (self.rules.users_key || next.delivery.may_expand()) {
                self.begin_trial(next, Purpose::Unpack);
            } else {
                self.unpack(next, now);
            }
        }
    }

    pub(super) fn unpack(&mut self, mut unsettled: Unsettled, now: Instant) {
        let parts = unsettled.unpack(&self.rules, &self.admission);
        if parts.is_empty() {
            return self.line_up(unsettled, now);
        }
        if let (Some(session), Some(receipt)) = (&mut self.session, unsettled.receipt) {
            session.acks.split(receipt.tag, parts.len());
        }
        drop(unsettled);
        parts.into_iter().for_each(|part| self.line_up(part, now));
    }

    fn line_up(&mut self, mut part: Unsettled, now: Instant) {
        part.find_key(&self.rules);
        if part.delivery.redelivered() && self.timeouts.convicts(|| part.fingerprint()) {
            let text = "its call outlasted the broker's consumer timeout";
            self.set_aside(part, format!("{text} {TIMEOUTS} times"), now);
        } else if let Err(fault) = part.take_outcome() {
            self.fail(part, *fault, now);
        } else {
            self.schedule.push(part);
        }
    }

    /// How many of the ready deliveries make the next call, unless it should wait for more.
    fn ready_batch(&mut self, probing: bool, now: Instant) -> Option<usize> {
        let (session, ready) = (self.session.as_ref()?, self.schedule.ready());
        let (first, Some((size, wait))) = (ready.front()?, self.rules.batch.filter(|_| !probing))
        else {
            return Some(1);
        };
        // A batch that cannot fill up does not wait: not for the budget, nor for a prefetch of 1.
        let consumer = session.subscription.consumer();
        let can_grow = self.stop.is_none()
            && !session.has_waiting()
            && consumer.is_some_and(|consumer| {
                usize::from(consumer.prefetch) >= size || session.will_widen(size)
            });
        let counting = session.buffer.peek().is_some_and(|next| self.care(next).is_none());
        let waits = session.is_loading()
            || counting
            || (can_grow && !self.out.is_due(after(first.arrived, wait), now));
        (ready.len() >= size || !waits).then_some(size)
    }

    /// The most care that a delivery in the next call needs, once that is known.
    fn care_of_next(&self, attempt: Attempt, size: usize) -> Option<Care> {
        if attempt == Attempt::Retry {
            return self.care(self.schedule.retries().next()?);
        }
        let mut next = self.schedule.ready().iter().take(size);
        next.try_fold(Care::None, |most, one| Some(most.max(self.care(one)?)))
    }

    pub(super) fn start_call(&mut self, mut call: Call, now: Instant) {
        let on_receipt = self.rules.ack_mode == AckMode::OnReceipt;
        if on_receipt {
            for unsettled in &mut call.batch {
                self.finish(unsettled.receipt.take(), Settlement::Ack);
            }
        }
        // A returned message may have killed a process before, so let what has finished be safe.
        if let Some(session) = &mut self.session
            && (on_receipt
                || (call.batch[0].delivery.redelivered()
                    && (call.batch[0].returns > 0 || session.watch.crashes() > 0)
                    && !session.subscription.is_withholding()))
        {
            session.flush(&mut self.out, now);
        }
        self.slots.start(call.id, call.batch.len(), now);
        self.out.push(Action::Call(call));
    }
}
