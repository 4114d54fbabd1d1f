//! Runs a listener through the real decoding, middleware and retry policy, with no broker.
//!
//! Waits between attempts are real sleeps, so pause tokio's clock and they take no time.
//!
//! ```
//! use rabbit_listener::{Failure, Message, testing::{self, Fate, TestContainer}};
//!
//! async fn charge(card: String) -> Result<(), Failure> {
//!     Err(Failure::retry(format!("the bank did not answer for {card}")))
//! }
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), rabbit_listener::Error> {
//! // In a #[tokio::test(start_paused = true)]:
//! let container = TestContainer::new(testing::builder().queue("payments").handler(charge))?;
//! let report = container.deliver(Message::text("visa")).await;
//! assert_eq!((report.fate, report.attempts), (Fate::Parked, 4));
//! assert_eq!(report.error.unwrap(), "the bank did not answer for visa");
//! # Ok(()) }
//! ```

use std::{fmt, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    AckMode, Broker, BrokerSettings, ContainerBuilder, Destination, Error, HasListener,
    ListenerContainer, Message, Queue,
    amqp::{Envelope, Inbound},
    consumer::pipeline::{Item, Pipeline},
    listener::Source,
    retry::Decision,
    util::Backoff,
};

/// How long a message is held for something that is unavailable, before it is reported as waiting.
const PATIENCE: Duration = Duration::from_secs(600);

/// A builder that needs no broker. Give it to the code that configures the real one, and then to
/// [`TestContainer::new`]. It cannot be started.
pub fn builder() -> ContainerBuilder {
    let broker =
        Broker::unconnected(BrokerSettings::default()).expect("the default settings are valid");
    broker.0.closing.cancel();
    ListenerContainer::builder(&broker)
}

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
    /// [`Failure::unavailable`](crate::Failure::unavailable).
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
    /// The time from its first call to its end, on tokio's clock.
    pub elapsed: Duration,
}

/// A container with no broker and no workers. It takes messages one after another, so it shows
/// nothing of concurrency, prefetch or the circuit breaker.
pub struct TestContainer {
    pipeline: Pipeline,
    queue: Queue,
    source: Arc<Source>,
}

impl TestContainer {
    /// Takes over a builder. Messages come from its first queue, or from one named `test`.
    ///
    /// # Errors
    /// If a real container would refuse the settings.
    pub fn new(builder: ContainerBuilder<HasListener>) -> Result<Self, Error> {
        let blueprint = builder.check()?;
        let queue = blueprint.queues.into_iter().next().unwrap_or_else(|| "test".into());
        let source = Arc::new(Source {
            queue: queue.name().to_owned(),
            cancelled: CancellationToken::new(),
            lost: CancellationToken::new(),
            manual_ack: blueprint.pipeline.settings.ack_mode == AckMode::Manual,
        });
        Ok(Self { pipeline: blueprint.pipeline, queue, source })
    }

    /// Delivers a message as if a publisher had sent it, to its
    /// [destination](Message::with_destination) if it has one. For a Spring batch, use
    /// [`deliver_all`](Self::deliver_all).
    pub async fn deliver(&self, message: Message) -> Report {
        self.deliver_all([message]).await.swap_remove(0)
    }

    /// Delivers messages in order, in batches if the listener takes batches. There is a report for
    /// each message, or for each fragment of a Spring batch.
    pub async fn deliver_all(&self, messages: impl IntoIterator<Item = Message>) -> Vec<Report> {
        let mut items: Vec<_> =
            messages.into_iter().flat_map(|message| self.unpack(message)).collect();
        let mut reports = Vec::new();
        for batch in items.chunks_mut(self.pipeline.call_size()) {
            let (began, calls) = (
                Instant::now(),
                batch.iter().map(|item| item.outcome.is_ok().into()).collect::<Vec<u32>>(),
            );
            let mut callable: Vec<_> =
                batch.iter_mut().filter(|item| item.outcome.is_ok()).collect();
            if !callable.is_empty() {
                self.pipeline.call(&mut callable).await;
            }
            for (item, calls) in batch.iter_mut().zip(calls) {
                reports.push(self.see_through(item, calls, began).await);
            }
        }
        reports
    }

    fn unpack(&self, mut message: Message) -> impl Iterator<Item = Item> + use<> {
        message.stamp();
        let destination = message
            .destination
            .take()
            .map_or_else(|| Destination::queue(self.queue.name()), |own| *own);
        let envelope = Envelope { tag: 0, consumer: 0, redelivered: false, destination };
        self.pipeline.unpack(Box::new(Inbound::new(envelope, message)), &self.source).into_iter()
    }

    async fn see_through(&self, item: &mut Item, mut attempts: u32, began: Instant) -> Report {
        let mut backoff = Backoff::default();
        loop {
            let report = |fate, error| Report {
                fate,
                attempts,
                error,
                parked: None,
                reply: None,
                elapsed: began.elapsed(),
            };
            let outcome = std::mem::replace(&mut item.outcome, Ok(None)).map_err(|fault| *fault);
            let addressed = outcome.and_then(|reply| {
                reply.map(|reply| self.pipeline.address(&item.delivery, *reply)).transpose()
            });
            let fault = match addressed {
                Ok(reply) => {
                    return Report {
                        reply: reply.map(|(_, reply)| reply),
                        ..report(Fate::Acked, None)
                    };
                }
                Err(fault) => fault,
            };
            let failed = |fate| report(fate, Some(fault.text.clone()));
            match self.pipeline.decide(item, fault.action, &self.queue) {
                Decision::Retry(wait) | Decision::Delay(wait) => sleep(wait).await,
                Decision::Hold if began.elapsed() < PATIENCE => backoff.pause().await,
                Decision::Hold => return failed(Fate::Waiting),
                Decision::Park(_) => {
                    return Report { parked: Some(item.copy(&fault.text)), ..failed(Fate::Parked) };
                }
                Decision::Requeue(_) => return failed(Fate::Requeued),
                Decision::Reject => return failed(Fate::Rejected),
                Decision::Discard => return failed(Fate::Discarded),
            }
            self.pipeline.call(std::slice::from_mut(item)).await;
            attempts += 1;
        }
    }
}

impl fmt::Debug for TestContainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestContainer").field("queue", &self.queue.name()).finish_non_exhaustive()
    }
}
