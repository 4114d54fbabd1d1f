//! All that differs between PostgreSQL and SQLite.

use async_trait::async_trait;

/// A database that an [`Inbox`](super::Inbox) can be in: `sqlx::Postgres` or `sqlx::Sqlite`.
pub trait InboxDatabase: sqlx::Database + Driver {}

/// It cannot be named outside the crate, which seals [`InboxDatabase`].
#[async_trait]
pub trait Driver: sqlx::Database {
    const DIALECT: Dialect;

    /// Returns how many rows it changed.
    async fn execute(
        connection: &mut Self::Connection,
        sql: &'static str,
        bytes: &[&[u8]],
        numbers: &[i64],
    ) -> sqlx::Result<u64>;

    async fn script(connection: &mut Self::Connection, sql: &'static str) -> sqlx::Result<()>;

    async fn find(connection: &mut Self::Connection, key: &[u8]) -> sqlx::Result<Option<Vec<u8>>>;
}

#[derive(Debug)]
pub struct Dialect {
    pub(super) schema: &'static str,
    pub(super) begin: &'static str,
    /// Makes other processes' set-up wait until this transaction ends.
    pub(super) lock_set_up: Option<&'static str>,
    /// Takes the key, its record, the retention in milliseconds and a hash of the key. It inserts
    /// nothing if the key is finished or running.
    pub(super) insert: &'static str,
    /// Deletes up to `$1` expired rows.
    pub(super) prune: &'static str,
    /// It has one writer at a time, and a connection cannot fall silent.
    pub(super) embedded: bool,
    /// Gives a row if the server ends sessions whose transaction has lasted `$1` milliseconds.
    pub(super) outlasted: Option<&'static str>,
}

pub(super) const PROBE: &str = "SELECT key, record, expires_at FROM rabbit_listener_inbox LIMIT 0";
pub(super) const UPDATE: &str = "UPDATE rabbit_listener_inbox SET record = $2 WHERE key = $1";
const FIND: &str = "SELECT record FROM rabbit_listener_inbox WHERE key = $1";

#[cfg(feature = "postgres")]
const POSTGRES: Dialect = Dialect {
    schema: include_str!("postgres.sql"),
    begin: "BEGIN",
    // `IF NOT EXISTS` alone fails when two sessions race.
    lock_set_up: Some("SELECT pg_advisory_xact_lock(hashtext('rabbit_listener_inbox'))"),
    // The primary key is what makes it safe. The advisory lock only keeps a duplicate from holding
    // a connection until the first call ends. A retention is cut to what a timestamp can hold.
    insert: "INSERT INTO rabbit_listener_inbox (key, record, expires_at)
        SELECT $1, $2, now() + least($3, 1e14) * interval '1 millisecond'
        WHERE pg_try_advisory_xact_lock($4) ON CONFLICT (key) DO NOTHING",
    prune: "DELETE FROM rabbit_listener_inbox WHERE key = ANY (ARRAY(
        SELECT key FROM rabbit_listener_inbox WHERE expires_at <= now()
        LIMIT $1 FOR UPDATE SKIP LOCKED))",
    embedded: false,
    outlasted: Some(
        "SELECT 1 FROM pg_settings
        WHERE CASE WHEN name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')
            THEN setting::bigint BETWEEN 1 AND $1 END",
    ),
};

#[cfg(feature = "sqlite")]
const SQLITE: Dialect = Dialect {
    schema: include_str!("sqlite.sql"),
    // A transaction that began as a reader can be refused the write lock without any wait.
    begin: "BEGIN IMMEDIATE",
    lock_set_up: None,
    insert: "INSERT INTO rabbit_listener_inbox (key, record, expires_at)
        VALUES ($1, $2, unixepoch() + ($3 + 999) / 1000) ON CONFLICT (key) DO NOTHING",
    prune: "DELETE FROM rabbit_listener_inbox WHERE rowid IN (
        SELECT rowid FROM rabbit_listener_inbox WHERE expires_at < unixepoch() LIMIT $1)",
    embedded: true,
    outlasted: None,
};

/// Generic code would need a dozen of sqlx's bounds, and every user's signature would repeat them.
macro_rules! driver {
    ($database:ty, $dialect:expr) => {
        impl InboxDatabase for $database {}

        #[async_trait]
        impl Driver for $database {
            const DIALECT: Dialect = $dialect;

            async fn execute(
                connection: &mut Self::Connection,
                sql: &'static str,
                bytes: &[&[u8]],
                numbers: &[i64],
            ) -> sqlx::Result<u64> {
                let query = bytes.iter().fold(sqlx::query(sql), |query, value| query.bind(*value));
                let query = numbers.iter().fold(query, |query, value| query.bind(*value));
                Ok(query.execute(connection).await?.rows_affected())
            }

            async fn script(
                connection: &mut Self::Connection,
                sql: &'static str,
            ) -> sqlx::Result<()> {
                sqlx::Executor::execute(connection, sql).await.map(drop)
            }

            async fn find(
                connection: &mut Self::Connection,
                key: &[u8],
            ) -> sqlx::Result<Option<Vec<u8>>> {
                sqlx::query_scalar(FIND).bind(key).fetch_optional(connection).await
            }
        }
    };
}
#[cfg(feature = "postgres")]
driver!(sqlx::Postgres, POSTGRES);
#[cfg(feature = "sqlite")]
driver!(sqlx::Sqlite, SQLITE);
