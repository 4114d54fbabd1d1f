//! The inbox's statements.

use crate::sql::Database;

#[derive(Debug)]
pub(super) struct Dialect {
    pub(super) schema: &'static str,
    /// Takes the key, its record, the retention in milliseconds and a hash of the key. It inserts
    /// nothing if the key is finished or running.
    pub(super) insert: &'static str,
    /// Takes the keys end to end, their record, a JSON array of each one's start, length and hash,
    /// and the retention. It returns the keys that it inserted.
    pub(super) insert_many: &'static str,
    /// A larger batch is split into several transactions.
    pub(super) most_messages: usize,
    pub(super) guard: Option<Guard>,
    /// Deletes up to `$1` expired rows.
    pub(super) prune: &'static str,
    /// Gives a row if the server ends sessions whose transaction has lasted `$1` milliseconds.
    pub(super) outlasted: Option<&'static str>,
}

/// Some errors make SQLite roll back. If the listener ignores one, each statement of the batch's
/// later calls would commit by itself, without its key.
#[derive(Debug)]
pub(super) struct Guard {
    pub(super) set: &'static str,
    /// Fails if the transaction has ended since `set`.
    pub(super) check: &'static str,
}

pub(super) const PROBE: &str = "SELECT key, record, expires_at FROM rabbit_listener_inbox LIMIT 0";
pub(super) const UPDATE: &str = "UPDATE rabbit_listener_inbox SET record = $2 WHERE key = $1";
pub(super) const DELETE: &str = "DELETE FROM rabbit_listener_inbox WHERE key = $1";
pub(super) const FIND: &str = "SELECT record FROM rabbit_listener_inbox WHERE key = $1";

const POSTGRES: Dialect = Dialect {
    schema: include_str!("postgres.sql"),
    // The primary key is what makes it safe. The advisory lock only keeps a duplicate from holding
    // a connection until the first call ends. A retention is cut to what a timestamp can hold.
    insert: "INSERT INTO rabbit_listener_inbox (key, record, expires_at)
        SELECT $1, $2, now() + least($3, 1e14) * interval '1 millisecond'
        WHERE pg_try_advisory_xact_lock($4) ON CONFLICT (key) DO NOTHING",
    insert_many: "INSERT INTO rabbit_listener_inbox (key, record, expires_at)
        SELECT substr($1, (place ->> 0)::int, (place ->> 1)::int), $2,
            now() + least($4, 1e14) * interval '1 millisecond'
        FROM jsonb_array_elements(encode($3, 'escape')::jsonb) AS place
        WHERE pg_try_advisory_xact_lock((place ->> 2)::bigint)
        ON CONFLICT (key) DO NOTHING RETURNING key",
    // Each key takes a lock from a table that the whole server shares, and which by default has room
    // for 64 a connection.
    most_messages: 50,
    guard: None,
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
    // Without a `WHERE`, `ON` would be read as part of a join.
    insert_many: "INSERT INTO rabbit_listener_inbox (key, record, expires_at)
        SELECT substr($1, value ->> 0, value ->> 1), $2, unixepoch() + ($4 + 999) / 1000
        FROM json_each(CAST($3 AS TEXT)) WHERE true ON CONFLICT (key) DO NOTHING RETURNING key",
    // Every other writer waits for the transaction.
    most_messages: 500,
    guard: Some(Guard {
        set: "SAVEPOINT rabbit_listener_batch",
        check: "RELEASE rabbit_listener_batch; SAVEPOINT rabbit_listener_batch",
    }),
    prune: "DELETE FROM rabbit_listener_inbox WHERE rowid IN (
        SELECT rowid FROM rabbit_listener_inbox WHERE expires_at < unixepoch() LIMIT $1)",
    outlasted: None,
};

pub(super) const fn dialect<DB: Database>() -> &'static Dialect {
    DB::KIND.pick(&POSTGRES, &SQLITE)
}
