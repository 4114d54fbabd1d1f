//! Deliveries that no broker has made.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::TestBroker;
use crate::{
    Delivery, Destination, Message,
    amqp::{Envelope, Inbound},
    listener::Source,
    message::DELIVERY_COUNT,
};

/// The queue of a test that names none.
pub(super) const QUEUE: &str = "test";

/// Begins to build a [`Delivery`], to call a function, an extractor or a listener directly.
///
/// ```
/// use rabbit_listener::{Message, testing};
///
/// let delivery = testing::delivery(Message::text("one")).queue("orders").attempt(3).build();
/// assert_eq!((delivery.queue(), delivery.attempt()), ("orders", 3));
/// ```
pub fn delivery(message: impl Into<Message>) -> DeliveryBuilder {
    let (message, queue) = (message.into(), QUEUE.to_owned());
    DeliveryBuilder { message, queue, attempt: 1, returns: 0, cancelled: false, broker: None }
}

/// Builds a [`Delivery`]; see [`delivery`]. It was sent to its message's
/// [destination](Message::with_destination), or else to its queue.
#[derive(Debug)]
#[must_use]
pub struct DeliveryBuilder {
    message: Message,
    queue: String,
    attempt: u32,
    returns: u32,
    cancelled: bool,
    broker: Option<TestBroker>,
}

impl DeliveryBuilder {
    /// Sets [`Delivery::queue`]. The default is `test`.
    pub fn queue(self, queue: impl Into<String>) -> Self {
        Self { queue: queue.into(), ..self }
    }

    /// Sets [`Delivery::attempt`]. The default is 1.
    pub fn attempt(self, attempt: u32) -> Self {
        Self { attempt, ..self }
    }

    /// Sets [`Delivery::delivery_count`]. Above 0, it is [redelivered](Delivery::redelivered).
    pub fn delivery_count(self, returns: u32) -> Self {
        Self { returns, ..self }
    }

    /// Makes it [cancelled](Delivery::is_cancelled), as during a stop.
    pub fn cancelled(self) -> Self {
        Self { cancelled: true, ..self }
    }

    /// Sets the broker that keeps what [`Delivery::publisher`] sends.
    pub fn broker(self, broker: &TestBroker) -> Self {
        Self { broker: Some(broker.clone()), ..self }
    }

    /// Makes the delivery.
    pub fn build(self) -> Delivery {
        let Self { mut message, queue, attempt, returns, cancelled, broker } = self;
        message.stamp();
        if returns > 0 {
            message.headers.insert(DELIVERY_COUNT, i64::from(returns));
        }
        let source = source(&queue, &broker.unwrap_or_default(), false);
        if cancelled {
            source.cancelled.cancel();
        }
        let delivery = Delivery::new(inbound(message, &queue, 1, returns > 0), source);
        delivery.begin_attempt(attempt);
        delivery
    }
}

pub(super) fn source(queue: &str, broker: &TestBroker, manual_ack: bool) -> Arc<Source> {
    let [cancelled, lost] = [(); 2].map(|()| CancellationToken::new());
    let (queue, publisher) = (queue.to_owned(), Box::new(broker.publisher()));
    Arc::new(Source { queue, cancelled, lost, manual_ack, publisher })
}

/// `message` as a broker would deliver it.
pub(super) fn inbound(
    mut message: Message,
    queue: &str,
    tag: u64,
    redelivered: bool,
) -> Box<Inbound> {
    message.mark_received();
    let own = message.destination.take().map(|own| own.for_message(&message));
    let destination = own.unwrap_or_else(|| Destination::queue(queue));
    Box::new(Inbound::new(Envelope { tag, consumer: 1, redelivered, destination }, message))
}
