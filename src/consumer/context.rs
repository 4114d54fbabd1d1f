//! What the workers of a container share, and what those of one queue share.

use std::{
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::Duration,
};

use tokio::{
    sync::{Notify, OnceCell},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{
    Pipeline,
    counts::{CopyCounts, CountedQueue},
    log::{OutageLimits, QueueLog},
    replies::Replies,
};
use crate::{
    Error,
    amqp::Budget,
    broker::Broker,
    connection::Link,
    protocol::{Admission, Bell, Gate, Isolation, Rules, SharedSlots, Stalls, UsualCall, Worker},
    publisher::ConfirmChannel,
    retry::queues,
    telemetry::{Event, QueueMeters},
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

/// A queue's name, when its declaration ended, and how.
type Declared = (String, Instant, Result<(), Error>);

/// One queue of a running container.
pub(crate) struct QueueContext {
    pub(crate) container: Arc<ContainerContext>,
    pub(crate) link: Arc<Link>,
    pub(crate) queue: Queue,
    topology: Vec<Declaration>,
    facts: Mutex<Option<QueueFacts>>,
    pub(crate) common: Arc<Common>,
    pub(super) copies: ConfirmChannel,
    pub(super) replies: Replies,
    /// Apart from copies, which can wait for a parking queue that confirms nothing.
    pub(super) marks: ConfirmChannel,
    /// The user lacks a permission that marks need.
    pub(super) marks_refused: AtomicBool,
    /// The container is stopping, or the queue is being removed.
    pub(crate) stopping: CancellationToken,
    pub(crate) meters: QueueMeters,
    pub(crate) log: QueueLog,
    pub(crate) backlog: Arc<CountedQueue>,
    /// When a call was last sampled, and how old its message was.
    pub(crate) message_age: Mutex<Option<(Instant, Duration)>>,
    declared: tokio::sync::Mutex<Option<Declared>>,
}

/// What a queue has to itself, and the partitions of a group have together.
pub(crate) struct Common {
    /// What the workers have read back from disk or decompressed.
    unpacked: Budget,
    usual: UsualCall,
    pub(crate) gate: Gate,
    slots: Option<SharedSlots>,
    parking_checked: OnceCell<()>,
    outages: Arc<OutageLimits>,
    pub(crate) copies: CopyCounts,
}

impl Common {
    /// For a group, `queue` is any of its partitions.
    pub(crate) fn new(queue: &Queue, rules: &Rules, slots: Option<SharedSlots>) -> Arc<Self> {
        Arc::new(Self {
            unpacked: Budget::new(rules.max_decompressed_size),
            usual: UsualCall::default(),
            gate: Gate::new(rules.circuit_breaker),
            slots,
            parking_checked: OnceCell::new(),
            outages: OutageLimits::new(queue.group.as_deref().unwrap_or(queue.name())),
            copies: CopyCounts::new(queue, rules),
        })
    }
}

impl QueueContext {
    /// `group` is given for a partition.
    pub(crate) fn new(
        container: &Arc<ContainerContext>,
        link: &Arc<Link>,
        queue: Queue,
        group: Option<&Arc<Common>>,
    ) -> Arc<Self> {
        let common = group.cloned().unwrap_or_else(|| Common::new(&queue, &container.rules, None));
        let mut topology = container.topology.clone();
        topology.push(queue.clone().into());
        let delays = container.rules.retry.delayed.iter();
        topology.extend(delays.map(|&delay| queues::delay_queue(queue.name(), delay).into()));
        topology.sort_by_key(Declaration::rank);
        let publishing = &container.broker.0.publishing;
        Arc::new(Self {
            container: Arc::clone(container),
            link: Arc::clone(link),
            topology,
            facts: Mutex::default(),
            copies: publishing.container_channel(),
            replies: Replies::new(publishing.container_channel(), queue.name()),
            marks: publishing.container_channel(),
            marks_refused: false.into(),
            stopping: CancellationToken::new(),
            meters: QueueMeters::new(queue.label()),
            log: QueueLog::new(queue.name(), &common.outages),
            common,
            backlog: CountedQueue::new(queue.name()),
            message_age: Mutex::default(),
            declared: None.into(),
            queue,
        })
    }

    /// The state machine for one more worker of this queue.
    pub(super) fn worker(&self, stalls: Stalls, bell: &Arc<Bell>) -> Worker {
        let Common { unpacked, usual, gate, slots, .. } = &*self.common;
        let ContainerContext { rules, budget, .. } = &*self.container;
        let admission = Admission::new(
            gate.clone(),
            rules.rate_limit.clone(),
            budget.clone(),
            unpacked.clone(),
            Isolation::of_this_process(),
        )
        .sharing(slots.as_ref().map(|slots| slots.share(bell)));
        Worker::new(
            Arc::clone(rules),
            self.queue.clone(),
            self.meters.clone(),
            admission,
            stalls,
            usual.clone(),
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
        self.check_type(facts)?;
        self.common.parking_checked.get_or_try_init(|| self.check_parking()).await?;
        Ok(facts)
    }

    pub(super) fn check_type(&self, facts: QueueFacts) -> Result<(), Error> {
        if self.container.rules.partitioned {
            facts.check_partition(self.queue.name())
        } else {
            Ok(())
        }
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

    /// `event` gets the names of the container and the queue.
    pub(crate) fn emit(&self, event: impl FnOnce(String, String) -> Event) {
        let event = event(self.container.name.clone(), self.queue.name().to_owned());
        self.container.broker.0.events.emit(event);
    }
}
