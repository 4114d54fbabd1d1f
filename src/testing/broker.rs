//! A broker handle that keeps what is sent.

use std::{ops::Deref, time::Duration};

use crate::{
    Broker, BrokerSettings, ContainerBuilder, Destination, ListenerContainer, Message, TypedMessage,
};

/// A container's builder on a [`TestBroker`] of its own. Give it to the code that configures the real
/// one, and then to [`TestContainer::new`](super::TestContainer::new). It cannot be started.
pub fn builder() -> ContainerBuilder {
    ListenerContainer::builder(&TestBroker::new())
}

/// A [`Broker`], which it dereferences to, that connects to nothing.
///
/// Its publishers check each message as real ones do, and then keep it for
/// [`take_sent`](Self::take_sent). A request is kept too, and gets no reply. Whatever else needs a
/// broker, such as a start or a declaration, fails as [`Closed`](crate::ErrorKind::Closed).
///
/// ```
/// use rabbit_listener::{Destination, Message, testing::TestBroker};
///
/// #[tokio::main]
/// async fn main() -> Result<(), rabbit_listener::Error> {
///     let broker = TestBroker::new();
///     broker.publisher().send("orders", Message::text("one")).await?;
///     assert_eq!(broker.take_sent()[0].destination, Destination::queue("orders"));
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct TestBroker(Broker);

impl TestBroker {
    /// One that has sent nothing yet.
    pub fn new() -> Self {
        let broker =
            Broker::unconnected(BrokerSettings::default()).expect("the default settings are valid");
        broker.0.closing.cancel();
        broker.0.admin.closed().cancel();
        broker.0.publishing.record();
        Self(broker)
    }

    /// `broker` itself if it is a test broker, and otherwise a new one.
    pub(super) fn in_place_of(broker: Broker) -> Self {
        if broker.0.publishing.is_recording() { Self(broker) } else { Self::new() }
    }

    /// What its publishers have sent since this was last called, in order.
    pub fn take_sent(&self) -> Vec<Sent> {
        let sent = |(destination, message)| Sent { destination, message, wait: None };
        self.0.0.publishing.take_recorded().into_iter().map(sent).collect()
    }
}

impl Default for TestBroker {
    fn default() -> Self {
        Self::new()
    }
}

impl Deref for TestBroker {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.0
    }
}

/// A message that would go to the broker. Pass it to
/// [`TestContainer::deliver`](super::TestContainer::deliver) to test the next step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sent {
    /// Where it goes. For partitions, that is their exchange and the chosen one's routing key.
    pub destination: Destination,
    /// The message, with its id.
    pub message: Message,
    /// If an outbox has it scheduled, how long it has yet to wait, rounded up to a second.
    pub wait: Option<Duration>,
}

impl Sent {
    /// Its value, if it was sent as a `T`.
    pub fn get<T: TypedMessage>(&self) -> Option<T> {
        self.message.to_typed().ok().filter(|_| self.message.message_type() == Some(T::TYPE))
    }
}

impl From<Sent> for Message {
    fn from(sent: Sent) -> Self {
        sent.message.with_destination(sent.destination)
    }
}
