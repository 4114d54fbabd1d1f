//! Where a message goes.

use std::fmt;

use super::{Message, Partitioning, Text};
use crate::Error;

pub(crate) const TOPIC_EXCHANGE: &str = "amq.topic";
pub(crate) const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

/// Where a message goes: a queue, a topic, an exchange and a routing key, or
/// [partitions](crate::Partitioned::destination). A string converts to the queue of that name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub(crate) exchange: Text,
    pub(crate) routing_key: Text,
    pub(crate) mandatory: bool,
    /// The routing key is still to be chosen, by the message.
    pub(crate) partitioning: Option<Partitioning>,
}

impl Destination {
    /// The queue of that name. A send fails if it does not exist.
    pub fn queue(name: impl Into<String>) -> Self {
        Self::exchange("", name)
    }

    /// Every [subscription](crate::Queue::subscribe) that matches `topic`, such as
    /// `orders.eu.created`. Having no subscriber is not an error.
    pub fn topic(topic: impl Into<String>) -> Self {
        Self::exchange(TOPIC_EXCHANGE, topic).allow_unroutable()
    }

    /// The queues that `exchange` routes `routing_key` to. A send fails if there are none.
    pub fn exchange(exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        Self {
            exchange: exchange.into().into(),
            routing_key: routing_key.into().into(),
            mandatory: true,
            partitioning: None,
        }
    }

    /// Lets a send succeed when no queue takes the message, which the broker then drops.
    #[must_use]
    pub fn allow_unroutable(self) -> Self {
        Self { mandatory: false, ..self }
    }

    /// The exchange. It is empty for a queue.
    pub fn exchange_name(&self) -> &str {
        self.exchange.as_str()
    }

    /// The routing key: for a queue its name, and for a topic the topic.
    pub fn routing_key(&self) -> &str {
        self.routing_key.as_str()
    }

    /// The destination that a message with this exchange and key was sent to.
    pub(crate) fn received(exchange: Text, routing_key: Text) -> Self {
        let mandatory = exchange.as_str() != TOPIC_EXCHANGE;
        Self { exchange, routing_key, mandatory, partitioning: None }
    }

    /// Chooses the partition, if there is one to choose.
    pub(crate) fn for_message(mut self, message: &Message) -> Self {
        if let Some(partitioning) = self.partitioning
            && let Some(partition) = partitioning.partition_of(message)
        {
            self.routing_key = partitioning.routing_key(self.exchange_name(), partition).into();
            self.partitioning = None;
        }
        self
    }

    pub(crate) fn queue_name(&self) -> Option<&str> {
        self.exchange_name().is_empty().then(|| self.routing_key())
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.partitioning.iter().try_for_each(|it| Partitioning::check_count(it.count.into()))?;
        self.exchange.check("exchange name")?;
        self.routing_key.check(if self.queue_name().is_some() {
            "queue name"
        } else {
            "routing key"
        })
    }
}

impl From<String> for Destination {
    fn from(queue: String) -> Self {
        Self::queue(queue)
    }
}

impl From<&str> for Destination {
    fn from(queue: &str) -> Self {
        Self::queue(queue)
    }
}

impl From<&String> for Destination {
    fn from(queue: &String) -> Self {
        Self::queue(queue)
    }
}

impl From<&Self> for Destination {
    fn from(destination: &Self) -> Self {
        destination.clone()
    }
}

/// What a send takes as its destination: a queue's name, a [`Destination`], or `None` for the
/// message's own.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a destination",
    note = "give a queue's name, a `Destination`, or `None` for the message's own"
)]
pub trait IntoDestination {
    /// The destination, if it names one.
    fn into_destination(self) -> Option<Destination>;
}

#[diagnostic::do_not_recommend]
impl<T: Into<Destination>> IntoDestination for T {
    fn into_destination(self) -> Option<Destination> {
        Some(self.into())
    }
}

impl IntoDestination for Option<Destination> {
    fn into_destination(self) -> Option<Destination> {
        self
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.exchange_name() {
            "" => write!(f, "queue {:?}", self.routing_key),
            name if self.partitioning.is_some() => write!(f, "the partitions of {name:?}"),
            TOPIC_EXCHANGE => write!(f, "topic {:?}", self.routing_key),
            _ => write!(f, "exchange {:?} with key {:?}", self.exchange, self.routing_key),
        }
    }
}

impl crate::lenient::Setting for Destination {
    const EXPECTED: &'static str = r#"a queue name or "exchange/key""#;

    fn parse(text: &str) -> Option<Self> {
        (!text.is_empty()).then(|| Self::from_spring_address(text.as_bytes()))
    }
}
