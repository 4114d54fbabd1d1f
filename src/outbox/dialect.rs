//! The outbox's tables, the statements of a user's transaction, and the parts of SQL that differ
//! between the databases.

use std::{fmt::Write, time::Duration};

use crate::{message::millis, sql::Kind};

/// Messages that may be sent, in the order of their ids.
pub(super) const READY: &str = "rabbit_listener_outbox";
pub(super) const SCHEDULED: &str = "rabbit_listener_outbox_scheduled";
/// Messages that the broker has refused, and those of their keys behind them. Only the first of a
/// key has a `due_at`.
pub(super) const HELD: &str = "rabbit_listener_outbox_held";
pub(super) const RELAYS: &str = "rabbit_listener_outbox_relays";

pub(super) const CANCEL: &str =
    "DELETE FROM rabbit_listener_outbox_scheduled WHERE message_id = $1";

/// Fails unless the outbox has been set up.
pub(super) fn probe(kind: Kind) -> String {
    let trigger = "DO $$ BEGIN
        PERFORM FROM pg_trigger WHERE tgrelid = 'rabbit_listener_outbox'::regclass
            AND tgname = 'rabbit_listener_outbox_order' AND tgenabled <> 'D';
        IF NOT FOUND THEN
            RAISE 'the trigger rabbit_listener_outbox_order, which keeps order, is missing or disabled';
        END IF;
    END $$";
    let trigger = kind.pick(trigger, "");
    format!("SELECT 1 FROM {READY}, {SCHEDULED}, {HELD}, {RELAYS} LIMIT 0; {trigger}")
}

/// Takes the record and the key, and gives the id.
pub(super) fn insert(kind: Kind, keyed: bool) -> &'static str {
    // It notes the key for the trigger that puts the row in commit order. PostgreSQL has room for
    // only a few thousand locks, so past about 200 keys the trigger locks all at once.
    const NOTING: &str = "INSERT INTO rabbit_listener_outbox (message, key) SELECT $1, $2
        FROM (SELECT current_setting('rabbit_listener.keys', true) AS noted) AS setting
        WHERE set_config('rabbit_listener.keys', CASE
            WHEN coalesce(noted, '') = '' THEN $2::text
            WHEN $2::text = ANY (string_to_array(noted, ',')) THEN noted
            WHEN noted = 'all' OR length(noted) > 4000 THEN 'all'
            ELSE noted || ',' || $2 END, true) IS NOT NULL
        RETURNING id";
    const PLAIN: &str =
        "INSERT INTO rabbit_listener_outbox (message, key) VALUES ($1, $2) RETURNING id";
    if keyed { kind.pick(NOTING, PLAIN) } else { PLAIN }
}

/// Takes the record, the message's id, the key, a Unix time and a wait, both in milliseconds.
pub(super) fn schedule(kind: Kind) -> &'static str {
    kind.pick(
        "INSERT INTO rabbit_listener_outbox_scheduled (message, message_id, key, due_at)
        VALUES ($1, $2, $3, greatest(
            to_timestamp(0) + $4 * interval '1 millisecond',
            clock_timestamp() + $5 * interval '1 millisecond'))",
        // Its clock is cut to whole milliseconds.
        "INSERT INTO rabbit_listener_outbox_scheduled (message, message_id, key, due_at)
        VALUES ($1, $2, $3, max($4 / 1000.0, unixepoch('subsec') + ($5 + 1) / 1000.0))",
    )
}

impl Kind {
    /// The database's time, once `wait` has passed.
    pub(super) fn after(self, wait: Duration) -> String {
        let millis = millis(wait);
        match self {
            Self::Postgres => format!("(now() + interval '{millis} milliseconds')"),
            Self::Sqlite => format!("(unixepoch('subsec') + {millis} / 1000.0)"),
        }
    }

    pub(super) fn now(self) -> &'static str {
        self.pick("now()", "unixepoch('subsec')")
    }

    /// A time as Unix milliseconds, rounded.
    pub(super) fn unix_millis(self, time: &str) -> String {
        let seconds = self.pick("extract(epoch FROM ", "(");
        format!("CAST(round({seconds}{time}) * 1000) AS BIGINT)")
    }

    pub(super) fn age_in_millis(self, time: &str) -> String {
        [self.now(), time].map(|time| self.unix_millis(time)).join(" - ")
    }

    /// Any text as a literal, which has only hex digits between its quotes.
    pub(super) fn text(self, text: &str) -> String {
        let mut hex = String::new();
        // PostgreSQL's text cannot hold a NUL.
        text.replace('\0', "\u{FFFD}").bytes().for_each(|byte| _ = write!(hex, "{byte:02x}"));
        match self {
            Self::Postgres => format!("convert_from(decode('{hex}', 'hex'), 'UTF8')"),
            Self::Sqlite => format!("CAST(X'{hex}' AS TEXT)"),
        }
    }

    /// Goes in front of statements that read rows. A table that is nearly always empty, and at times
    /// huge, gives the planner no statistics to go by.
    pub(super) fn preamble(self) -> &'static str {
        self.pick(
            "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;
            SET LOCAL bytea_output = hex;",
            "",
        )
    }

    /// A condition that holds for the first rows of `table`: those that pass `filter`, in `order`, up to
    /// `rows` of them or about this many `bytes`. There is always one, however large. `lock` ends the
    /// query that finds them.
    pub(super) fn first(
        self,
        table: &str,
        filter: &str,
        order: &str,
        (rows, bytes): (usize, usize),
        lock: &str,
    ) -> String {
        // Only the sizes are read, since SQLite would copy each candidate's whole message.
        let (open, close) = self.pick(("= ANY (ARRAY(", "))"), ("IN (", ")"));
        let sort_key = order.strip_suffix("id").unwrap_or_default();
        format!(
            "id {open}SELECT id FROM (
                SELECT id, sum(size) OVER (ORDER BY {order} ROWS UNBOUNDED PRECEDING) - size AS ahead
                FROM (
                    SELECT {sort_key} id, length(message) AS size FROM {table} AS c
                    WHERE {filter} ORDER BY {order} LIMIT {rows} {lock}
                ) AS candidates
            ) AS sized WHERE ahead < {bytes}{close}"
        )
    }

    /// Gives each key's first held row its turn, unless that has a time. `keys` is a query with the
    /// column `key`.
    pub(super) fn wake(self, keys: &str) -> String {
        let (now, head) = (self.now(), head_of("keys.key"));
        format!(
            "UPDATE {HELD} SET due_at = {now}
            WHERE due_at IS NULL AND id IN (SELECT {head} FROM ({keys}) AS keys);"
        )
    }
}

/// The id of the first held row of `key`, or if that has none, of the next key. With `key =`,
/// PostgreSQL may walk all ids in order instead.
pub(super) fn head_of(key: &str) -> String {
    format!("(SELECT h.id FROM {HELD} AS h WHERE h.key >= {key} ORDER BY h.key, h.id LIMIT 1)")
}

/// For `IN (…)`.
pub(super) fn list(numbers: impl IntoIterator<Item = i64>) -> String {
    let mut list = String::new();
    numbers.into_iter().for_each(|number| _ = write!(list, "{number},"));
    list.pop();
    list
}

/// A query that gives these as its column `key`.
pub(super) fn keys(keys: impl IntoIterator<Item = i64>) -> String {
    let rows: Vec<_> = keys.into_iter().map(|key| format!("({key})")).collect();
    format!("SELECT DISTINCT column1 AS key FROM (VALUES {}) AS given", rows.join(","))
}
