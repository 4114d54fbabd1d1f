//! Partitioned destinations and their consumer groups. The names are a stored format.

use std::sync::Arc;

use super::{Exchange, Queue, check_name};
use crate::{
    Error,
    error::ensure,
    message::{Destination, Partitioning, Scheme},
};

/// A destination whose messages are spread over partitions by their [keys](crate::Message::with_key).
/// The replicas of each consumer [group](Self::group) share those, and each key keeps its order.
///
/// ```no_run
/// # use rabbit_listener::*;
/// # async fn apply() {}
/// # async fn example(broker: Broker) -> Result<(), Error> {
/// let accounts = Partitioned::new("accounts", 12);
/// let container = ListenerContainer::builder(&broker)
///     .partitions(accounts.group("billing"))
///     .in_flight(16)
///     .handler(apply)
///     .start()
///     .await?;
/// let deposit = Message::text("deposit").with_key("customer-7");
/// broker.publisher().send(accounts.destination(), deposit).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Partitioned {
    name: String,
    partitioning: Partitioning,
}

impl Partitioned {
    /// The exchange `name`, with 1 to 512 partitions. Every sender and receiver must give the same
    /// `count`, and no more than that many replicas of a group have work.
    pub fn new(name: impl Into<String>, count: u16) -> Self {
        Self { name: name.into(), partitioning: Partitioning { scheme: Scheme::Ours, count } }
    }

    /// A partitioned destination of Spring Cloud Stream, with its names and its hash of a `String`
    /// key. Spring declares it, and nothing checks the `count`.
    pub fn spring_cloud_stream(destination: impl Into<String>, count: u16) -> Self {
        let partitioning = Partitioning { scheme: Scheme::SpringCloudStream, count };
        Self { name: destination.into(), partitioning }
    }

    /// Where to send, from a publisher or an outbox. A message with no key goes to any partition.
    pub fn destination(&self) -> Destination {
        Destination {
            partitioning: Some(self.partitioning),
            ..Destination::exchange(&self.name, "")
        }
    }

    /// The partitions of one consumer group. Each group gets every message that is sent once it has
    /// been declared.
    pub fn group(&self, group: &str) -> Partitions {
        let (exchange, name) = (&self.name, format!("{}.{group}", self.name));
        let numbers = 0..usize::from(self.partitioning.count);
        if self.partitioning.scheme == Scheme::SpringCloudStream {
            return Partitions::existing(&name, numbers.map(|number| format!("{name}-{number}")));
        }
        let queues = numbers.map(|number| {
            Queue::quorum(format!("{name}.{number}"))
                .single_active_consumer()
                .bind(exchange, self.partitioning.routing_key(exchange, number))
        });
        Partitions::of(&name, queues, Some(self.clone()))
    }

    pub(crate) fn exchange(&self) -> Exchange {
        Exchange::direct(&self.name)
    }

    pub(crate) fn count(&self) -> u16 {
        self.partitioning.count
    }

    /// Stays empty, and records the count. AMQP lets a client read back only a queue's arguments.
    pub(crate) fn count_queue(&self) -> Queue {
        Queue::quorum(format!("{}.partitions", self.name)).plain().max_length(self.count().into())
    }
}

/// The queues that the replicas of one consumer group share. Pass it to
/// [`ContainerBuilder::partitions`](crate::ContainerBuilder::partitions), or to
/// [`Broker::declare`](crate::Broker::declare) to have it collect messages before any replica runs.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Partitions {
    name: Arc<str>,
    pub(crate) queues: Vec<Queue>,
    /// Unless someone else routes to them.
    pub(crate) source: Option<Partitioned>,
}

impl Partitions {
    /// Quorum queues with a single active consumer that someone else routes to, as through a
    /// consistent-hash exchange. Every replica must give the same `name`, and the same queues in the
    /// same order.
    ///
    /// Each queue has one call at a time, unless you name the key with
    /// [`order_by`](crate::ContainerBuilder::order_by).
    pub fn existing(name: &str, queues: impl IntoIterator<Item: Into<Queue>>) -> Self {
        Self::of(name, queues.into_iter().map(Into::into), None)
    }

    fn of(name: &str, queues: impl Iterator<Item = Queue>, source: Option<Partitioned>) -> Self {
        let name = Arc::<str>::from(name);
        Self { queues: queues.map(|queue| queue.in_group(&name)).collect(), name, source }
    }

    /// Such as `accounts.billing`. [`Broker::parked`](crate::Broker::parked) takes it in place of a
    /// queue's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The queue of each partition.
    pub fn queues(&self) -> &[Queue] {
        &self.queues
    }

    /// The exclusive queue by which a replica holds a seat.
    pub(crate) fn seat_name(&self, seat: usize) -> String {
        format!("{}.seat.{seat}", self.name)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        Partitioning::check_count(self.queues.len())?;
        self.source.iter().try_for_each(|source| check_name("exchange name", &source.name))?;
        check_name("group name", &self.name)?;
        ensure!(
            !self.name.ends_with('.'),
            InvalidInput,
            "the group name in {:?} is empty",
            self.name
        );
        check_name("queue name", &self.seat_name(9999))
    }
}
