//! What the workers of a container share, and what those of one queue share.

use std::{
    sync::{Arc, Mutex},
    time::SystemTime,
};

use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{ContainerSettings, Trouble, pipeline::Pipeline};
use crate::{
    Error,
    broker::Broker,
    connection::Link,
    listener::Delivery,
    publisher::ConfirmChannel,
    retry::{Breaker, DeliveryLimits, queues},
    telemetry::{Event, QueueMeters, Throttle},
    topology::{Declaration, Queue, QueueFacts},
    util::lock,
};

pub(crate) struct ContainerContext {
    pub(crate) name: String,
    pub(crate) broker: Broker,
    pub(crate) pipeline: Pipeline,
    pub(crate) topology: Vec<Declaration>,
    pub(crate) breaker: Option<Mutex<Breaker>>,
    /// Notified when a worker changes its state or the user changes the plan.
    pub(crate) changed: Notify,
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
    pub(crate) core: Arc<ContainerContext>,
    pub(crate) link: Arc<Link>,
    pub(crate) queue: Queue,
    topology: Vec<Declaration>,
    pub(crate) limits: DeliveryLimits,
    pub(crate) copies: ConfirmChannel,
    /// Apart from copies, because the sender of a request chooses where its reply goes.
    pub(crate) replies: ConfirmChannel,
    /// The container is stopping, or the queue is being removed.
    pub(crate) stopping: CancellationToken,
    pub(crate) meters: QueueMeters,
    facts: Mutex<Option<QueueFacts>>,
    trouble: Mutex<Option<Trouble>>,
    trouble_log: Throttle,
    recovery_log: Throttle,
    failure_log: Throttle,
    declared: tokio::sync::Mutex<Option<Declared>>,
}

impl QueueContext {
    pub(crate) fn new(core: &Arc<ContainerContext>, link: &Arc<Link>, queue: Queue) -> Self {
        let settings = &core.pipeline.settings;
        let mut topology = core.topology.clone();
        topology.push(queue.clone().into());
        topology.extend(
            settings
                .retry
                .delayed
                .iter()
                .map(|&delay| queues::delay_queue(queue.name(), delay).into()),
        );
        topology.sort_by_key(Declaration::rank);
        Self {
            core: Arc::clone(core),
            link: Arc::clone(link),
            topology,
            limits: DeliveryLimits::new(&queue, settings.assumed_delivery_limit),
            copies: core.broker.0.publishing.container_channel(),
            replies: core.broker.0.publishing.container_channel(),
            stopping: CancellationToken::new(),
            meters: QueueMeters::new((!queue.is_temporary()).then(|| queue.name())),
            facts: Mutex::default(),
            trouble: Mutex::default(),
            trouble_log: Throttle::default(),
            recovery_log: Throttle::default(),
            failure_log: Throttle::default(),
            declared: None.into(),
            queue,
        }
    }

    pub(crate) fn settings(&self) -> &ContainerSettings {
        &self.core.pipeline.settings
    }

    pub(crate) async fn declare(&self) -> Result<(), Error> {
        for declaration in &self.topology {
            match declaration {
                Declaration::Queue(queue) if *queue == self.queue => {
                    let known = *lock(&self.facts);
                    let facts = self.link.establish(queue, known).await?;
                    *lock(&self.facts) = Some(facts);
                }
                _ => self.link.declare(declaration).await?,
            }
        }
        Ok(())
    }

    /// Finds the faults that it can without subscribing. A deploy that fails on one queue, again
    /// and again, must not charge the messages of another.
    pub(crate) async fn prepare(&self) -> Result<(), Error> {
        self.declare().await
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
        self.core.broker.0.events.emit(event(self.queue.name().to_owned()));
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
