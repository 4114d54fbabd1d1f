//! A relay's statements. None leaves a transaction open, or needs a session of its own.

use std::{collections::BTreeMap, time::Duration};

use super::{
    cursor::Cursor,
    shards::Shards,
    window::{Changes, Row, RowId},
};
use crate::{
    outbox::{
        TIMEOUT,
        dialect::{self, HELD, READY, RELAYS, SCHEDULED, list},
    },
    sql::{Database, Kind, Sessions},
    util::cut,
};

const ROWS: usize = 1024;
const BYTES: usize = 8 << 20;
/// A step that moves many large rows can take this long.
const BULK_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_ERROR: usize = 1024;
/// The pause after a first refusal, which doubles up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct Page {
    pub(super) rows: Vec<Row>,
    pub(super) has_more: bool,
}

/// What falls due apart from new rows.
pub(super) struct Due {
    pub(super) scheduled_in: Option<Duration>,
    pub(super) held: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Backlog {
    pub(super) rows: u64,
    pub(super) oldest: Option<Duration>,
    pub(super) refused: u64,
    pub(super) refusal: Option<String>,
}

pub(super) struct Store<DB: Database>(pub(super) Sessions<DB>);

impl<DB: Database> Store<DB> {
    const KIND: Kind = DB::KIND;

    async fn query(&self, sql: &str) -> sqlx::Result<Vec<DB::Row>> {
        self.0.query(&[Self::KIND.preamble(), sql].concat(), BULK_TIMEOUT).await
    }

    async fn change(&self, sql: &str) -> sqlx::Result<Vec<DB::Row>> {
        self.0.change(&[Self::KIND.preamble(), sql].concat(), BULK_TIMEOUT).await
    }

    /// The next rows of these shards.
    pub(super) async fn read(&self, shards: Shards, cursor: &mut Cursor) -> sqlx::Result<Page> {
        let filter =
            format!("id > {} AND {}", cursor.start(READY, "id", shards), shards.condition());
        let page = format!(
            "SELECT id, key, message, 0, (SELECT 1 FROM {HELD} AS h WHERE h.key = r.key LIMIT 1)
            FROM {READY} AS r WHERE {} ORDER BY id",
            Self::KIND.first(READY, &filter, "id", (ROWS, BYTES), "")
        );
        let sql = match Self::KIND {
            Kind::Postgres => format!("SELECT 0, {}, 0, 0 UNION ALL ({page})", Cursor::snapshot()),
            Kind::Sqlite => page,
        };
        let mut rows = Self::rows(self.query(&sql).await?, false)?;
        if let Some(position) = rows.iter().position(|row| row.id.id == 0) {
            let Row { id, record, .. } = rows.remove(position);
            cursor.saw(id.key, record);
        }
        let has_more =
            rows.len() == ROWS || rows.iter().map(|row| row.record.len()).sum::<usize>() >= BYTES;
        let last = rows.last().map_or(cursor.after, |last| last.id.id);
        cursor.after = if has_more { last } else { Self::KIND.pick(i64::MAX, last) };
        Ok(Page { rows, has_more })
    }

    fn rows(rows: Vec<DB::Row>, held: bool) -> sqlx::Result<Vec<Row>> {
        let read = |row: DB::Row| {
            Ok(Row {
                id: RowId { id: DB::number(&row, 0)?, key: DB::number(&row, 1)?, held },
                record: DB::bytes(&row, 2)?,
                attempts: DB::number(&row, 3)?.try_into().unwrap_or(u32::MAX),
                blocked: DB::number(&row, 4)? != 0,
            })
        };
        rows.into_iter().map(read).collect()
    }

    /// The held rows whose time has come, and those behind the ones that have not been refused.
    pub(super) async fn read_held(&self, shards: Shards) -> sqlx::Result<Vec<Row>> {
        const KEYS_FOLLOWED: usize = 16;
        let select = |filter: &str, order, most| {
            let first = Self::KIND.first(HELD, filter, order, most, "");
            format!("SELECT id, key, message, attempts, 0 FROM {HELD} WHERE {first} ORDER BY id;")
        };
        let (mine, now, head) = (shards.condition(), Self::KIND.now(), dialect::head_of("c.key"));
        let due = format!("due_at <= {now} AND {mine} AND id = {head}");
        let heads = self.query(&select(&due, "due_at, id", (ROWS / 4, BYTES))).await?;
        let mut rows = Self::rows(heads, true)?;
        let untried = rows.iter().filter(|row| row.attempts == 0).take(KEYS_FOLLOWED);
        let followed: Vec<_> = untried.map(|row| row.id).collect();
        let mut behind = String::new();
        for RowId { id, key, .. } in &followed {
            let most = (ROWS / followed.len(), BYTES / followed.len());
            behind += &select(&format!("key = {key} AND id > {id}"), "id", most);
        }
        if !behind.is_empty() {
            rows.extend(Self::rows(self.query(&behind).await?, true)?);
        }
        Ok(rows)
    }

    /// A condition for the scheduled rows that are due by `end`. The cursor counts in Unix
    /// milliseconds.
    fn scheduled(shards: Shards, cursor: &Cursor, end: &str) -> String {
        let due = format!("due_at <= {end} AND {}", shards.condition());
        let start = cursor.start(SCHEDULED, &Self::KIND.unix_millis("due_at"), shards);
        match Self::KIND {
            Kind::Postgres => format!("due_at > to_timestamp({start} / 1000.0) AND {due}"),
            Kind::Sqlite => due,
        }
    }

    /// Looks `horizon` ahead.
    pub(super) async fn due(
        &self,
        shards: Shards,
        cursor: &mut Cursor,
        horizon: Duration,
    ) -> sqlx::Result<Due> {
        let (mine, now, end) = (shards.condition(), Self::KIND.now(), Self::KIND.after(horizon));
        let sql = format!(
            "SELECT (SELECT 1 FROM {HELD} WHERE due_at <= {now} AND {mine} LIMIT 1), {},
                (SELECT {} FROM {SCHEDULED} WHERE {} ORDER BY due_at LIMIT 1), {}",
            Self::KIND.unix_millis(now),
            Self::KIND.unix_millis("due_at"),
            Self::scheduled(shards, cursor, &end),
            Self::KIND.pick(&*Cursor::snapshot(), "0"),
        );
        let row = self.query(&sql).await?.pop().ok_or(sqlx::Error::RowNotFound)?;
        let (now, first) = (DB::number(&row, 1)?, Some(DB::number(&row, 2)?).filter(|&it| it != 0));
        if Self::KIND == Kind::Postgres {
            cursor.saw(DB::number(&row, 3)?, DB::bytes(&row, 4)?);
            cursor.after = first.unwrap_or(now).min(now) - 1;
        }
        let wait = |first: i64| Duration::from_millis((first - now).try_into().unwrap_or(0));
        Ok(Due { scheduled_in: first.map(wait), held: DB::number(&row, 0)? != 0 })
    }

    /// Makes scheduled rows that are due ready, and returns whether there were any. One that is being
    /// cancelled is left for later.
    pub(super) async fn promote(&self, shards: Shards, cursor: &Cursor) -> sqlx::Result<bool> {
        let (mine, due) = (shards.condition(), Self::scheduled(shards, cursor, Self::KIND.now()));
        let lock = Self::KIND.pick("FOR UPDATE SKIP LOCKED", "");
        let due = Self::KIND.first(SCHEDULED, &due, "due_at, id", (ROWS, BYTES), lock);
        let insert =
            format!("INSERT INTO {READY} (key, message, created_at) SELECT key, message, due_at");
        let sql = match Self::KIND {
            Kind::Postgres => format!(
                "WITH due AS (DELETE FROM {SCHEDULED} WHERE {due} RETURNING *)
                {insert} FROM due ORDER BY due_at, id RETURNING 1"
            ),
            Kind::Sqlite => format!(
                "{insert} FROM {SCHEDULED} WHERE {due} ORDER BY due_at, id;
                DELETE FROM {SCHEDULED} WHERE id IN (
                    SELECT id FROM {SCHEDULED} WHERE {mine} ORDER BY due_at, id LIMIT (SELECT changes())
                ) RETURNING 1"
            ),
        };
        Ok(!self.change(&sql).await?.is_empty())
    }

    /// It does no harm to write the same changes twice.
    pub(super) async fn write(&self, changes: &Changes) -> sqlx::Result<()> {
        self.change(&Self::statements(changes)).await.map(drop)
    }

    fn statements(Changes { sent, refused, blocked }: &Changes) -> String {
        // If the server crashes and forgets this, messages are only sent again.
        let mut sql = Self::KIND.pick("SET LOCAL synchronous_commit = off;", "").to_owned();
        let stuck = || refused.iter().map(|refusal| &refusal.row).chain(blocked);
        let moved = list(stuck().filter(|row| !row.held).map(|row| row.id));
        if !moved.is_empty() {
            sql += &format!(
                "INSERT INTO {HELD} (id, key, message, created_at)
                SELECT id, key, message, created_at FROM {READY} WHERE id IN ({moved}) ON CONFLICT DO NOTHING;
                DELETE FROM {READY} WHERE id IN ({moved});"
            );
        }
        for (table, held) in [(READY, false), (HELD, true)] {
            let ids = list(sent.iter().filter(|row| row.held == held).map(|row| row.id));
            if !ids.is_empty() {
                sql += &format!("DELETE FROM {table} WHERE id IN ({ids});");
            }
        }
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for refusal in refused {
            alike.entry((refusal.attempts, &refusal.error)).or_default().push(refusal.row.id);
        }
        for ((attempts, error), ids) in alike {
            let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(attempts - 1));
            let (due, error) = (
                Self::KIND.after(pause.min(LONGEST_PAUSE)),
                Self::KIND.text(cut(error, LONGEST_ERROR)),
            );
            sql += &format!(
                "UPDATE {HELD} SET attempts = {attempts}, error = {error}, due_at = {due} WHERE id IN ({});",
                list(ids)
            );
        }
        let mut touched = sent.iter().filter(|row| row.held).chain(blocked).peekable();
        if touched.peek().is_some() {
            sql += &Self::KIND.wake(&dialect::keys(touched.map(|row| row.key)));
        }
        sql
    }

    /// Finds the held keys whose first row has been deleted by hand.
    pub(super) async fn wake_all(&self, shards: Shards) -> sqlx::Result<()> {
        let keys = format!(
            "SELECT DISTINCT key FROM {HELD} WHERE due_at IS NULL AND {}",
            shards.condition()
        );
        if !self.query(&format!("{keys} LIMIT 1")).await?.is_empty() {
            self.change(&Self::KIND.wake(&keys)).await?;
        }
        Ok(())
    }

    /// Writes a relay's claim, and then reads those of all that are alive, by id.
    pub(super) async fn claim(
        &self,
        relay: i64,
        Shards(shards): Shards,
        lease: Duration,
    ) -> sqlx::Result<Vec<(i64, Shards)>> {
        let (now, expiry) = (Self::KIND.now(), Self::KIND.after(lease));
        let lock = Self::KIND.pick("FOR UPDATE SKIP LOCKED", "");
        let write = format!(
            "INSERT INTO {RELAYS} (id, shards, expires_at) VALUES ({relay}, CAST('{shards}' AS BIGINT), {expiry})
            ON CONFLICT (id) DO UPDATE SET shards = excluded.shards, expires_at = excluded.expires_at;
            DELETE FROM {RELAYS} WHERE id IN (SELECT id FROM {RELAYS} WHERE expires_at <= {now} {lock})"
        );
        self.0.change(&write, TIMEOUT).await?;
        let read = format!("SELECT id, shards FROM {RELAYS} WHERE expires_at > {now} ORDER BY id");
        let rows = self.0.query(&read, TIMEOUT).await?;
        rows.iter().map(|row| Ok((DB::number(row, 0)?, Shards(DB::number(row, 1)?)))).collect()
    }

    pub(super) async fn leave(&self, relay: i64) -> sqlx::Result<()> {
        self.0.change(&format!("DELETE FROM {RELAYS} WHERE id = {relay}"), TIMEOUT).await.map(drop)
    }

    /// Of all relays together.
    pub(super) async fn backlog(&self) -> sqlx::Result<Backlog> {
        let age = Self::KIND.age_in_millis("min(created_at)");
        let sql = format!(
            "SELECT count(*), {age}, 0, NULL FROM {READY};
            SELECT count(*), {age}, count(error), max(error) FROM {HELD}"
        );
        let mut backlog = Backlog::default();
        for row in self.0.query(&sql, BULK_TIMEOUT).await? {
            let number = |column| DB::number(&row, column).map(|it| u64::try_from(it).unwrap_or(0));
            let (rows, age) = (number(0)?, Duration::from_millis(number(1)?));
            backlog.rows += rows;
            backlog.oldest = backlog.oldest.max((rows > 0).then_some(age));
            (backlog.refused, backlog.refusal) = (number(2)?, DB::text(&row, 3)?);
        }
        Ok(backlog)
    }
}
