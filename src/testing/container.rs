//! A container that needs no broker, and its reports.

use std::{fmt, sync::Arc, time::Duration};

use super::{Sent, TestBroker, delivery::QUEUE, run::Run};
use crate::{
    ContainerBuilder, Error, HasListener, Message, Queue, consumer::Pipeline, protocol::Rules,
};

/// How a message ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// The listener succeeded.
    Acked,
    /// A copy would be parked.
    Parked,
    /// It would be left to the queue's dead-lettering.
    Rejected,
    /// It would go back to its queue.
    Requeued,
    /// It would be acked and forgotten.
    Discarded,
    /// It was still held after ten minutes of
    /// [`Failure::unavailable`](crate::Failure::unavailable) or
    /// [`Failure::throttled`](crate::Failure::throttled).
    Waiting,
}

/// What happened to one message.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// How it ended.
    pub fate: Fate,
    /// The calls that it was in, delayed retries included.
    pub attempts: u32,
    /// The last failure, unless it was acked.
    pub error: Option<String>,
    /// The copy that would be parked.
    pub parked: Option<Message>,
    /// The reply that would be sent.
    pub reply: Option<Message>,
    /// The time from its first call to its end, with the waits that were skipped.
    pub elapsed: Duration,
}

/// Runs a listener through the real decoding, middleware and retry policy, with no broker. The waits
/// between attempts take no time. Only for something [unavailable](crate::Failure::unavailable) does
/// it really wait, for up to 30 s, unless tokio's clock is paused.
///
/// It takes messages one after another, so it shows nothing of concurrency, prefetch, the circuit
/// breaker or the rate limit.
pub struct TestContainer {
    pub(super) rules: Arc<Rules>,
    pub(super) pipeline: Pipeline,
    pub(super) queue: Queue,
    pub(super) broker: TestBroker,
}

impl TestContainer {
    /// Takes over a builder. Messages come from its first queue, or from one named `test`.
    ///
    /// # Errors
    /// If a real container would refuse the settings.
    pub fn new(builder: ContainerBuilder<HasListener>) -> Result<Self, Error> {
        let blueprint = builder.check()?;
        let queue = blueprint.queues.into_iter().next().unwrap_or_else(|| QUEUE.into());
        let batch = blueprint.rules.batch.map(|(size, _)| (size, Duration::ZERO));
        let rules = Rules { in_flight: 1, batch, expedite: false, jitter: 0.0, ..blueprint.rules };
        let broker = TestBroker::in_place_of(blueprint.broker);
        Ok(Self { rules: Arc::new(rules), pipeline: blueprint.pipeline, queue, broker })
    }

    /// What the listener has sent with a publisher, as [`TestBroker::take_sent`] gives it. What it has
    /// written to an outbox is in the database; see `pending`.
    pub fn take_sent(&self) -> Vec<Sent> {
        self.broker.take_sent()
    }

    /// Delivers a message as if a publisher had sent it, to its
    /// [destination](Message::with_destination) if it has one. For a Spring batch, use
    /// [`deliver_all`](Self::deliver_all).
    ///
    /// # Panics
    /// If an inbox times out because tokio's clock is paused. A database needs the normal clock.
    pub async fn deliver(&self, message: impl Into<Message>) -> Report {
        self.deliver_all([message.into()]).await.swap_remove(0)
    }

    /// Delivers messages in order, in batches if the listener takes batches. There is a report for
    /// each message, or for each fragment of a Spring batch.
    pub async fn deliver_all(&self, messages: impl IntoIterator<Item = Message>) -> Vec<Report> {
        let mut run = Run::new(self);
        for (index, mut message) in messages.into_iter().enumerate() {
            message.stamp();
            run.deliver(index, message);
        }
        run.finish().await
    }
}

impl fmt::Debug for TestContainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestContainer").field("queue", &self.queue.name()).finish_non_exhaustive()
    }
}
