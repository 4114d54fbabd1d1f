//! The inbox's statements.

use crate::sql::Database;

#[derive(Debug)]
pub(super) struct Dialect {
    pub(super) schema: &'static str,
    /// Takes the key, its record, the retention in milliseconds and a hash of the key. It inserts
    /// nothing if the key is finished or running.
    pub(super) insert: &'static str,
    /// Deletes up to `$1` expired rows.
    pub(super) prune: &'static str,
    /// Gives a row if the server ends sessions whose transaction has lasted `$1` milliseconds.
    pub(super) outlasted: Option<&'static str>,
}

pub(super) const PROBE: &str = "SELECT key, record, expires_at FROM rabbit_listener_inbox LIMIT 0";
pub(super) const UPDATE: &str = "UPDATE rabbit_listener_inbox SET record = $2 WHERE key = $1";
pub(super) const FIND: &str = "SELECT record FROM rabbit_listener_inbox WHERE key = $1";

const POSTGRES: Dialect = Dialect {
    schema: include_str!("postgres.sql"),
    // The primary key is what makes it safe. The advisory lock only keeps a duplicate from holding
    // a connection until the first call ends. A retention is cut to what a timestamp can hold.
    insert: "INSERT INTO rabbit_listener_inbox (key, record, expires_at)
        SELECT $1, $2, now() + least($3, 1e14) * interval '1 millisecond'
        WHERE pg_try_advisory_xact_lock($4) ON CONFLICT (key) DO NOTHING",
    prune: "DELETE FROM rabbit_listener_inbox WHERE key = ANY (ARRAY(
        SELECT key FROM rabbit_listener_inbox WHERE expires_at <= now()
        LIMIT $1 FOR UPDATE SKIP LOCKED))",
    outlasted: Some(
        "SELECT 1 FROM pg_settings
        WHERE CASE WHEN name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')
            THEN setting::bigint BETWEEN 1 AND $1 END",
    ),
};

const SQLITE: Dialect = Dialect {
    schema: include_str!("sqlite.sql"),
    insert: "INSERT INTO rabbit_listener_inbox (key, record, expires_at)
        VALUES ($1, $2, unixepoch() + ($3 + 999) / 1000) ON CONFLICT (key) DO NOTHING",
    prune: "DELETE FROM rabbit_listener_inbox WHERE rowid IN (
        SELECT rowid FROM rabbit_listener_inbox WHERE expires_at < unixepoch() LIMIT $1)",
    outlasted: None,
};

pub(super) const fn dialect<DB: Database>() -> &'static Dialect {
    DB::KIND.pick(&POSTGRES, &SQLITE)
}
