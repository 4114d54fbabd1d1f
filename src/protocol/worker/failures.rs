//! What follows a failure: the circuit breaker has its say, and then the retry policy.

use std::time::Duration;

use tokio::time::Instant;

use super::Worker;
use crate::{
    listener::{AckMode, Action, Fault},
    protocol::{Disposition, Notice, Settlement, Unsettled},
    retry::{Decision, Left, Situation, Verdict, copy},
    util::after,
};

/// Waits for something that is down, before the worker counts as stalled. They take about a second.
const WAITS_BEFORE_STALL: u32 = 4;
/// One call that takes this long to find it down is enough.
const SLOW_REFUSAL: Duration = Duration::from_secs(2);
/// A listener that is throttled for no time at all must not spin.
const SHORTEST_THROTTLE: Duration = Duration::from_millis(50);
/// A retry that holds up its queue for longer than this is reported.
const LONG_WAIT: Duration = Duration::from_secs(5);

impl Worker {
    pub(super) fn fail(&mut self, mut unsettled: Unsettled, fault: Fault, now: Instant) {
        let Fault { mut action, text } = fault;
        let unacked = unsettled.receipt.is_some();
        if action.is_retryable() && unacked && unsettled.delivery.is_cancelled() {
            // The stop may be why it failed.
            return self.keep_until_closed(unsettled, now);
        }
        match self.judge(&mut unsettled, action, &text, now) {
            Verdict::Excused if unacked => {
                self.meters.held.increment(1);
                unsettled.progress.attempts = unsettled.progress.attempts.saturating_add(1);
                let wait =
                    if let Action::RetryAfter(wait) = action { wait } else { Duration::ZERO };
                return self.retry_after(unsettled, wait, now);
            }
            Verdict::GivenUp => action = Action::SkipInProcess,
            _ => {}
        }
        let session = self.session.as_ref();
        let situation = Situation {
            queue: &self.queue,
            requeues_left: session.map_or(0, |open| open.limit.requeues_left(&unsettled.delivery)),
            keyed: self.rules.key.is_some(),
            ordered: self.rules.keeps_order(session.and_then(|open| open.facts.single_active)),
            fragment: unsettled.fragment,
            acked: self.rules.ack_mode == AckMode::OnReceipt && !unacked,
            circled: copy::laps(unsettled.delivery.headers(), self.queue.name()) > 0,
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

    /// Takes in what a call has found out about the listener's dependency. A throttle holds even if
    /// the message has gone with its channel.
    pub(super) fn heed(&mut self, unsettled: &mut Unsettled, took: Duration, now: Instant) {
        let Err(fault) = &unsettled.outcome else { return };
        if fault.action == Action::Unavailable && took >= SLOW_REFUSAL {
            let outage = unsettled.failures(now).outage.get_or_insert_default();
            outage.waits = outage.waits.max(WAITS_BEFORE_STALL);
        } else if fault.action == Action::Retry {
            self.admission.gate.breaker(|breaker| breaker.wasted(took));
        } else if let Action::Throttled(wait) = fault.action {
            self.meters.throttled.increment(1);
            self.admission.gate.throttle(after(now, wait.max(SHORTEST_THROTTLE)));
            let what = "the listener is throttled, and the queue's calls wait";
            self.out.report(Notice::Waiting { what, wait, error: fault.text.clone() });
        }
    }

    /// Tells the circuit breaker of a failure that an outage could be behind.
    fn judge(
        &mut self,
        unsettled: &mut Unsettled,
        action: Action,
        error: &str,
        now: Instant,
    ) -> Verdict {
        let (gate, policy) = (&self.admission.gate, &self.rules.retry);
        match action {
            Action::Retry => {}
            // The listener has a plan for this message, until that would park it.
            Action::RetryAfter(_) if !policy.grants_asked_retry(unsettled.progress) => {}
            Action::Permanent | Action::Reject => {
                gate.troubled_breaker(|breaker| breaker.refund_probe(now));
                return Verdict::Counted;
            }
            _ => return Verdict::Counted,
        }
        let (unacked, progress) = (unsettled.receipt.is_some(), unsettled.progress);
        let failures = unsettled.failures(now);
        failures.calls += 1;
        let left = if unacked { policy.left(failures.calls, progress) } else { Left::LastAction };
        let verdict = gate.breaker(|breaker| breaker.failed(failures.since, left, now));
        if gate.circuit_open() {
            self.out.report(Notice::Failing(format!("the circuit breaker is open: {error}")));
        } else if gate.has_outage(now) {
            self.out.report(Notice::Failing(format!("every call is failing, slowly: {error}")));
        }
        verdict.unwrap_or(Verdict::Counted)
    }

    fn follow(
        &mut self,
        decision: Decision,
        mut unsettled: Unsettled,
        error: String,
        now: Instant,
    ) {
        let outage = unsettled.failures.as_mut().and_then(|failures| failures.outage.take());
        match decision {
            Decision::Retry(wait) => {
                self.meters.retried.increment(1);
                if self.schedule.is_serial() && !wait.is_zero() {
                    self.prefetch.record_call(wait);
                    if wait > LONG_WAIT {
                        let what = "the queue waits for the retry of a message, to keep its order";
                        self.out.report(Notice::Waiting { what, wait, error });
                    }
                }
                self.retry_after(unsettled, wait, now);
            }
            Decision::Throttle => self.schedule.retry_at(unsettled, now),
            Decision::Hold => {
                self.meters.held.increment(1);
                let outage = unsettled.failures(now).outage.insert(outage.unwrap_or_default());
                outage.waits = outage.waits.saturating_add(1);
                if outage.waits >= WAITS_BEFORE_STALL {
                    let continuing = self.stalls.keep(&mut outage.stall);
                    self.out.report(Notice::Stalled { cause: error, continuing });
                }
                let due = now + outage.backoff.next_pause();
                self.schedule.retry_at(unsettled, due);
            }
            Decision::Delay(wait) => {
                let asked = !self.rules.retry.delayed.contains(&wait);
                self.dispose(unsettled, Disposition::Delay { wait, error, asked });
            }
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

    pub(super) fn retry_after(&mut self, unsettled: Unsettled, wait: Duration, now: Instant) {
        let jitter = wait.mul_f32(self.rules.jitter * fastrand::f32());
        self.schedule.retry_at(unsettled, after(now, wait.saturating_add(jitter)));
    }

    fn drop_failed(&mut self, unsettled: Unsettled, error: String, settlement: Settlement) {
        self.settle(&unsettled, settlement);
        let (delivery, attempts) = (unsettled.delivery, unsettled.progress.attempts);
        self.out.report(Notice::Dropped { delivery, attempts, error, settlement });
    }
}
