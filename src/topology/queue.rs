//! Queues.

use std::{sync::Arc, time::Duration};

use super::{Binding, check_name};
use crate::message::{
    Destination, HeaderValue, Headers, Priority, TOPIC_EXCHANGE, TypedMessage, millis, unique_id,
};
use crate::{Error, ErrorKind, error::ensure};

pub(super) const QUEUE_TYPE: &str = "x-queue-type";
pub(super) const DELIVERY_LIMIT: &str = "x-delivery-limit";
pub(super) const DEAD_LETTER_EXCHANGE: &str = "x-dead-letter-exchange";
pub(super) const SINGLE_ACTIVE: &str = "x-single-active-consumer";
pub(super) const EXPIRES: &str = "x-expires";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Existing,
    Classic,
    Quorum,
    Temporary,
}

/// What a full queue does with one more message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overflow {
    /// Drops or dead-letters its oldest message. This is the broker's default.
    DropHead,
    /// Refuses the send.
    RejectPublish,
    /// Refuses the send, and dead-letters the message. Classic queues only.
    RejectPublishDeadLetter,
}

/// A queue, with its arguments and bindings.
///
/// A string converts to a queue that someone else has declared, which is used and never declared.
///
/// ```
/// # use rabbit_listener::Queue;
/// Queue::quorum("billing").subscribe("orders.*.created"); // a durable subscription
/// Queue::temporary().subscribe("prices.#"); // one that ends with its container
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Queue {
    name: String,
    kind: Kind,
    plain: bool,
    pub(crate) arguments: Headers,
    pub(crate) bindings: Vec<Binding>,
    /// The consumer group of which it is a partition.
    pub(crate) group: Option<Arc<str>>,
    /// A type that it is to receive, and where that goes, if no binding can bring it here.
    unreachable: Option<Box<(&'static str, Destination)>>,
}

impl Queue {
    /// A durable, replicated queue. It counts deliveries, which lets a container park a message
    /// that kills the process.
    ///
    /// It is created with two more arguments, unless you set them or make it [`plain`](Self::plain):
    ///
    /// - `x-delivery-limit` 2147483647, so that no number of outages deletes a message;
    /// - `x-consumer-disconnected-timeout` 1000, so that RabbitMQ 4.3 holds the messages of a
    ///   consumer whose node has died for a second, and not for a minute.
    ///
    /// A queue that exists without them, or with other values, is used as it is.
    pub fn quorum(name: impl Into<String>) -> Self {
        Self::new(name.into(), Kind::Quorum).argument(QUEUE_TYPE, "quorum")
    }

    /// A durable queue on one node.
    pub fn classic(name: impl Into<String>) -> Self {
        Self::new(name.into(), Kind::Classic).argument(QUEUE_TYPE, "classic")
    }

    /// A queue with a generated name that lives as long as its container's connection. After a
    /// reconnect it is declared again under the same name, empty. Its failed messages are logged
    /// and rejected, not parked.
    pub fn temporary() -> Self {
        Self::temporary_with_prefix("temporary.")
    }

    /// A [temporary](Self::temporary) queue whose name starts with `prefix`, for a user whose
    /// permissions cover only some names.
    ///
    /// ```
    /// # use rabbit_listener::Queue;
    /// assert!(Queue::temporary_with_prefix("app.prices.").name().starts_with("app.prices."));
    /// ```
    pub fn temporary_with_prefix(prefix: impl Into<String>) -> Self {
        Self { kind: Kind::Temporary, ..Self::classic(prefix.into() + &unique_id()) }
    }

    fn new(name: String, kind: Kind) -> Self {
        Self {
            name,
            kind,
            plain: false,
            arguments: Headers::new(),
            bindings: Vec::new(),
            group: None,
            unreachable: None,
        }
    }

    pub(super) fn in_group(self, group: &Arc<str>) -> Self {
        Self { group: Some(Arc::clone(group)), ..self }
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Creates a [quorum](Self::quorum) queue with only the arguments that you set. Use it for a
    /// queue that another application also declares: the broker refuses a declaration whose
    /// arguments differ from the queue's.
    pub fn plain(self) -> Self {
        Self { plain: true, ..self }
    }

    /// Binds the queue to `exchange`. Use a [`Binding`] to match on headers.
    pub fn bind(mut self, exchange: impl Into<String>, key: impl Into<String>) -> Self {
        self.bindings.push(Binding::queue(&self.name, exchange).key(key));
        self
    }

    /// Receives what is sent to the [topics](Destination::topic) that match `pattern`, in which `*`
    /// stands for one word and `#` for any number.
    pub fn subscribe(self, pattern: impl Into<String>) -> Self {
        self.bind(TOPIC_EXCHANGE, pattern)
    }

    /// Receives a typed message: binds the queue to the topic or the exchange that a `T` is sent to.
    /// If a `T` goes to another queue or to partitions, a start or a declaration fails.
    pub fn receiving<T: TypedMessage>(self) -> Self {
        let place = T::destination();
        match place.queue_name() {
            Some(name) if name == self.name => self,
            None if place.partitioning.is_none() => {
                self.bind(place.exchange_name(), place.routing_key())
            }
            _ => Self { unreachable: Some(Box::new((T::TYPE, place))), ..self },
        }
    }

    /// Delivers higher priorities first. A quorum queue needs no argument for that: from RabbitMQ
    /// 4.0 on, it favours expedited messages, and from 4.3 on any higher priority, strictly.
    pub fn priorities(self) -> Self {
        match self.kind {
            Kind::Quorum => self,
            _ => self.argument("x-max-priority", i32::from(Priority::HIGHEST.level())),
        }
    }

    /// Delivers to one consumer at a time, while the others stand by.
    pub fn single_active_consumer(self) -> Self {
        self.argument(SINGLE_ACTIVE, true)
    }

    /// Expires the messages that have waited this long. Zero means never.
    pub fn message_ttl(self, ttl: Duration) -> Self {
        self.duration("x-message-ttl", ttl)
    }

    /// Deletes the queue when it has been unused this long. Zero means never.
    pub fn expires(self, unused: Duration) -> Self {
        self.duration(EXPIRES, unused)
    }

    /// Limits the number of waiting messages; see [`overflow`](Self::overflow).
    pub fn max_length(self, messages: u64) -> Self {
        self.count("x-max-length", messages)
    }

    /// Limits the total size of the waiting bodies; see [`overflow`](Self::overflow).
    pub fn max_length_bytes(self, bytes: u64) -> Self {
        self.count("x-max-length-bytes", bytes)
    }

    /// Sets what the queue does when it is full.
    pub fn overflow(self, overflow: Overflow) -> Self {
        let name = match overflow {
            Overflow::DropHead => "drop-head",
            Overflow::RejectPublish => "reject-publish",
            Overflow::RejectPublishDeadLetter => "reject-publish-dlx",
        };
        self.argument("x-overflow", name)
    }

    /// Sends rejected and expired messages to `exchange`, with their own routing keys.
    pub fn dead_letter_exchange(self, exchange: impl Into<String>) -> Self {
        self.argument(DEAD_LETTER_EXCHANGE, exchange.into())
    }

    /// Sends rejected and expired messages to `destination`.
    pub fn dead_letter_to(self, destination: Destination) -> Self {
        self.dead_letter_exchange(destination.exchange_name())
            .argument("x-dead-letter-routing-key", destination.routing_key())
    }

    /// Has a quorum queue drop or dead-letter a message that was returned more often than this.
    pub fn delivery_limit(self, returns: u32) -> Self {
        self.count(DELIVERY_LIMIT, returns.into())
    }

    /// Sets any other argument.
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<HeaderValue>) -> Self {
        self.arguments.insert(name, value);
        self
    }

    fn count(self, name: &str, count: u64) -> Self {
        self.argument(name, i64::try_from(count).unwrap_or(i64::MAX))
    }

    fn duration(mut self, name: &str, duration: Duration) -> Self {
        self.arguments.remove(name);
        if duration.is_zero() { self } else { self.argument(name, millis(duration)) }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let name = &self.name;
        check_name("queue name", name)?;
        if let Some((kind, place)) = self.unreachable.as_deref() {
            let text = format!("queue {name:?} cannot receive {kind:?}, which is sent to {place}");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        ensure!(
            self.is_declared() || self.arguments.is_empty(),
            InvalidInput,
            "a bare name is never declared, so its arguments would do nothing; \
             use Queue::quorum({name:?}) or Queue::classic({name:?})"
        );
        Ok(())
    }

    /// Whether it is ours to declare.
    pub(crate) fn is_declared(&self) -> bool {
        self.kind != Kind::Existing
    }

    pub(crate) fn is_temporary(&self) -> bool {
        self.kind == Kind::Temporary
    }

    /// For metrics. The name of a temporary queue is random, and so is no label.
    pub(crate) fn label(&self) -> Option<&str> {
        (!self.is_temporary()).then_some(&self.name)
    }

    pub(crate) fn is_quorum(&self) -> bool {
        self.kind == Kind::Quorum
    }

    /// Whether we create it with arguments that the user did not set.
    pub(crate) fn has_additions(&self) -> bool {
        is_quorum(&self.arguments) && !self.plain
    }
}

impl From<String> for Queue {
    fn from(name: String) -> Self {
        Self::new(name, Kind::Existing)
    }
}

impl From<&str> for Queue {
    fn from(name: &str) -> Self {
        name.to_owned().into()
    }
}

impl From<&String> for Queue {
    fn from(name: &String) -> Self {
        name.clone().into()
    }
}

pub(super) fn is_quorum(arguments: &Headers) -> bool {
    arguments.get_str(QUEUE_TYPE) == Some("quorum")
}
