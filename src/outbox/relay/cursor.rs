//! How far a table has been read.
//!
//! Reading from its start each time would pass every deleted row that a long snapshot keeps alive.
//! But on PostgreSQL rows do not become visible in order. So each read also remembers its snapshot,
//! and the next goes back to the first row that was not visible in it.

use super::shards::Shards;

const STARTED: &str = "extract(epoch FROM pg_postmaster_start_time())::bigint";

/// The default has read nothing. It must start afresh when its relay gains a shard.
#[derive(Debug, Default)]
pub(super) struct Cursor {
    pub(super) after: i64,
    /// When the server started, and the snapshot.
    seen: Option<(i64, String)>,
}

impl Cursor {
    /// The two columns that [`saw`](Self::saw) takes. They belong in the statement that reads.
    pub(super) fn snapshot() -> String {
        format!("{STARTED}, pg_current_snapshot()::text::bytea")
    }

    pub(super) fn saw(&mut self, started: i64, mut snapshot: Vec<u8>) {
        snapshot.retain(|byte| byte.is_ascii_digit() || b":,".contains(byte));
        self.seen = Some((started, String::from_utf8_lossy(&snapshot).into()));
    }

    /// A query for the number after which the next read starts. `place` gives a row's number.
    pub(super) fn start(&self, table: &str, place: &str, shards: Shards) -> String {
        let (mine, Self { after, seen }) = (shards.condition(), self);
        let Some((started, snapshot)) = seen else { return format!("(SELECT {after})") };
        let first = format!("SELECT min({place} - 1) FROM {table} WHERE {mine}");
        // After a failover, transaction ids can be used a second time. After a restore, rows can
        // have any.
        format!(
            "(SELECT CASE WHEN {STARTED} <> {started} THEN 0 ELSE least({after},
                ({first} AND xid >= pg_snapshot_xmax('{snapshot}')
                    AND xid < pg_snapshot_xmax(pg_current_snapshot())),
                ({first} AND xid = ANY (ARRAY(
                    SELECT running FROM pg_snapshot_xip('{snapshot}') AS running
                    WHERE pg_visible_in_snapshot(running, pg_current_snapshot()))))) END)"
        )
    }
}
