//! Queues, exchanges and bindings as plain data.

mod additions;
mod binding;
mod exchange;
mod facts;
mod guess;
mod partitions;
mod queue;
mod refusal;

pub(crate) use self::{
    additions::UNREACHABLE_LIMIT,
    binding::Target,
    facts::QueueFacts,
    guess::{Guess, Properties},
    refusal::{Current, Refusal, STREAM_OFFSET},
};
pub use self::{
    binding::Binding,
    exchange::Exchange,
    partitions::{Partitioned, Partitions},
    queue::{Overflow, Queue},
};
use crate::{Error, error::ensure, message::Text};

/// Something to declare: a [`Queue`], an [`Exchange`], a [`Binding`] or [`Partitions`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Declaration {
    /// An exchange.
    Exchange(Exchange),
    /// A queue, with its bindings.
    Queue(Queue),
    /// A binding.
    Binding(Binding),
    /// A consumer group's queues, with their exchange and bindings.
    Partitions(Partitions),
}

impl Declaration {
    /// Exchanges sort first and bindings last, so that each finds what it refers to.
    pub(crate) fn rank(&self) -> u8 {
        match self {
            Self::Exchange(_) => 0,
            Self::Queue(_) | Self::Partitions(_) => 1,
            Self::Binding(_) => 2,
        }
    }
}

impl From<Exchange> for Declaration {
    fn from(exchange: Exchange) -> Self {
        Self::Exchange(exchange)
    }
}

impl From<Queue> for Declaration {
    fn from(queue: Queue) -> Self {
        Self::Queue(queue)
    }
}

impl From<Binding> for Declaration {
    fn from(binding: Binding) -> Self {
        Self::Binding(binding)
    }
}

impl From<Partitions> for Declaration {
    fn from(partitions: Partitions) -> Self {
        Self::Partitions(partitions)
    }
}

/// Refuses what cannot name a queue or an exchange. `what` is "queue name" or "exchange name".
pub(crate) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    // The broker reads an empty queue name as "the last one declared on this channel".
    ensure!(!name.is_empty(), InvalidInput, "the {what} is empty");
    // The broker drops line breaks from a name when it declares, but not when it routes.
    ensure!(
        !name.contains(['\0', '\r', '\n']),
        InvalidInput,
        "the {what} {name:?} has a NUL or a line break"
    );
    Text::from(name).check(what)
}
