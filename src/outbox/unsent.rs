//! Reads a whole outbox at once, for tests.

use std::time::Duration;

use super::{
    FARTHEST, Outbox, TIMEOUT,
    dialect::{READY, SCHEDULED, list},
    entry, failed,
};
use crate::{Destination, Error, Message, sql::Database};

const UNREADABLE: &str = "the outbox cannot be read";
/// What SQLite adds to a wait, so that it never ends early.
const SPARE: Duration = Duration::from_millis(1);

pub(crate) struct Unsent {
    row: i64,
    pub(crate) destination: Destination,
    pub(crate) message: Message,
    /// If it is scheduled.
    pub(crate) wait: Option<Duration>,
}

impl<DB: Database> Outbox<DB> {
    /// What is ready, and then what is scheduled to be so `within` a time, or ever.
    pub(crate) async fn unsent(&self, within: Option<Duration>) -> Result<Vec<Unsent>, Error> {
        let kind = DB::KIND;
        let due = within
            .map(|wait| format!("WHERE due_at <= {}", kind.after(wait.min(FARTHEST) + SPARE)));
        let sql = format!(
            "{} SELECT id, message, 0, 0 FROM {READY} ORDER BY id;
            SELECT id, message, 1, {} FROM {SCHEDULED} {} ORDER BY due_at, id",
            kind.preamble(),
            kind.age_in_millis("due_at"),
            due.unwrap_or_default(),
        );
        let rows = self.sessions.query(&sql, TIMEOUT).await.map_err(failed(UNREADABLE))?;
        let read = |row: DB::Row| {
            let number = |column| DB::number(&row, column).map_err(failed(UNREADABLE));
            let (destination, message) =
                entry::open(&DB::bytes(&row, 1).map_err(failed(UNREADABLE))?)?;
            let wait = Duration::from_millis((-number(3)?).try_into().unwrap_or(0));
            let wait = (number(2)? == 1).then_some(wait.saturating_sub(SPARE));
            Ok(Unsent { row: number(0)?, destination, message, wait })
        };
        rows.into_iter().map(read).collect()
    }

    pub(crate) async fn remove(&self, messages: &[Unsent]) -> Result<(), Error> {
        let delete = |(table, scheduled): (&str, bool)| {
            let rows = messages.iter().filter(|one| one.wait.is_some() == scheduled);
            // No row has the id 0, and a list cannot be empty.
            format!("DELETE FROM {table} WHERE id IN ({});", list(rows.map(|it| it.row).chain([0])))
        };
        let sql = [(READY, false), (SCHEDULED, true)].map(delete).concat();
        let removed = self.sessions.change(&sql, TIMEOUT).await;
        removed.map(drop).map_err(failed("the outbox cannot be changed"))
    }
}
