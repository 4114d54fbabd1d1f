//! The one place where an outcome becomes a retry, an errand or a settlement.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::FutureExt;
use tokio::time::Instant;

use super::{AsyncProcessingConsumer, Course};
use crate::{
    Error,
    consumer::{
        acks::Settlement,
        blocking_queue_consumer::{BlockingQueueConsumer, Receipt, Received},
        calls::Called,
        disposition::{Ending, Errand},
        pipeline::Pipeline,
        unsettled::Task,
    },
    listener::{Action, Fault},
    retry::{Decision, Verdict},
    util::{after, lock},
};

/// `None` between channels.
type Consumer<'a> = Option<&'a mut BlockingQueueConsumer>;

/// After a call that kept the thread this long, the runtime's other tasks get a turn.
const LONG_CALL: Duration = Duration::from_millis(1);
/// Waits for something that is down, before the worker counts as stalled. They take about a second.
const WAITS_BEFORE_STALL: u32 = 4;

impl AsyncProcessingConsumer {
    pub(crate) async fn end_call(&mut self, mut consumer: Consumer<'_>, called: Option<Called>) {
        let Some(Called { job, took }) = called else { return };
        self.window.record(took, job[0].item.delivery.body().len());
        self.feed.meters.call_duration.record(took);
        for task in job {
            self.conclude(consumer.as_deref_mut(), task);
        }
        if took >= LONG_CALL && self.calls.is_inline() {
            tokio::task::yield_now().await;
        } else {
            tokio::task::coop::consume_budget().await;
        }
    }

    fn conclude(&mut self, consumer: Consumer<'_>, mut task: Task) {
        if is_stale(&consumer, &task) {
            tracing::debug!(
                queue = self.feed.queue.name(),
                message_id = task.item.delivery.id(),
                "a call outlived its channel; the message will come again"
            );
            return self.schedule.release(&task);
        }
        let reply = match std::mem::replace(&mut task.item.outcome, Ok(None)) {
            Ok(reply) => reply,
            Err(fault) => return self.fail(consumer, task, *fault),
        };
        task.outage = None;
        self.feed.core.breaker.iter().for_each(|breaker| lock(breaker).succeeded());
        match reply.map(|reply| self.feed.core.pipeline.address(&task.item.delivery, *reply)) {
            None => {
                self.feed.meters.acked.increment(1);
                self.settle(consumer, task, Settlement::Ack);
            }
            Some(Ok((destination, reply))) => {
                self.send(task, Errand::Reply(destination, Box::new(reply)))
            }
            Some(Err(fault)) => self.fail(consumer, task, fault),
        }
    }

    /// Fills the buffer, and parks each delivery that has come back so often that the broker is
    /// about to delete it.
    pub(crate) fn receive(
        &mut self,
        consumer: &mut BlockingQueueConsumer,
        now: Instant,
    ) -> Result<(), Error> {
        while let Some(undeliverable) = consumer.fill(now)? {
            self.park_uncalled(consumer, undeliverable);
        }
        Ok(())
    }

    fn park_uncalled(&mut self, consumer: &mut BlockingQueueConsumer, received: Received) {
        let item = Pipeline::receive(received.inbound, &consumer.source);
        let returns = item.delivery.delivery_count();
        let text = format!(
            "it was delivered {returns} times and never settled; it may be crashing its consumer"
        );
        self.fail(
            Some(consumer),
            Task::new(item, received.receipt, received.arrived, &self.unpacked),
            Fault { action: Action::Undeliverable, text },
        );
    }

    pub(crate) fn fail(
        &mut self,
        consumer: Consumer<'_>,
        mut task: Task,
        Fault { mut action, text }: Fault,
    ) {
        let (feed, now) = (Arc::clone(&self.feed), Instant::now());
        if action.is_retryable() && task.receipt.is_some() && task.item.delivery.is_cancelled() {
            // The stop may be why it failed. It keeps its key, and the close returns it.
            return self.schedule.retry_at(task, after(now, Duration::MAX));
        }
        // A batch is one call, and its items are about to show which of them fail.
        if let Some(breaker) = feed
            .core
            .breaker
            .as_ref()
            .filter(|_| matches!(action, Action::Retry | Action::RetryAfter(_)))
        {
            let was_open = feed.core.circuit_open();
            let verdict =
                lock(breaker).failed(task.outage.as_ref().map_or(0, |outage| outage.excuses), now);
            if verdict != Verdict::Counted {
                feed.report(&format!("the circuit breaker is open: {text}"), was_open);
            }
            match verdict {
                Verdict::Excused if task.receipt.is_some() => {
                    task.outage.get_or_insert_default().excuses += 1;
                    return self.schedule.retry_at(task, now);
                }
                Verdict::GivenUp => action = Action::SkipInProcess,
                _ => {}
            }
        }

        let decision = feed.core.pipeline.decide(&mut task.item, action, &feed.queue);
        tracing::debug!(
            queue = feed.queue.name(),
            message_id = task.item.delivery.id(),
            error = text,
            ?decision,
            "an attempt failed"
        );
        let outage = task.outage.take();
        match decision {
            Decision::Retry(wait) => {
                feed.meters.retried.increment(1);
                if feed.core.pipeline.is_serial() && !wait.is_zero() {
                    self.window.record(wait, 0);
                }
                // The jitter keeps replicas from retrying in step.
                let jitter = (wait / 10).mul_f32(fastrand::f32());
                self.schedule.retry_at(task, after(now, wait.saturating_add(jitter)));
            }
            Decision::Hold => {
                let outage = task.outage.insert(outage.unwrap_or_default());
                outage.waits = outage.waits.saturating_add(1);
                if outage.waits >= WAITS_BEFORE_STALL {
                    self.status.stall(&mut outage.stall, &text);
                }
                let due = now + outage.backoff.next_pause();
                self.schedule.retry_at(task, due);
            }
            Decision::Delay(delay) => self.send(task, Errand::Delay(delay, text)),
            Decision::Park(place) => self.send(task, Errand::Park(place, text)),
            Decision::Requeue(pause) => {
                feed.meters.requeued.increment(1);
                self.send(task, Errand::Requeue(pause));
            }
            Decision::Reject => {
                feed.meters.rejected.increment(1);
                feed.log_failure(&task.item.delivery, &text, "rejected");
                self.settle(consumer, task, Settlement::Reject);
            }
            Decision::Discard => {
                feed.meters.discarded.increment(1);
                feed.log_failure(&task.item.delivery, &text, "discarded");
                self.settle(consumer, task, Settlement::Ack);
            }
        }
    }

    fn send(&mut self, task: Task, errand: Errand) {
        self.errands.push(Arc::clone(&self.runner).run(errand, task).boxed());
    }

    pub(crate) fn end_errand(&mut self, consumer: Consumer<'_>, task: Task, ending: Ending) {
        match ending {
            _ if is_stale(&consumer, &task) => self.schedule.release(&task),
            Ok(Some(settlement)) => self.settle(consumer, task, settlement),
            // It keeps its key, so that nothing overtakes it before the close returns it.
            Ok(None) => {
                self.course = if matches!(self.course, Course::Draining | Course::Emptying(_)) {
                    Course::Finishing
                } else {
                    self.course
                }
            }
            Err(fault) => self.fail(consumer, task, fault),
        }
    }

    fn settle(&mut self, consumer: Consumer<'_>, task: Task, settlement: Settlement) {
        self.schedule.release(&task);
        if let Some(consumer) = consumer {
            self.note_settled(consumer, task.receipt, settlement);
        }
    }

    pub(crate) fn note_settled(
        &self,
        consumer: &mut BlockingQueueConsumer,
        receipt: Option<Receipt>,
        settlement: Settlement,
    ) {
        if receipt.is_some_and(|receipt| consumer.settle(receipt, settlement)) {
            self.status.finished.fetch_add(1, Relaxed);
            self.status.active.store(true, Relaxed);
        }
    }
}

/// Whether the task's channel is gone, so that the broker has taken its delivery back.
fn is_stale(consumer: &Consumer<'_>, task: &Task) -> bool {
    task.receipt
        .is_some_and(|receipt| !consumer.as_ref().is_some_and(|consumer| consumer.honours(receipt)))
}
