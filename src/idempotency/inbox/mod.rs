//! The transactional inbox: a message's key commits together with its listener's writes.

mod call;
mod database;
mod entries;
mod handler;
mod rows;

use std::{fmt, sync::Arc, time::Duration};

use sqlx::Pool;

use self::database::{PROBE, dialect};
pub use self::handler::{InboxBatchHandler, InboxFn, InboxHandler};
use super::{DEFAULT_TIMEOUT, key::Keys, outage::Outage};
pub use crate::sql::Database as InboxDatabase;
use crate::{
    Delivery, Failure,
    sql::{Sessions, limited},
};

const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// No message waits for setting up or pruning, so they can wait longer for the database.
const DEFAULT_UPKEEP_TIMEOUT: Duration = Duration::from_secs(5);
/// Rows deleted in one statement, so that pruning holds no lock for long.
const PRUNE_STEP: u32 = 1000;
const PRUNE_EVERY: Duration = Duration::from_secs(3600);

/// Records each message id in the transaction that its listener writes in, so that those writes
/// happen exactly once, whatever crashes.
///
/// It takes your own [`sqlx`](super::sqlx) pool. Duplicates, missing keys, replies and outages are
/// treated as by [`Idempotent`](super::Idempotent).
///
/// ```no_run
/// # #[cfg(feature = "postgres")] mod example {
/// # use rabbit_listener::{ContainerBuilder, Failure, Json, idempotency::{Inbox, sqlx}};
/// async fn deposit(tx: &mut sqlx::PgConnection, Json(cents): Json<i64>) -> Result<(), Failure> {
///     sqlx::query("UPDATE till SET cents = cents + $1").bind(cents).execute(tx).await?;
///     Ok(())
/// }
///
/// # async fn example(builder: ContainerBuilder, pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
/// let inbox = Inbox::new("till", pool);
/// inbox.set_up().await?;
/// let container = builder.queue("deposits").handler(inbox.handler(deposit)).start().await?;
/// # Ok(()) } }
/// ```
pub struct Inbox<DB: InboxDatabase> {
    sessions: Sessions<DB>,
    keys: Keys,
    retention: Duration,
    timeout: Duration,
    upkeep_timeout: Duration,
    outage: Arc<Outage>,
}

impl<DB: InboxDatabase> Inbox<DB> {
    /// The SQL that [`set_up`](Self::set_up) runs, for those who keep their own migrations.
    pub const SCHEMA: &'static str = dialect::<DB>().schema;

    /// Keys belong to `consumer`, as with [`Idempotent::new`](super::Idempotent::new). Each running
    /// call takes a connection from `pool`.
    pub fn new(consumer: impl AsRef<str>, pool: Pool<DB>) -> Self {
        Self {
            sessions: Sessions::new(pool),
            keys: Keys::new(consumer.as_ref()),
            retention: DEFAULT_RETENTION,
            timeout: DEFAULT_TIMEOUT,
            upkeep_timeout: DEFAULT_UPKEEP_TIMEOUT,
            outage: Arc::default(),
        }
    }

    /// See [`Idempotent::key_by`](super::Idempotent::key_by).
    #[must_use]
    pub fn key_by<K: AsRef<[u8]>>(
        mut self,
        key: impl Fn(&Delivery) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        self.keys.set_function(key);
        self
    }

    /// Gives a message with no key a transaction and records nothing, instead of parking it. Such a
    /// message can take effect twice.
    #[must_use]
    pub fn allow_missing_key(mut self) -> Self {
        self.keys.allow_missing = true;
        self
    }

    /// Sets how long a key is safe from [`prune`](Self::prune). The default is 7 days.
    #[must_use]
    pub fn with_retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// Sets how long the database has for each of the inbox's own steps, such as giving a
    /// connection or committing. It does not limit the listener. The default is 3 seconds, and
    /// 5 for [`set_up`](Self::set_up) and [`prune`](Self::prune).
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, upkeep_timeout: timeout, ..self }
    }

    /// Makes a [`Handler`](crate::Handler) of a [function that takes the transaction](InboxFn).
    pub fn handler<F: InboxFn<DB, Args>, Args>(&self, function: F) -> InboxHandler<DB, F> {
        InboxHandler { inbox: self.clone(), function }
    }

    /// Makes a [`BatchHandler`](crate::BatchHandler) of the same kind of function. It is called for
    /// each new message of a batch in turn, and they share one transaction and one commit.
    ///
    /// If a call fails, the transaction rolls back and its messages are called again singly, which
    /// uses up no retry. A transaction takes up to 50 messages on PostgreSQL and 500 on SQLite, and
    /// a larger batch is split.
    pub fn batch_handler<F: InboxFn<DB, Args>, Args>(
        &self,
        function: F,
    ) -> InboxBatchHandler<DB, F> {
        InboxBatchHandler { inbox: self.clone(), function }
    }

    async fn ready(&self) -> Result<(), Failure> {
        self.sessions.query(PROBE, self.timeout).await.map(drop).map_err(call::outage)
    }

    /// Creates the table, unless it exists. Any number of processes can do so at once.
    ///
    /// # Errors
    /// If the database refuses, or does not answer in time.
    pub async fn set_up(&self) -> sqlx::Result<()> {
        self.sessions
            .set_up("rabbit_listener_inbox", PROBE, Self::SCHEMA, self.upkeep_timeout)
            .await
    }

    /// Deletes the keys of all consumers whose retention has passed, and returns how many. It works
    /// in steps of 1,000 rows, so calls go on meanwhile, and several processes can prune at once.
    ///
    /// # Errors
    /// If the database refuses, or does not answer in time. The earlier steps stay done.
    pub async fn prune(&self) -> sqlx::Result<u64> {
        let (step, mut total) = ([PRUNE_STEP.into()], 0);
        loop {
            let mut session = self.sessions.write(self.upkeep_timeout).await?;
            let delete = DB::execute(&mut session.connection, dialect::<DB>().prune, &[], &step);
            let deleted = limited(self.upkeep_timeout, delete).await?;
            session.end();
            total += deleted;
            if deleted < PRUNE_STEP.into() {
                return Ok(total);
            }
        }
    }

    /// [Prunes](Self::prune) now and then every hour, until the pool is closed. A failure is logged.
    /// Spawn it in every replica: `tokio::spawn(inbox.keep_pruned())`.
    pub fn keep_pruned(&self) -> impl Future<Output = ()> + Send + use<DB> {
        let inbox = self.clone();
        async move {
            let pruning = async {
                loop {
                    if let Err(error) = inbox.prune().await {
                        tracing::warn!(%error, "the inbox cannot be pruned; trying again in an hour");
                    }
                    tokio::time::sleep(PRUNE_EVERY).await;
                }
            };
            tokio::select! {
                biased;
                () = inbox.sessions.closed() => {}
                () = pruning => {}
            }
        }
    }
}

impl<DB: InboxDatabase> Clone for Inbox<DB> {
    fn clone(&self) -> Self {
        let (sessions, keys) = (self.sessions.clone(), self.keys.clone());
        Self { sessions, keys, outage: Arc::clone(&self.outage), ..*self }
    }
}

impl<DB: InboxDatabase> fmt::Debug for Inbox<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox")
            .field("database", &DB::NAME)
            .field("keys", &self.keys)
            .field("retention", &self.retention)
            .finish_non_exhaustive()
    }
}
