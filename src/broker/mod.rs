//! The handle that users start from.

mod health;
mod shutdown;
mod topology;

use std::{fmt, sync::Arc};

use futures::Stream;
use tokio::time::timeout_at;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub(crate) use self::shutdown::Participant;
use self::shutdown::Shutdown;
pub use self::{health::BrokerHealth, topology::QueueInfo};
use crate::{
    Error,
    connection::{BrokerSettings, Connector, Link},
    publisher::{Publisher, PublishingConnections},
    telemetry::{Event, Events},
    util::persist,
};

/// A RabbitMQ broker or cluster. It is cheap to clone, and reconnects by itself.
///
/// It opens up to three connections, each when it is first needed: one to declare, inspect and
/// count, one for publishers, and one for parking and replies. Each container has one more.
#[derive(Clone)]
pub struct Broker(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) admin: Link,
    pub(crate) publishing: Arc<PublishingConnections>,
    pub(crate) events: Events,
    /// Tells the running containers to stop.
    pub(crate) closing: CancellationToken,
    /// The tasks that end once `closing` is cancelled, and that may send until then.
    pub(crate) containers: TaskTracker,
    pub(crate) shutdown: Shutdown,
}

impl Broker {
    /// Connects to a URL such as `amqp://user:password@host:5672/vhost`, to a list of them,
    /// or by [`BrokerSettings`].
    ///
    /// # Errors
    /// If a URL is not valid, no broker answers, or the login is refused. Set
    /// [`startup_wait`](BrokerSettings::startup_wait) to keep trying.
    pub async fn connect(settings: impl Into<BrokerSettings>) -> Result<Self, Error> {
        let broker = Self::unconnected(settings.into())?;
        persist(broker.settings().startup_wait, || broker.0.admin.connection()).await?;
        Ok(broker)
    }

    pub(crate) fn unconnected(settings: BrokerSettings) -> Result<Self, Error> {
        let (connector, events) = (Arc::new(Connector::new(settings)?), Events::new());
        Ok(Self(Arc::new(Shared {
            admin: Link::new(&connector, "admin"),
            publishing: Arc::new(PublishingConnections::new(&connector, &events)),
            events,
            closing: CancellationToken::new(),
            containers: TaskTracker::new(),
            shutdown: Shutdown::new(&connector.settings),
        })))
    }

    pub(crate) fn settings(&self) -> &BrokerSettings {
        &self.0.admin.connector.settings
    }

    /// A publisher with the default settings.
    pub fn publisher(&self) -> Publisher {
        Publisher::new(Arc::clone(&self.0.publishing))
    }

    /// The events of this broker and of its containers, until it is closed. A subscriber that falls
    /// behind gets [`Event::Missed`], and slows nothing.
    pub fn events(&self) -> impl Stream<Item = Event> + Send + Unpin + use<> {
        self.0.events.subscribe(self.0.admin.closed())
    }

    /// Stops the containers gracefully, waits for the sends that have begun, and closes every
    /// connection. It closes the clones of this handle too.
    ///
    /// All of that shares one deadline, the
    /// [`shutdown_timeout`](BrokerSettings::shutdown_timeout), which counts from the first of the
    /// stops that came just before. A broker that has gone silent adds up to 3 s.
    pub async fn close(&self) {
        let shared = &self.0;
        let deadline = shared.shutdown.begin_close();
        shared.closing.cancel();
        shared.containers.close();
        // A listener may send until its call ends, which is at the deadline at the latest.
        let _ = timeout_at(deadline, shared.containers.wait()).await;
        tokio::join!(
            shared.containers.wait(),
            shared.publishing.close(deadline),
            shared.admin.close(),
        );
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker")
            .field("closed", &self.0.closing.is_cancelled())
            .finish_non_exhaustive()
    }
}
