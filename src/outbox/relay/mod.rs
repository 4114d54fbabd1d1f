//! The task that sends an outbox's messages.

mod cursor;
mod expected;
mod lease;
mod pump;
mod route;
mod sends;
mod shards;
mod status;
mod store;
mod window;

use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::future::BoxFuture;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::{CancellationToken, DropGuard};

pub(super) use self::expected::Expected;
pub use self::status::{RelayHealth, RelayState};
use self::{lease::Lease, pump::Pump, sends::Sends, status::Status, store::Store};
use super::{Outbox, TIMEOUT, dialect::probe, failed};
use crate::{
    Broker, ContainerGroup, Error, ErrorKind,
    container::Companion,
    error::ensure,
    sql::Database,
    util::{lock, persist},
};

/// What is not confirmed by then is sent again by another relay, so a stop need not wait long.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// Even a stop with no time left has this long to hand its shards on.
const LEAVING: Duration = Duration::from_secs(1);
const COUNT_EVERY: Duration = Duration::from_secs(1);
/// Counting a large backlog takes at most this part of the time.
const COUNTING_PART: u32 = 20;

/// Starts a [`Relay`].
#[derive(Debug)]
#[must_use]
pub struct RelayBuilder<DB: Database> {
    outbox: Outbox<DB>,
    broker: Broker,
}

impl<DB: Database> RelayBuilder<DB> {
    pub(super) fn new(outbox: Outbox<DB>, broker: Broker) -> Self {
        Self { outbox, broker }
    }

    /// Starts the relay, and resolves once it has joined the others. It needs the broker only when
    /// there is something to send.
    ///
    /// # Errors
    /// If the database fails or has no outbox, or the broker handle is closed. Set
    /// [`startup_wait`](crate::BrokerSettings::startup_wait) to keep trying.
    pub async fn start(self) -> Result<Relay, Error> {
        let Self { outbox, broker } = self;
        ensure!(!broker.0.closing.is_cancelled(), Closed, "the broker handle is closed");
        let probe = probe(DB::KIND);
        let found =
            persist(broker.settings().startup_wait, || outbox.sessions.query(&probe, TIMEOUT));
        found
            .await
            .map_err(failed("the relay cannot read the outbox; has `set_up` been called?"))?;

        let shared = Arc::new(Shared {
            status: Status::new(broker.0.events.clone()),
            stopping: broker.0.closing.child_token(),
            stopped: CancellationToken::new(),
            limit: Mutex::new(STOP_TIMEOUT),
        });
        let _orphan = Arc::new(shared.stopping.clone().drop_guard());
        let (started, start) = oneshot::channel();
        broker.0.containers.spawn(run(outbox, broker.clone(), Arc::clone(&shared), started));
        let stopped = || Error::new(ErrorKind::Closed, "the broker handle is closed");
        start.await.map_err(|_| stopped())??;
        Ok(Relay { shared, _orphan })
    }
}

/// Sends an [`Outbox`]'s messages, and deletes each once the broker has confirmed it. It keeps
/// trying through any outage.
///
/// Run one in every replica. They share the keys evenly with no coordinator, and a dead one's share
/// moves on within 10 s.
///
/// The handle is cheap to clone. Dropping the last one stops the relay, and so does closing its
/// [`Broker`].
#[derive(Clone)]
#[must_use = "dropping the relay stops it"]
pub struct Relay {
    shared: Arc<Shared>,
    _orphan: Arc<DropGuard>,
}

struct Shared {
    status: Status,
    stopping: CancellationToken,
    stopped: CancellationToken,
    /// On its stop.
    limit: Mutex<Duration>,
}

impl Relay {
    /// The current state. It asks nobody, so it is cheap enough for any probe.
    pub fn health(&self) -> RelayHealth {
        self.shared.status.health()
    }

    /// Waits up to 5 s for the confirms of what it has sent, and hands its share to the other
    /// relays. Whatever it has not sent stays in the outbox.
    pub async fn stop(&self) {
        self.stop_within(STOP_TIMEOUT).await;
    }
}

impl Companion for Relay {
    fn is_ready(&self) -> bool {
        self.health().is_ready()
    }

    fn is_live(&self) -> bool {
        self.health().is_live()
    }

    fn stop_within(&self, limit: Duration) -> BoxFuture<'_, ()> {
        *lock(&self.shared.limit) = limit.min(STOP_TIMEOUT);
        self.shared.stopping.cancel();
        Box::pin(self.shared.stopped.cancelled())
    }
}

impl ContainerGroup {
    /// Makes the group stop `relay` too, after its containers and within the same deadline. The
    /// group is then ready only while the relay is.
    pub fn with_relay(self, relay: Relay) -> Self {
        self.with_companion(relay)
    }

    /// The health of the first relay that the group was [given](Self::with_relay).
    pub fn relay_health(&self) -> Option<RelayHealth> {
        self.companion().map(Relay::health)
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Relay").field(&self.health()).finish()
    }
}

fn database_failed(error: sqlx::Error) -> Error {
    failed("the outbox's database failed")(error)
}

/// Marks the relay as stopped however its task ends.
struct Running(Arc<Shared>);

impl Drop for Running {
    fn drop(&mut self) {
        let mut state = self.0.status.state();
        (state.stopped, state.lease) = (true, None);
        self.0.stopped.cancel();
    }
}

async fn run<DB: Database>(
    Outbox { sessions, expected }: Outbox<DB>,
    broker: Broker,
    shared: Arc<Shared>,
    started: oneshot::Sender<Result<(), Error>>,
) {
    let Running(shared) = &Running(shared);
    let Shared { status, stopping, limit, .. } = &**shared;
    let mut participant = broker.0.shutdown.join(Duration::ZERO);
    let store = Store(sessions);
    let mut lease = Lease::new(&store, status);
    let joined = stopping.run_until_cancelled(lease.take()).await.unwrap_or(Ok(()));
    let failed = joined.is_err();
    let _ = started.send(joined.map_err(database_failed));
    if failed {
        return;
    }

    let mut pump = Pump::new(&store, status, &expected, Sends::new(&broker, status));
    let deadline = std::sync::OnceLock::new();
    let relay = async {
        pump.run(stopping).await;
        let patience = deadline.get().map_or(Duration::ZERO, |end| *end - Instant::now());
        pump.finish(patience).await
    };
    let overdue = async {
        stopping.cancelled().await;
        let limit = broker.0.shutdown.cap(*lock(limit));
        sleep_until(*deadline.get_or_init(|| participant.stop_within(limit)) + LEAVING / 2).await;
    };
    let connection = broker.0.publishing.relay_channel();
    tokio::select! {
        biased;
        () = overdue => {}
        _ = relay => {}
        () = async { lease.keep(&connection).await } => {}
        () = count(&store, status) => {}
    }
    let _ = tokio::time::timeout(LEAVING / 2, lease.leave()).await;
}

/// Keeps the backlog that health shows up to date. The other loops report an outage.
async fn count<DB: Database>(store: &Store<DB>, status: &Status) {
    loop {
        let began = Instant::now();
        let counted = store.backlog().await.map(|backlog| status.show(backlog));
        let took = counted.map_or(Duration::ZERO, |()| began.elapsed());
        sleep(COUNT_EVERY.max(took * COUNTING_PART)).await;
    }
}
