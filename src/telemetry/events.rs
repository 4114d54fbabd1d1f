//! The event stream.

use std::time::Duration;

use futures::Stream;
use tokio::sync::broadcast::{self, error::RecvError};

use tokio_util::sync::CancellationToken;

use crate::{Destination, Error};

/// How many events a subscriber can fall behind before it misses some.
const BACKLOG: usize = 256;

/// Something that happened; see [`Broker::events`](crate::Broker::events). For the current state,
/// use [`ListenerContainer::health`](crate::ListenerContainer::health).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The broker has confirmed a worker's first subscription.
    #[non_exhaustive]
    ConsumerStarted {
        /// The container's [name](crate::ContainerSettings::name).
        container: String,
        /// The queue.
        queue: String,
    },
    /// A worker has lost its subscription, or cannot get one for a new reason. It keeps trying.
    #[non_exhaustive]
    ConsumerFailed {
        /// The container's [name](crate::ContainerSettings::name).
        container: String,
        /// The queue.
        queue: String,
        /// The cause.
        error: Error,
    },
    /// The broker has confirmed the subscription of a worker that had failed.
    #[non_exhaustive]
    ConsumerRecovered {
        /// The container's [name](crate::ContainerSettings::name).
        container: String,
        /// The queue.
        queue: String,
    },
    /// A queue has delivered nothing for another
    /// [`idle_time`](crate::ContainerSettings::idle_time).
    #[non_exhaustive]
    Idle {
        /// The container's [name](crate::ContainerSettings::name).
        container: String,
        /// The queue.
        queue: String,
        /// How long it has been idle in all.
        duration: Duration,
    },
    /// A queue's pool of workers has grown or shrunk.
    #[non_exhaustive]
    Scaled {
        /// The container's [name](crate::ContainerSettings::name).
        container: String,
        /// The queue.
        queue: String,
        /// The number of workers before.
        from: usize,
        /// The number of workers now.
        to: usize,
    },
    /// A resource alarm has made the broker stop reading from a publishing connection.
    #[non_exhaustive]
    Blocked {
        /// The broker's reason.
        reason: String,
    },
    /// No connection is blocked any more.
    Unblocked,
    /// The broker has confirmed the parked copy of a message.
    #[non_exhaustive]
    Parked {
        /// The container's [name](crate::ContainerSettings::name).
        container: String,
        /// The queue that the message failed in.
        queue: String,
        /// The message's id.
        message_id: Option<String>,
        /// Why it failed.
        error: String,
    },
    /// An outbox's relay has stalled, because of the database or the broker. It keeps trying.
    #[non_exhaustive]
    RelayFailed {
        /// The cause.
        error: Error,
    },
    /// A relay that had stalled is working again.
    RelayRecovered,
    /// The broker has refused a message of an outbox for the first time.
    #[non_exhaustive]
    Refused {
        /// The message's id.
        message_id: Option<String>,
        /// Where it is going, unless its row cannot be read.
        destination: Option<Destination>,
        /// The refusal.
        error: String,
    },
    /// The subscriber was too slow, and missed this many events.
    Missed(u64),
}

/// Sending never waits: a slow subscriber loses its oldest events.
#[derive(Clone, Debug)]
pub(crate) struct Events(broadcast::Sender<Event>);

impl Events {
    pub(crate) fn new() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }

    pub(crate) fn emit(&self, event: Event) {
        // It fails only when nobody listens.
        let _ = self.0.send(event);
    }

    pub(crate) fn subscribe(
        &self,
        end: CancellationToken,
    ) -> impl Stream<Item = Event> + Send + Unpin + use<> {
        Box::pin(futures::stream::unfold((self.0.subscribe(), end), |(mut receiver, end)| async {
            let received = tokio::select! {
                biased;
                received = receiver.recv() => received,
                () = end.cancelled() => return None,
            };
            let event = match received {
                Ok(event) => event,
                Err(RecvError::Lagged(missed)) => Event::Missed(missed),
                Err(RecvError::Closed) => return None,
            };
            Some((event, (receiver, end)))
        }))
    }
}
