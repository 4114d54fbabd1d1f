//! Puts a container together.

use std::{fmt, hash::Hash, sync::Arc, time::Duration};

use super::{Consumers, ContainerSettings, ListenerContainer, partitions::ONLY_PARTITIONS};
use crate::{
    Error,
    broker::Broker,
    consumer::{Endpoint, Pipeline},
    error::ensure,
    listener::{
        AckMode, BatchHandler, BatchListener, Delivery, Handler, MessageListener, Middleware, batch,
    },
    message::Destination,
    protocol::{Key, KeyFn, Rules},
    retry::{CircuitBreaker, RateLimit, RetryPolicy},
    topology::{Binding, Declaration, Partitions, Queue, Target},
};

/// Builds a [`ListenerContainer`]. It can start once it has a listener.
///
/// [`ContainerSettings`] describes each setting and its default.
#[must_use]
pub struct ContainerBuilder<Stage = NeedsListener> {
    parts: Parts,
    stage: Stage,
}

/// The stage of a [`ContainerBuilder`] before it has a listener. `S` is the state for its handler.
#[derive(Debug)]
pub struct NeedsListener<S = ()>(S);

/// The stage of a [`ContainerBuilder`] that can start.
pub struct HasListener(Endpoint);

struct Parts {
    broker: Broker,
    settings: ContainerSettings,
    queues: Vec<Queue>,
    partitions: Vec<Partitions>,
    topology: Vec<Declaration>,
    middleware: Vec<Box<dyn Middleware>>,
    key: Option<KeyFn>,
    /// They go on top of `settings`, whichever came first.
    setters: Vec<Setter>,
}

type Setter = Box<dyn FnOnce(&mut ContainerSettings) + Send + Sync>;

/// A builder's parts, checked.
pub(crate) struct Blueprint {
    pub(crate) broker: Broker,
    pub(crate) settings: ContainerSettings,
    pub(crate) rules: Rules,
    pub(crate) pipeline: Pipeline,
    pub(crate) queues: Vec<Queue>,
    pub(crate) partitions: Option<Partitions>,
    pub(crate) topology: Vec<Declaration>,
}

impl ContainerBuilder {
    pub(crate) fn new(broker: &Broker) -> Self {
        let (broker, settings) = (broker.clone(), ContainerSettings::default());
        let parts = Parts {
            broker,
            settings,
            queues: Vec::new(),
            partitions: Vec::new(),
            topology: Vec::new(),
            middleware: Vec::new(),
            key: None,
            setters: Vec::new(),
        };
        Self { parts, stage: NeedsListener(()) }
    }

    /// Sets the value that handlers get through [`State`](crate::State).
    pub fn state<S>(self, state: S) -> ContainerBuilder<NeedsListener<S>> {
        ContainerBuilder { parts: self.parts, stage: NeedsListener(state) }
    }

    /// Calls `listener` for each delivery.
    pub fn listener(self, listener: impl MessageListener) -> ContainerBuilder<HasListener> {
        self.parts.with(Endpoint::Single(Arc::new(listener)))
    }

    /// Calls `listener` for each [batch](Self::batch).
    pub fn batch_listener(self, listener: impl BatchListener) -> ContainerBuilder<HasListener> {
        self.parts.with(Endpoint::Batch(Arc::new(listener)))
    }
}

impl<S: Send + Sync + 'static> ContainerBuilder<NeedsListener<S>> {
    /// Calls an async function, a [`Router`](crate::Router) or a [`blocking`](crate::blocking)
    /// function for each delivery.
    pub fn handler<Args: 'static>(
        self,
        handler: impl Handler<Args, S>,
    ) -> ContainerBuilder<HasListener> {
        self.parts.with(Endpoint::Single(Arc::new(handler.with_state(self.stage.0))))
    }

    /// Calls an async function for each [batch](Self::batch).
    pub fn batch_handler<Args: 'static>(
        self,
        handler: impl BatchHandler<Args, S>,
    ) -> ContainerBuilder<HasListener> {
        self.parts.with(Endpoint::Batch(Arc::new(batch::from_handler(handler, self.stage.0))))
    }
}

impl Parts {
    fn with(self, endpoint: Endpoint) -> ContainerBuilder<HasListener> {
        ContainerBuilder { parts: self, stage: HasListener(endpoint) }
    }
}

macro_rules! setters {
    ($($name:ident($argument:ident: $type:ty) = $value:expr;)*) => {$(
        #[doc = concat!("Sets [`ContainerSettings::", stringify!($name), "`].")]
        pub fn $name(self, $argument: $type) -> Self {
            let value = $value;
            self.set(move |settings| settings.$name = value)
        }
    )*};
}

impl<Stage> ContainerBuilder<Stage> {
    /// Consumes a queue. A [`Queue`] is declared, and again after each reconnect. A bare name is
    /// never declared.
    pub fn queue(mut self, queue: impl Into<Queue>) -> Self {
        self.parts.queues.push(queue.into());
        self
    }

    /// Consumes a consumer group's [partitions](crate::Partitioned), in place of queues. All replicas
    /// that do so share them evenly, and each [key](crate::Message::with_key) has one call at a
    /// time, in order. [`in_flight`](Self::in_flight) is for all of this replica's partitions
    /// together.
    pub fn partitions(mut self, partitions: Partitions) -> Self {
        self.parts.partitions.push(partitions);
        self
    }

    /// Declares an exchange, a binding or a queue that is not consumed, at the start and after each
    /// reconnect.
    pub fn declare(mut self, declaration: impl Into<Declaration>) -> Self {
        self.parts.topology.push(declaration.into());
        self
    }

    /// Runs `middleware` round the listener. The first one added is the outermost.
    pub fn middleware(mut self, middleware: impl Middleware) -> Self {
        self.parts.middleware.push(Box::new(middleware));
        self
    }

    /// Runs deliveries with the same key one at a time and in queue order, through retries and
    /// reconnects, while up to [`in_flight`](Self::in_flight) other keys go on. A delivery with no
    /// key waits for none.
    ///
    /// Waiting deliveries take up prefetch, so a backlog on one key can hold up the others.
    ///
    /// ```
    /// # fn example(builder: rabbit_listener::ContainerBuilder) {
    /// builder.in_flight(64).order_by(|delivery| delivery.headers().get_str("account").map(str::to_owned));
    /// # }
    /// ```
    pub fn order_by<K: Hash>(
        mut self,
        key: impl Fn(&Delivery) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        self.parts.key = Some(Box::new(move |delivery| key(delivery).map(Key::of)));
        self
    }

    /// Sets [`batch_size`](ContainerSettings::batch_size) and
    /// [`batch_wait`](ContainerSettings::batch_wait) for a batch listener.
    pub fn batch(self, size: usize, wait: Duration) -> Self {
        self.set(move |settings| (settings.batch_size, settings.batch_wait) = (size, wait))
    }

    fn set(mut self, setter: impl FnOnce(&mut ContainerSettings) + Send + Sync + 'static) -> Self {
        self.parts.setters.push(Box::new(setter));
        self
    }

    /// Sets all settings at once. A method that sets one wins over this, before it or after.
    pub fn settings(mut self, settings: ContainerSettings) -> Self {
        self.parts.settings = settings;
        self
    }

    setters! {
        name(name: impl Into<String>) = Some(name.into());
        consumers(workers: impl Into<Consumers>) = workers.into().0;
        in_flight(calls: usize) = calls;
        prefetch(deliveries: u16) = Some(deliveries);
        byte_budget(bytes: usize) = bytes;
        ack_mode(mode: AckMode) = mode;
        retry(policy: RetryPolicy) = policy;
        circuit_breaker(breaker: CircuitBreaker) = Some(breaker);
        rate_limit(limit: RateLimit) = Some(limit);
        call_timeout(limit: Duration) = Some(limit);
        reply_to(destination: impl Into<Destination>) = Some(destination.into());
        expedite(on: bool) = on;
        exclusive(on: bool) = on;
        consumer_priority(priority: i32) = priority;
        consumer_tag(tag: impl Into<String>) = tag.into();
        stop_timeout(limit: Duration) = limit;
        finish_buffered(on: bool) = on;
        idle_time(time: Duration) = time;
        assumed_delivery_limit(returns: u32) = returns;
        max_decompressed_size(bytes: usize) = bytes;
    }
}

impl ContainerBuilder<HasListener> {
    /// Starts the container, and resolves once the broker has confirmed every consumer.
    ///
    /// # Errors
    /// If the settings cannot work together, the broker cannot be reached, or a queue is missing,
    /// has other arguments or may not be used. Set
    /// [`startup_wait`](crate::BrokerSettings::startup_wait) to keep trying.
    pub async fn start(self) -> Result<ListenerContainer, Error> {
        let container = ListenerContainer::new(self.check()?);
        container.start().await?;
        Ok(container)
    }

    pub(crate) fn check(self) -> Result<Blueprint, Error> {
        let Parts {
            broker,
            mut settings,
            mut queues,
            mut partitions,
            mut topology,
            middleware,
            key,
            setters,
        } = self.parts;
        setters.into_iter().for_each(|set| set(&mut settings));
        queues.extend(settings.queues.iter().map(Queue::from));
        ensure!(
            partitions.is_empty() || partitions.len() + queues.len() == 1,
            InvalidSettings,
            "{ONLY_PARTITIONS}"
        );
        let partitions = partitions.pop();
        if let Some(partitions) = &partitions {
            partitions.check()?;
            queues.clone_from(&partitions.queues);
            topology.extend(partitions.source.iter().map(|source| source.exchange().into()));
        }
        for (index, queue) in queues.iter().enumerate() {
            settings.check_queue(queue, &queues[..index])?;
        }
        // The binding of a consumed queue fails while that queue is missing, which must not stall
        // the others.
        topology.retain(|declaration| {
            let Declaration::Binding(binding @ Binding { target: Target::Queue(name), .. }) =
                declaration
            else {
                return true;
            };
            queues
                .iter_mut()
                .find(|queue| queue.name() == name)
                .map(|queue| queue.bindings.push(binding.clone()))
                .is_none()
        });
        let endpoint = self.stage.0;
        let batched = matches!(endpoint, Endpoint::Batch(_));
        let rules = match &partitions {
            Some(partitions) => settings.partition_rules(partitions, batched, key)?,
            None => settings.rules(batched, key),
        };
        settings.check(&rules)?;
        let ContainerSettings { ack_mode, call_timeout, stop_timeout, .. } = settings;
        Ok(Blueprint {
            broker,
            settings,
            rules,
            pipeline: Pipeline::new(endpoint, middleware, ack_mode, call_timeout, stop_timeout),
            queues,
            partitions,
            topology,
        })
    }
}

impl<Stage> fmt::Debug for ContainerBuilder<Stage> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContainerBuilder")
            .field("queues", &self.parts.queues)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for HasListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HasListener")
    }
}
