//! How a worker gets from running to closed.

use std::time::Duration;

use tokio::time::Instant;

use super::AsyncProcessingConsumer;
use crate::{Error, consumer::blocking_queue_consumer::BlockingQueueConsumer};

/// How long a worker starts calls for the sake of order, after it was told to retire.
const EMPTYING_LIMIT: Duration = Duration::from_secs(3);

/// The steps from running to closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Course {
    Running,
    /// Returning what it holds would break order, so until this instant it handles that, and
    /// withholds the acks that would bring more.
    Emptying(Instant),
    /// It has cancelled its consumer, and handles the deliveries that it has.
    Draining,
    /// It calls the batches that it is gathering, full or not, in the slots that are free.
    Flushing,
    /// It waits for its calls and errands.
    Finishing,
    /// The queue has its acks. Only a delivery that has to be parked at once is still dealt with.
    CaughtUp,
}

impl AsyncProcessingConsumer {
    /// Until when the next step waits for deliveries that may be on their way.
    pub(crate) fn awaits_deliveries(
        &self,
        consumer: &BlockingQueueConsumer,
        now: Instant,
    ) -> Option<Instant> {
        matches!(self.course, Course::Emptying(_) | Course::CaughtUp)
            .then(|| consumer.expects_deliveries(now))?
    }

    /// Takes the next step, if it can, and returns whether it did.
    pub(crate) async fn wind_down(
        &mut self,
        consumer: &mut BlockingQueueConsumer,
        now: Instant,
    ) -> Result<bool, Error> {
        let pipeline = &self.feed.core.pipeline;
        let finish_buffered =
            pipeline.settings.finish_buffered && self.feed.stopping.is_cancelled();
        let drained =
            self.schedule.is_empty() && consumer.longest_wait(now).is_none() && self.is_quiet();
        let waiting = !finish_buffered && self.schedule.next_retry().is_some();
        let stuck = waiting || self.status.is_stalled() || self.feed.core.circuit_open();
        self.course = match self.course {
            Course::Running if finish_buffered => Course::Draining,
            Course::Running
                if pipeline.is_ordered()
                    && !stuck
                    && consumer.closing_would_reorder(self.window.most()) =>
            {
                Course::Emptying(now + EMPTYING_LIMIT)
            }
            Course::Running if pipeline.shape.batched => Course::Flushing,
            Course::Emptying(_) if drained && consumer.expects_deliveries(now).is_none() => {
                Course::Draining
            }
            Course::Emptying(until) if stuck || now >= until => Course::Finishing,
            Course::Draining if drained || stuck => Course::Finishing,
            Course::Running => Course::Finishing,
            Course::Finishing if self.is_quiet() => Course::CaughtUp,
            _ => return Ok(false),
        };
        consumer.withhold_acks(matches!(self.course, Course::Emptying(_)));
        match self.course {
            Course::Draining => consumer.unsubscribe().await?,
            Course::CaughtUp => {
                // What arrives from here on was never ours.
                self.show_held(consumer);
                self.show_calls();
                consumer.catch_up().await?;
            }
            _ => {}
        }
        Ok(true)
    }
}
