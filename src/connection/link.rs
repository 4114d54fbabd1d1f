//! A connection that is opened again when it is next needed.
//!
//! The futures of the layer below are boxed here. To prove that a user's future is `Send`, the
//! compiler walks all that it awaits, and lapin's types would take that past its recursion limit.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::FutureExt;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::Connector;
use crate::{
    Error, ErrorKind,
    amqp::{Ceilings, Channel, Connection, Inbox, Limit, OnBlocked},
    util::{after, lock},
};

/// Callers that ask this soon after a failed round share its error, so that a hundred workers do
/// not make a hundred attempts.
const FAILURE_SHARED_FOR: Duration = Duration::from_millis(200);
/// A broker at its limit of connections has logged each attempt in, and needs no more load.
const LIMIT_SHARED_FOR: Duration = Duration::from_secs(3);

/// Its users do the pacing: each call makes at most one round of the addresses.
pub(crate) struct Link {
    pub(crate) connector: Arc<Connector>,
    role: String,
    on_blocked: OnBlocked,
    pub(super) ceilings: Arc<Mutex<Ceilings>>,
    /// Notified when a limit has refused a channel, so that idle ones make room.
    pub(crate) crowded: Notify,
    current: Mutex<Option<Arc<Connection>>>,
    dialler: tokio::sync::Mutex<Dialler>,
    closed: CancellationToken,
}

struct Dialler {
    /// The addresses, with the one to try next at the front.
    order: Vec<usize>,
    /// Of the latest round, and until when it is shared.
    failure: Option<(Instant, Error)>,
}

impl Link {
    pub(crate) fn new(connector: &Arc<Connector>, role: impl Into<String>) -> Self {
        Self {
            connector: Arc::clone(connector),
            role: role.into(),
            on_blocked: Arc::new(|_| {}),
            ceilings: Arc::default(),
            crowded: Notify::new(),
            current: Mutex::new(None),
            dialler: Dialler { order: connector.order(), failure: None }.into(),
            closed: CancellationToken::new(),
        }
    }

    pub(crate) fn on_blocked(self, on_blocked: OnBlocked) -> Self {
        Self { on_blocked, ..self }
    }

    pub(crate) async fn connection(&self) -> Result<Arc<Connection>, Error> {
        let closed = || Error::new(ErrorKind::Closed, "the broker handle is closed");
        if let Some(connection) = self.live() {
            return Ok(connection);
        }
        // Boxed, or every future that might reconnect would be as large as one that does.
        self.closed
            .run_until_cancelled(self.reconnect())
            .boxed()
            .await
            .unwrap_or_else(|| Err(closed()))
    }

    /// Opens a channel whose inbox has room for at least `capacity` events.
    pub(crate) async fn channel(&self, capacity: usize) -> Result<(Channel, Inbox), Error> {
        self.look_for_room();
        self.connection().await?.channel(capacity).boxed().await.inspect_err(|error| {
            if matches!(error.kind(), ErrorKind::InvalidSettings | ErrorKind::Refused) {
                self.crowded.notify_waiters();
            }
        })
    }

    /// Does one job on a channel of its own, so that a refusal harms nothing else. At the
    /// connection's limit of channels, jobs wait in turn.
    pub(crate) async fn with_channel<T>(
        &self,
        job: impl AsyncFnOnce(&Channel) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.look_for_room();
        let limit = self.connector.settings.timeout;
        let (deadline, late) = (after(Instant::now(), limit), |_| Error::unanswered(limit));
        let connection = timeout_at(deadline, self.connection()).await.map_err(late)??;
        let slot = connection.brief_slot(deadline).boxed().await?;
        let work = async { job(&connection.channel_in(slot, 1).boxed().await?.0).await };
        timeout_at(deadline, work).await.map_err(late)?
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.live().is_some()
    }

    pub(crate) fn blocked(&self) -> Option<String> {
        self.live()?.blocked()
    }

    /// Cancelled when the link is closed.
    pub(crate) fn closed(&self) -> CancellationToken {
        self.closed.clone()
    }

    /// Closes the connection for good.
    pub(crate) async fn close(&self) {
        self.closed.cancel();
        let current = lock(&self.current).take();
        if let Some(connection) = current {
            connection.close().boxed().await;
        }
    }

    fn live(&self) -> Option<Arc<Connection>> {
        lock(&self.current).clone().filter(|connection| connection.is_open())
    }

    async fn reconnect(&self) -> Result<Arc<Connection>, Error> {
        let mut dialler = self.dialler.lock().await;
        if let Some(connection) = self.live() {
            return Ok(connection);
        }
        if let Some((_, error)) =
            dialler.failure.as_ref().filter(|(until, _)| Instant::now() < *until)
        {
            return Err(error.clone());
        }
        let mut errors = Vec::new();
        for _ in 0..dialler.order.len() {
            let address = dialler.order[0];
            // Even an address that answers goes to the back: if its connection dies, suspect it.
            dialler.order.rotate_left(1);
            let (on_blocked, ceilings) = (Arc::clone(&self.on_blocked), Arc::clone(&self.ceilings));
            match self.connector.connect(address, &self.role, on_blocked, ceilings).await {
                Ok(connection) => return Ok(Arc::clone(lock(&self.current).insert(connection))),
                Err(error) => errors.push(error),
            }
        }
        // A node that answered and refused says more than one that is down.
        errors.sort_by_cached_key(|error| {
            (matches!(error.kind(), ErrorKind::Connection | ErrorKind::Timeout), error.to_string())
        });
        let error = match errors.as_slice() {
            [only] => only.clone(),
            all => Error::new(
                all[0].kind(),
                all.iter().map(Error::to_string).collect::<Vec<_>>().join("; "),
            ),
        };
        let shared =
            if Limit::of(&error).is_some() { LIMIT_SHARED_FOR } else { FAILURE_SHARED_FOR };
        dialler.failure = Some((Instant::now() + shared, error.clone()));
        Err(error)
    }
}
