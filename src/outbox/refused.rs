//! Listing, retrying and dropping the messages that the broker has refused.

use std::{collections::HashSet, fmt, time::Duration};

use futures::{Stream, TryStreamExt, stream};

use super::{
    TIMEOUT,
    dialect::{self, HELD, list},
    entry, failed,
};
use crate::{
    Destination, Error, Message,
    sql::{Database, Sessions},
};

const PAGE_ROWS: usize = 500;
const PAGE_BYTES: usize = 8 << 20;

/// The messages of an outbox that the broker has refused, because no queue takes them, a queue is
/// full, or the user may not send them. Each holds up the later messages of its key, and no others.
///
/// A relay tries each again, with pauses of up to 30 s, for as long as it takes. So once the cause is
/// gone, nothing more needs doing.
#[must_use]
pub struct Refused<DB: Database> {
    sessions: Sessions<DB>,
    ids: Option<HashSet<String>>,
}

/// A message that the broker has refused.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RefusedMessage {
    /// The message, which has only the id `row-<number>` if its row cannot be read.
    pub message: Message,
    /// Where it is going, unless its row cannot be read.
    pub destination: Option<Destination>,
    /// The latest refusal.
    pub error: String,
    /// How often it has been refused.
    pub attempts: u32,
    /// How long it has been waiting to be sent.
    pub age: Duration,
    row: i64,
    key: i64,
}

impl<DB: Database> Refused<DB> {
    pub(super) fn new(sessions: Sessions<DB>) -> Self {
        Self { sessions, ids: None }
    }

    /// Takes only the messages with these ids.
    pub fn with_ids(self, ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { ids: Some(ids.into_iter().map(Into::into).collect()), ..self }
    }

    /// Gives them oldest first, reading a page at a time.
    pub fn list(&self) -> impl Stream<Item = Result<RefusedMessage, Error>> + Send + Unpin + '_ {
        self.pages().map_ok(|page| stream::iter(page.into_iter().map(Ok))).try_flatten()
    }

    /// Has a relay try them again at once, and returns how many there were.
    ///
    /// # Errors
    /// If the database fails.
    pub async fn retry(&self) -> Result<u64, Error> {
        let now = DB::KIND.now();
        self.change(|rows, _| {
            format!("UPDATE {HELD} SET due_at = {now} WHERE id IN ({rows}) RETURNING 1")
        })
        .await
    }

    /// Deletes them, so that the later messages of their keys go on, and returns how many there
    /// were. **They are not sent**, unless a relay is trying one at that moment.
    ///
    /// # Errors
    /// If the database fails.
    pub async fn discard(&self) -> Result<u64, Error> {
        self.change(|rows, keys| {
            format!("DELETE FROM {HELD} WHERE id IN ({rows}) RETURNING 1; {}", DB::KIND.wake(keys))
        })
        .await
    }

    /// The messages are found first, since a change lets the next of a key be refused in its turn.
    async fn change(&self, sql: impl Fn(&str, &str) -> String) -> Result<u64, Error> {
        let found: Vec<_> = self.list().map_ok(|one| (one.row, one.key)).try_collect().await?;
        let mut count = 0;
        for page in found.chunks(PAGE_ROWS) {
            let (rows, keys) = (page.iter().map(|it| it.0), page.iter().map(|it| it.1));
            let sql = sql(&list(rows), &dialect::keys(keys));
            let changed = self.sessions.change(&sql, TIMEOUT).await;
            count +=
                changed.map_err(failed("the refused messages cannot be changed"))?.len() as u64;
        }
        Ok(count)
    }

    fn pages(&self) -> impl Stream<Item = Result<Vec<RefusedMessage>, Error>> + Send + Unpin + '_ {
        Box::pin(stream::try_unfold(0, move |after| async move {
            let page = self.page(after).await;
            let mut page = page.map_err(failed("the refused messages cannot be read"))?;
            let last = page.last().map(|last| last.row);
            if let Some(ids) = &self.ids {
                page.retain(|one| one.message.id().is_some_and(|id| ids.contains(id)));
            }
            Ok(last.map(|last| (page, last)))
        }))
    }

    async fn page(&self, after: i64) -> sqlx::Result<Vec<RefusedMessage>> {
        let kind = DB::KIND;
        let age = kind.age_in_millis("created_at");
        let filter = format!("id > {after} AND error IS NOT NULL");
        let sql = format!(
            "{} SELECT id, key, message, attempts, error, {age} FROM {HELD} WHERE {} ORDER BY id",
            kind.preamble(),
            kind.first(HELD, &filter, "id", (PAGE_ROWS, PAGE_BYTES), "")
        );
        let read = |row: DB::Row| {
            let (destination, message) = entry::open(&DB::bytes(&row, 2)?).ok().unzip();
            let id = DB::number(&row, 0)?;
            Ok(RefusedMessage {
                row: id,
                key: DB::number(&row, 1)?,
                message: message.unwrap_or_else(|| Message::default().with_id(format!("row-{id}"))),
                destination,
                attempts: DB::number(&row, 3)?.try_into().unwrap_or(u32::MAX),
                error: DB::text(&row, 4)?.unwrap_or_default(),
                age: Duration::from_millis(DB::number(&row, 5)?.try_into().unwrap_or(0)),
            })
        };
        self.sessions.query(&sql, TIMEOUT).await?.into_iter().map(read).collect()
    }
}

impl<DB: Database> fmt::Debug for Refused<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("ids", &self.ids).finish_non_exhaustive()
    }
}
