//! How a worker picks what to call next.

use std::time::Duration;

use tokio::time::Instant;

use super::{AsyncProcessingConsumer, Course};
use crate::{
    consumer::{
        acks::Settlement,
        blocking_queue_consumer::{BlockingQueueConsumer, Received},
        calls::Job,
        unsettled::Task,
    },
    listener::AckMode,
    util::{after, lock},
};

/// How often a worker looks whether another one's probe has closed the circuit.
const CIRCUIT_POLL: Duration = Duration::from_millis(50);

impl AsyncProcessingConsumer {
    /// Fills the free slots. Returns when to look again, if the clock alone could change the
    /// answer.
    pub(crate) fn start_calls(
        &mut self,
        consumer: &mut BlockingQueueConsumer,
        now: Instant,
    ) -> Option<Instant> {
        let size = self.feed.core.pipeline.call_size();
        while self.calls.has_free_slot() {
            let next_retry = self.schedule.next_retry();
            let retry = next_retry.is_some_and(|due| due <= now) && self.course != Course::Flushing;
            if !retry {
                if self.schedule.is_blocked() {
                    return next_retry;
                }
                while self.schedule.ready().len() < size
                    && self.has_room()
                    && let Some(received) = consumer.next_message()
                {
                    self.admit(consumer, received);
                }
                let Some(first) = self.schedule.ready().front() else { return next_retry };
                // A batch that cannot fill up does not wait.
                let can_grow = self.course == Course::Running
                    && usize::from(consumer.prefetch()) >= size
                    && self.has_room();
                if self.schedule.ready().len() < size && can_grow {
                    let due = after(first.arrived, self.feed.settings().batch_wait);
                    if due > now {
                        return Some(next_retry.map_or(due, |retry| retry.min(due)));
                    }
                }
            }
            if self.feed.core.breaker.as_ref().is_some_and(|breaker| !lock(breaker).admit(now)) {
                return Some(now + CIRCUIT_POLL);
            }
            let job = if retry {
                self.schedule.take_retry().into_iter().collect()
            } else {
                self.schedule.take_ready(size).collect()
            };
            self.start_call(consumer, job, now);
        }
        None
    }

    fn has_room(&self) -> bool {
        self.unpacked.bytes() <= self.feed.settings().max_decompressed_size
    }

    fn admit(
        &mut self,
        consumer: &mut BlockingQueueConsumer,
        Received { inbound, receipt, arrived }: Received,
    ) {
        let items = self.feed.core.pipeline.unpack(inbound, &consumer.source);
        if items.len() > 1 {
            consumer.split(receipt, items.len());
        }
        for mut item in items {
            let outcome = std::mem::replace(&mut item.outcome, Ok(None));
            let task = Task::new(item, receipt, arrived, &self.unpacked);
            match outcome {
                Ok(_) => self.schedule.push(task),
                Err(fault) => self.fail(Some(consumer), task, *fault),
            }
        }
    }

    fn start_call(&mut self, consumer: &mut BlockingQueueConsumer, mut job: Job, now: Instant) {
        if self.feed.settings().ack_mode == AckMode::OnReceipt {
            for task in &mut job {
                self.note_settled(consumer, task.receipt.take(), Settlement::Ack);
            }
            consumer.flush(now);
        } else if job[0].item.delivery.delivery_count() > 0 {
            // It may have killed a process before, so let what has finished be safe.
            consumer.flush_unless_held(now);
        }
        self.calls.start(job, now);
    }
}
