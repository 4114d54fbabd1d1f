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

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::{
    AckMode, Broker, BrokerSettings, ContainerBuilder, Delivery, Destination, Error, HasListener,
    HeaderValue, Headers, ListenerContainer, Message, Queue,
    amqp::{Budget, Envelope, Inbound},
    consumer::Pipeline,
    listener::{
        Action::{Throttled, Unavailable},
        Source,
    },
    message::{FRAGMENT, carried::DEATH},
    protocol::{
        Action, Admission, Call, ChannelFacts, Disposed, Disposition, Event, Gate, Notice, Reply,
        Rules, Settlement, Stalls, Unsettled, UsualCall, Worker,
    },
    retry::queues,
    telemetry::QueueMeters,
    topology::QueueFacts,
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
    /// The time from its first call to its end, on tokio's clock.
    pub elapsed: Duration,
}

/// A container with no broker and no workers. It takes messages one after another, so it shows
/// nothing of concurrency, prefetch, the circuit breaker or the rate limit.
pub struct TestContainer {
    rules: Arc<Rules>,
    pipeline: Pipeline,
    queue: Queue,
}

impl TestContainer {
    /// Takes over a builder. Messages come from its first queue, or from one named `test`.
    ///
    /// # Errors
    /// If a real container would refuse the settings.
    pub fn new(builder: ContainerBuilder<HasListener>) -> Result<Self, Error> {
        let blueprint = builder.check()?;
        let queue = blueprint.queues.into_iter().next().unwrap_or_else(|| "test".into());
        let batch = blueprint.rules.batch.map(|(size, _)| (size, Duration::ZERO));
        let rules = Rules { in_flight: 1, batch, expedite: false, jitter: 0.0, ..blueprint.rules };
        Ok(Self { rules: Arc::new(rules), pipeline: blueprint.pipeline, queue })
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
        let mut run = Run::new(self);
        for (index, mut message) in messages.into_iter().enumerate() {
            message.stamp();
            run.deliver(index, message);
        }
        run.finish().await;
        run.reports.into_values().map(|(_, report)| report).collect()
    }
}

/// Plays the broker for a worker's real state machine.
struct Run<'a> {
    container: &'a TestContainer,
    worker: Worker,
    /// For each delivery tag, from 1, which of the messages it is.
    messages: Vec<usize>,
    /// By message and fragment, each with when it was first seen.
    reports: BTreeMap<(usize, i64), (Instant, Report)>,
}

impl<'a> Run<'a> {
    fn new(container: &'a TestContainer) -> Self {
        let TestContainer { rules, queue, .. } = container;
        let unlimited = || Budget::new(usize::MAX);
        let admission =
            Admission::new(Gate::new(None), None, unlimited(), unlimited(), Arc::default());
        let meters = QueueMeters::unrecorded();
        let mut worker = Worker::new(
            Arc::clone(rules),
            queue.clone(),
            meters,
            admission,
            Stalls::default(),
            UsualCall::default(),
        );
        let source = Arc::new(Source {
            queue: queue.name().to_owned(),
            cancelled: CancellationToken::new(),
            lost: CancellationToken::new(),
            manual_ack: rules.ack_mode == AckMode::Manual,
        });
        let queue = QueueFacts { single_active: Some(true), ..QueueFacts::default() };
        worker
            .handle(Event::Opened(ChannelFacts { source, queue, version: (4, 0) }), Instant::now());
        Self { container, worker, messages: Vec::new(), reports: BTreeMap::new() }
    }

    fn deliver(&mut self, index: usize, mut message: Message) {
        self.messages.push(index);
        message.mark_received();
        let own = message.destination.take();
        let destination =
            own.map_or_else(|| Destination::queue(self.container.queue.name()), |own| *own);
        let tag = self.messages.len() as u64;
        let envelope = Envelope { tag, consumer: 1, redelivered: false, destination };
        self.worker.deliver(Box::new(Inbound::new(envelope, message)), Instant::now());
    }

    async fn finish(&mut self) {
        loop {
            let wake_at = self.worker.advance(Instant::now());
            let mut events = Vec::new();
            while let Some(action) = self.worker.next_action() {
                events.extend(self.carry_out(action).await);
            }
            match wake_at.filter(|_| self.worker.workload().held > 0) {
                _ if !events.is_empty() => {}
                Some(time) => sleep_until(time).await,
                None => return,
            }
            events.into_iter().for_each(|event| self.worker.handle(event, Instant::now()));
        }
    }

    async fn carry_out(&mut self, action: Action) -> Option<Event> {
        match action {
            Action::Call(call) => return Some(self.call(call).await),
            Action::Dispose(unsettled, disposition) => {
                self.dispose(&unsettled, disposition).await;
                return Some(Event::Disposed(unsettled, Disposed::Settle(Settlement::Ack)));
            }
            Action::Request(_) => return Some(Event::Replied(Reply::Done)),
            Action::Report(Notice::Dropped { delivery, error, settlement, .. }) => {
                let fate =
                    if settlement == Settlement::Ack { Fate::Discarded } else { Fate::Rejected };
                self.record(&delivery, |report| report.end(fate, error));
            }
            _ => {}
        }
        None
    }

    async fn call(&mut self, mut call: Call) -> Event {
        let began = Instant::now();
        call.batch.iter().for_each(|one| self.record(&one.delivery, |report| report.attempts += 1));
        self.container.pipeline.call(&mut call.batch).await;
        for Unsettled { delivery, outcome, .. } in &mut call.batch {
            self.record(delivery, |report| {
                report.error = outcome.as_ref().err().map(|fault| fault.text.clone());
                if let Err(fault) = outcome
                    && matches!(fault.action, Unavailable | Throttled(_))
                    && report.elapsed >= PATIENCE
                {
                    // The worker would hold it for ever, and never come to the next.
                    (report.fate, *outcome) = (Fate::Waiting, Ok(None));
                }
            });
        }
        Event::CallEnded { call, took: began.elapsed(), frees_slot: true }
    }

    async fn dispose(&mut self, unsettled: &Unsettled, disposition: Disposition) {
        let delivery = &unsettled.delivery;
        match disposition {
            Disposition::Reply(_, reply) => {
                self.record(delivery, |report| report.reply = Some(*reply))
            }
            Disposition::Park { error, .. } => self.record(delivery, |report| {
                report.parked = Some(unsettled.copy(&error));
                report.end(Fate::Parked, error);
            }),
            Disposition::Delay { wait, error, .. } => {
                sleep(wait).await;
                let queue = queues::delay_queue_name(delivery.queue(), wait);
                let death = Headers::from_iter([("queue", queue.as_str()), ("reason", "expired")]);
                let copy =
                    unsettled.copy(&error).with_header(DEATH, vec![HeaderValue::from(death)]);
                self.deliver(self.index(delivery), copy);
            }
            Disposition::Requeue { .. } | Disposition::Renew => {
                self.record(delivery, |report| report.fate = Fate::Requeued);
            }
        }
    }

    fn index(&self, delivery: &Delivery) -> usize {
        self.messages[delivery.envelope().tag as usize - 1]
    }

    fn record(&mut self, delivery: &Delivery, change: impl FnOnce(&mut Report)) {
        let key = (self.index(delivery), delivery.headers().get_int(FRAGMENT).unwrap_or(0));
        let (began, report) = self.reports.entry(key).or_insert_with(|| {
            let (fate, elapsed) = (Fate::Acked, Duration::ZERO);
            (
                Instant::now(),
                Report { fate, attempts: 0, error: None, parked: None, reply: None, elapsed },
            )
        });
        report.elapsed = began.elapsed();
        change(report);
    }
}

impl Report {
    fn end(&mut self, fate: Fate, error: String) {
        (self.fate, self.error) = (fate, Some(error));
    }
}

impl fmt::Debug for TestContainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestContainer").field("queue", &self.queue.name()).finish_non_exhaustive()
    }
}
