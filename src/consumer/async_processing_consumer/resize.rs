//! How a worker carries out its window's decisions.

use std::time::Duration;

use tokio::time::Instant;

use super::{AsyncProcessingConsumer, Course};
use crate::{
    Error,
    consumer::{
        blocking_queue_consumer::BlockingQueueConsumer,
        prefetch::{Resize, Sight},
    },
};

const LOOK_AGAIN: Duration = Duration::from_millis(50);
/// A buffer is kept for the sake of order only this long, well short of the consumer timeout.
const ORDER_LIMIT: Duration = Duration::from_secs(300);

/// What a resize that cannot happen yet asks of the rest of the loop.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    pub(crate) may_call: bool,
    /// Let acks gather, so that the consumer reaches its limit.
    pub(crate) patient: bool,
    /// Nothing else may wake the loop when the reason for holding calls back ends.
    pub(crate) look_again: Option<Instant>,
}

impl AsyncProcessingConsumer {
    pub(crate) async fn resize(
        &mut self,
        consumer: &mut BlockingQueueConsumer,
        now: Instant,
    ) -> Result<Pace, Error> {
        let mut pace = Pace {
            may_call: !matches!(self.course, Course::Finishing | Course::CaughtUp),
            patient: false,
            look_again: None,
        };
        if self.course != Course::Running {
            if !matches!(self.course, Course::Emptying(_)) {
                consumer.flush(now);
            }
            return Ok(pace);
        }
        consumer.advance_handover(now).await?;
        let circuit_open = self.feed.core.circuit_open();
        let longest_wait = consumer.longest_wait(now).unwrap_or_default();
        let sight = Sight {
            width: consumer.prefetch(),
            trusted: consumer.is_trusted(),
            longest_wait,
            circuit_open,
        };
        let Some(resize) = self.window.plan(sight).filter(|_| consumer.can_resize(now)) else {
            return Ok(pace);
        };

        match (resize, self.feed.core.pipeline.is_ordered()) {
            (Resize::Widen(width), false) => consumer.resize(width).await?,
            (Resize::Narrow(width), false) => {
                consumer.resize(width).await?;
                // What arrived during the change goes back too.
                self.receive(consumer, now)?;
                consumer.hand_back_buffer();
            }
            (Resize::Widen(width), true) if consumer.is_at_limit() => {
                consumer.begin_handover(width).await?;
                consumer.advance_handover(now).await?;
            }
            (Resize::Widen(_), true) => pace.patient = true,
            (Resize::Narrow(_), true)
                if self.calls.len() > 0 || !(self.schedule.is_empty() || circuit_open) => {}
            (Resize::Narrow(_), true)
                if longest_wait < ORDER_LIMIT
                    && consumer.closing_would_reorder(self.window.most()) => {}
            (Resize::Narrow(_), true) if !self.errands.is_empty() => {
                pace.may_call = self.status.is_stalled();
                pace.look_again = Some(now + LOOK_AGAIN);
            }
            (Resize::Narrow(_), true) => {
                self.schedule.clear();
                consumer.reopen(&self.window).await?;
            }
        }
        Ok(pace)
    }
}
