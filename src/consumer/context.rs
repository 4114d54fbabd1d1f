//! What the workers of a container share, and what those of one queue share.

use std::{
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::SystemTime,
};

use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use super::Pipeline;
use crate::{
    Error,
    amqp::Budget,
    broker::Broker,
    connection::Link,
    listener::Delivery,
    protocol::{Admission, Isolation, Rules, Stalls, UsualCall, Worker},
    publisher::ConfirmChannel,
    retry::{Breaker, queues},
    telemetry::{Event, QueueMeters, Throttle, Trouble},
    topology::{Declaration, Queue, QueueFacts},
    util::lock,
};

pub(crate) struct ContainerContext {
    pub(crate) name: String,
    pub(crate) broker: Broker,
    pub(crate) rules: Arc<Rules>,
    pub(crate) consumer: ConsumerOptions,
    pub(crate) pipeline: Pipeline,
    pub(crate) topology: Vec<Declaration>,
    pub(crate) breaker: Option<Arc<Mutex<Breaker>>>,
    pub(crate) budget: Budget,
    /// Notified when a worker changes its state or the user changes the plan.
    pub(crate) changed: Notify,
}

/// The container's settings for subscribing and for leaving.
pub(crate) struct ConsumerOptions {
    pub(crate) tag: String,
    pub(crate) priority: i32,
    pub(crate) finish_buffered: bool,
}

impl ContainerContext {
    pub(crate) fn circuit_open(&self) -> bool {
        self.breaker.as_ref().is_some_and(|breaker| lock(breaker).is_open())
    }
}

/// A queue's name, when its declaration ended, and how.
type Declared = (String, Instant, Result<(), Error>);

/// One queue of a running container.
pub(crate) struct QueueContext {
    pub(crate) container: Arc<ContainerContext>,
    pub(crate) link: Arc<Link>,
    pub(crate) queue: Queue,
    topology: Vec<Declaration>,
    facts: Mutex<Option<QueueFacts>>,
    /// What its workers have read back from disk or decompressed.
    unpacked: Budget,
    usual: UsualCall,
    pub(super) copies: ConfirmChannel,
    /// Apart from copies, because the sender of a request chooses where its reply goes.
    pub(super) replies: ConfirmChannel,
    /// Apart from copies, which can wait for a parking queue that confirms nothing.
    pub(super) marks: ConfirmChannel,
    /// The user lacks a permission that marks need.
    pub(super) marks_refused: AtomicBool,
    /// The container is stopping, or the queue is being removed.
    pub(crate) stopping: CancellationToken,
    pub(crate) meters: QueueMeters,
    trouble: Mutex<Option<Trouble>>,
    trouble_log: Throttle,
    warning_log: Throttle,
    recovery_log: Throttle,
    failure_log: Throttle,
    declared: tokio::sync::Mutex<Option<Declared>>,
}

impl QueueContext {
    pub(crate) fn new(container: &Arc<ContainerContext>, link: &Arc<Link>, queue: Queue) -> Self {
        let mut topology = container.topology.clone();
        topology.push(queue.clone().into());
        let delays = container.rules.retry.delayed.iter();
        topology.extend(delays.map(|&delay| queues::delay_queue(queue.name(), delay).into()));
        topology.sort_by_key(Declaration::rank);
        let publishing = &container.broker.0.publishing;
        Self {
            container: Arc::clone(container),
            link: Arc::clone(link),
            topology,
            facts: Mutex::default(),
            unpacked: Budget::new(container.rules.max_decompressed_size),
            usual: UsualCall::default(),
            copies: publishing.container_channel(),
            replies: publishing.container_channel(),
            marks: publishing.container_channel(),
            marks_refused: false.into(),
            stopping: CancellationToken::new(),
            meters: QueueMeters::new((!queue.is_temporary()).then(|| queue.name())),
            trouble: Mutex::default(),
            trouble_log: Throttle::default(),
            warning_log: Throttle::default(),
            recovery_log: Throttle::default(),
            failure_log: Throttle::default(),
            declared: None.into(),
            queue,
        }
    }

    /// The state machine for one more worker of this queue.
    pub(super) fn worker(&self, stalls: Stalls) -> Worker {
        let ContainerContext { rules, breaker, budget, .. } = &*self.container;
        let admission = Admission::new(
            breaker.clone(),
            budget.clone(),
            self.unpacked.clone(),
            Isolation::of_this_process(),
        );
        Worker::new(
            Arc::clone(rules),
            self.queue.clone(),
            self.meters.clone(),
            admission,
            stalls,
            self.usual.clone(),
        )
    }

    /// Declares what the queue needs, and finds out what it is. That shows the faults that can be
    /// found without subscribing, so a deploy that fails on one queue charges no other's messages.
    pub(crate) async fn declare(&self) -> Result<QueueFacts, Error> {
        let mut facts = QueueFacts::default();
        for declaration in &self.topology {
            match declaration {
                Declaration::Queue(queue) if *queue == self.queue => {
                    let known = *lock(&self.facts);
                    facts = self.link.establish(queue, known).await?;
                    self.remember(facts);
                }
                _ => self.link.declare(declaration).await?,
            }
        }
        Ok(facts)
    }

    pub(super) fn remember(&self, facts: QueueFacts) {
        *lock(&self.facts) = Some(facts);
    }

    /// For a queue that may have been replaced by another of its name.
    pub(crate) fn forget_facts(&self) {
        *lock(&self.facts) = None;
    }

    /// Declares a queue that copies turn out to need. Many can find it missing at the same moment,
    /// and they share one call.
    pub(crate) async fn declare_once(&self, queue: &Queue) -> Result<(), Error> {
        let asked = Instant::now();
        let mut latest = self.declared.lock().await;
        match &*latest {
            Some((name, at, result)) if name == queue.name() && *at >= asked => result.clone(),
            _ => {
                let result = self.link.declare(&queue.clone().into()).await;
                *latest = Some((queue.name().to_owned(), Instant::now(), result.clone()));
                result
            }
        }
    }

    pub(crate) fn cannot_consume(&self, error: Error) -> Error {
        error.context(format_args!("cannot consume queue {:?}", self.queue.name()))
    }

    pub(crate) fn emit(&self, event: impl FnOnce(String) -> Event) {
        self.container.broker.0.events.emit(event(self.queue.name().to_owned()));
    }

    /// Records why the queue is unhealthy. `continuing` says that it already was. Returns whether
    /// this is news.
    pub(crate) fn report(&self, error: &str, continuing: bool) -> bool {
        let mut trouble = lock(&self.trouble);
        let earlier = trouble.take().filter(|_| continuing);
        let news = earlier.as_ref().is_none_or(|earlier| earlier.error != error);
        *trouble = Some(Trouble {
            error: error.to_owned(),
            since: earlier.map_or_else(SystemTime::now, |earlier| earlier.since),
        });
        drop(trouble);
        if let Some(suppressed) = self.trouble_log.admit_unless_repeated(error) {
            tracing::warn!(
                queue = self.queue.name(),
                error,
                suppressed,
                "the queue is not being consumed; still trying"
            );
        }
        news
    }

    /// Records and logs why the queue is slow, or may be about to stop.
    pub(super) fn warn(&self, cause: &str) {
        if let Some(suppressed) = self.warning_log.admit_unless_repeated(cause) {
            tracing::warn!(queue = self.queue.name(), suppressed, "{cause}");
        }
        *lock(&self.trouble) = Some(Trouble { error: cause.to_owned(), since: SystemTime::now() });
    }

    /// Logs that a message has left the queue without being handled.
    pub(crate) fn log_failure(&self, delivery: &Delivery, error: &str, fate: &str) {
        if let Some(suppressed) = self.failure_log.admit() {
            tracing::warn!(
                queue = self.queue.name(),
                message_id = delivery.id(),
                error,
                suppressed,
                "a message failed and was {fate}"
            );
        }
    }

    pub(crate) fn log_recovery(&self) {
        self.trouble_log.forget();
        if let Some(suppressed) = self.recovery_log.admit() {
            tracing::info!(queue = self.queue.name(), suppressed, "consuming again");
        }
    }

    pub(crate) fn trouble(&self) -> Option<Trouble> {
        lock(&self.trouble).clone()
    }
}
