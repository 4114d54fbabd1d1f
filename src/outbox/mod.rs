//! The transactional outbox: a message goes out if and only if your transaction commits.
//!
//! ```no_run
//! # #[cfg(feature = "postgres")] mod example {
//! use rabbit_listener::{Broker, Destination, Message, outbox::{Outbox, sqlx}};
//!
//! # async fn example(broker: Broker, pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
//! let outbox = Outbox::new(pool.clone());
//! outbox.set_up().await?;
//! let relay = outbox.relay(&broker).start().await?;
//!
//! let mut tx = pool.begin().await?;
//! sqlx::query("INSERT INTO orders (customer) VALUES (7)").execute(&mut *tx).await?;
//! let placed = Message::text("placed").with_key("customer-7");
//! outbox.send(&mut tx, Destination::queue("orders"), placed).await?;
//! tx.commit().await?;
//! # Ok(()) } }
//! ```

mod dialect;
mod entry;
mod refused;
mod relay;
mod unsent;

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

/// The version of `sqlx` whose pools [`Outbox`] takes.
pub use sqlx;

pub(crate) use self::unsent::Unsent;
use self::{entry::Entry, relay::Expected};
pub use self::{
    refused::{Refused, RefusedMessage},
    relay::{Relay, RelayBuilder, RelayHealth, RelayState},
};
pub use crate::sql::Database as OutboxDatabase;
use crate::{
    Broker, Destination, Error, ErrorKind, IntoDestination, Message, TypedMessage,
    error::ensure,
    sql::{Database, Sessions},
};

/// How long the database has for each of the outbox's own steps.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Far within what both databases' timestamps can hold.
const FARTHEST: Duration = Duration::from_secs(1000 * 365 * 86_400);

/// Keeps messages in your database, in your transactions, until a [`Relay`] has sent them.
///
/// It is cheap to clone. Write through clones of the one whose relay runs in this process, and a
/// message leaves within milliseconds of its commit.
pub struct Outbox<DB: OutboxDatabase> {
    sessions: Sessions<DB>,
    expected: Arc<Expected>,
}

impl<DB: OutboxDatabase> Outbox<DB> {
    /// The SQL that [`set_up`](Self::set_up) runs, for those who keep their own migrations.
    pub const SCHEMA: &'static str =
        DB::KIND.pick(include_str!("postgres.sql"), include_str!("sqlite.sql"));

    /// An outbox in the database of an [`sqlx`] pool. A relay takes a connection only for each of
    /// its steps.
    pub fn new(pool: sqlx::Pool<DB>) -> Self {
        Self { sessions: Sessions::new(pool), expected: Arc::default() }
    }

    /// Creates the tables, unless they exist. Any number of processes can do so at once.
    ///
    /// # Errors
    /// If the database refuses, or does not answer within 5 s.
    pub async fn set_up(&self) -> Result<(), Error> {
        let probe = dialect::probe(DB::KIND);
        let set_up = self.sessions.set_up(dialect::READY, &probe, Self::SCHEMA, TIMEOUT);
        set_up.await.map_err(failed("the outbox cannot be set up"))
    }

    /// Adds a message to `transaction`, and returns its id. It is sent once that commits. With
    /// `None`, it goes to its own destination.
    ///
    /// Messages with the same [key](Message::with_key) arrive in the order of their commits.
    ///
    /// # Errors
    /// If no broker could take the message, which leaves the transaction as it was, or if the
    /// database fails.
    pub async fn send(
        &self,
        transaction: &mut DB::Connection,
        destination: impl IntoDestination,
        message: Message,
    ) -> Result<String, Error> {
        let Entry { id, key, keyed, record } = Entry::new(destination.into_destination(), message)?;
        let rows =
            DB::fetch(transaction, dialect::insert(DB::KIND, keyed), &[&record], &[key]).await;
        let row =
            rows.and_then(|rows| DB::number(rows.first().ok_or(sqlx::Error::RowNotFound)?, 0));
        self.expected.add(row.map_err(failed(NOT_STORED))?, key);
        Ok(id)
    }

    /// [Sends](Self::send) a typed message to its usual destination.
    ///
    /// # Errors
    /// As `send`.
    pub async fn publish<T: TypedMessage>(
        &self,
        transaction: &mut DB::Connection,
        value: &T,
    ) -> Result<String, Error> {
        self.send(transaction, None, Message::typed(value)?).await
    }

    /// [Schedules](Self::send_after) a typed message for its usual destination.
    ///
    /// # Errors
    /// As `send_after`.
    pub async fn publish_after<T: TypedMessage>(
        &self,
        transaction: &mut DB::Connection,
        wait: Duration,
        value: &T,
    ) -> Result<String, Error> {
        self.send_after(transaction, wait, None, Message::typed(value)?).await
    }

    /// As [`send`](Self::send), but not before `wait` has passed on the database's clock. The
    /// message takes its place among those of its key when it falls due, and its timestamp says
    /// when that is.
    ///
    /// # Errors
    /// As `send`, or if the wait is over a thousand years.
    pub async fn send_after(
        &self,
        transaction: &mut DB::Connection,
        wait: Duration,
        destination: impl IntoDestination,
        message: Message,
    ) -> Result<String, Error> {
        self.schedule(transaction, [Duration::ZERO, wait], destination.into_destination(), message)
            .await
    }

    /// As [`send_after`](Self::send_after), but not before the database's clock shows `time`. A time
    /// that has passed means now.
    ///
    /// # Errors
    /// As `send_after`.
    pub async fn send_at(
        &self,
        transaction: &mut DB::Connection,
        time: impl Into<SystemTime>,
        destination: impl IntoDestination,
        message: Message,
    ) -> Result<String, Error> {
        let time = time.into().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        self.schedule(transaction, [time, Duration::ZERO], destination.into_destination(), message)
            .await
    }

    /// It is due at the later of a Unix time and the end of a wait.
    async fn schedule(
        &self,
        transaction: &mut DB::Connection,
        due: [Duration; 2],
        destination: Option<Destination>,
        mut message: Message,
    ) -> Result<String, Error> {
        ensure!(
            due.iter().all(|part| *part <= FARTHEST),
            InvalidInput,
            "a message can be scheduled at most a thousand years ahead"
        );
        // Or it would look as if it had waited in a backlog.
        let at = (SystemTime::UNIX_EPOCH + due[0]).max(SystemTime::now() + due[1]);
        message = if message.timestamp().is_none() { message.with_timestamp(at) } else { message };
        let Entry { id, key, record, .. } = Entry::new(destination, message)?;
        let [time, wait] = due.map(crate::message::millis);
        let sql = dialect::schedule(DB::KIND);
        let stored =
            DB::execute(transaction, sql, &[&record, id.as_bytes()], &[key, time, wait]).await;
        stored.map(|_| id).map_err(failed(NOT_STORED))
    }

    /// Takes back the scheduled messages with this id, and returns whether that was in time. If so,
    /// and `transaction` commits, they are never sent.
    ///
    /// # Errors
    /// If the database fails.
    pub async fn cancel(&self, transaction: &mut DB::Connection, id: &str) -> Result<bool, Error> {
        let cancelled = DB::execute(transaction, dialect::CANCEL, &[id.as_bytes()], &[]).await;
        cancelled.map(|rows| rows > 0).map_err(failed("the message cannot be cancelled"))
    }

    /// Begins to build the relay that sends this outbox's messages to `broker`. Run one in every
    /// replica.
    pub fn relay(&self, broker: &Broker) -> RelayBuilder<DB> {
        RelayBuilder::new(self.clone(), broker.clone())
    }

    /// The messages that the broker has refused.
    pub fn refused(&self) -> Refused<DB> {
        Refused::new(self.sessions.clone())
    }
}

const NOT_STORED: &str = "the message cannot be stored in the outbox";

fn failed(what: &'static str) -> impl Fn(sqlx::Error) -> Error {
    move |error| Error::caused(ErrorKind::Database, what, error)
}

impl<DB: Database> Clone for Outbox<DB> {
    fn clone(&self) -> Self {
        Self { sessions: self.sessions.clone(), expected: Arc::clone(&self.expected) }
    }
}

impl<DB: Database> fmt::Debug for Outbox<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("database", &DB::NAME).finish_non_exhaustive()
    }
}
