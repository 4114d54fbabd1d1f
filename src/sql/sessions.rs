//! Connections from the user's pool, with a deadline on every wait.

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use sqlx::{Connection, Pool, SqlStr, Transaction, pool::PoolConnection};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{Database, Kind};
use crate::util::{PAUSED_CLOCK, is_clock_paused, lock};

pub(crate) struct Sessions<DB: Database> {
    pool: Pool<DB>,
    /// SQLite's own wait for its write lock polls, is unfair, and takes a connection for each
    /// waiter.
    writer: Option<Arc<Mutex<()>>>,
}

impl<DB: Database> Sessions<DB> {
    pub(crate) fn new(pool: Pool<DB>) -> Self {
        Self { writer: DB::file(&pool).map(writer_of), pool }
    }

    pub(crate) async fn closed(&self) {
        self.pool.close_event().await;
    }

    /// Waits for its turn, on a database that has one writer at a time.
    pub(crate) async fn write(&self, limit: Duration) -> sqlx::Result<Session<DB>> {
        self.acquire(self.writer.clone(), limit).await
    }

    pub(crate) async fn read(&self, limit: Duration) -> sqlx::Result<Session<DB>> {
        self.acquire(None, limit).await
    }

    async fn acquire(
        &self,
        writer: Option<Arc<Mutex<()>>>,
        limit: Duration,
    ) -> sqlx::Result<Session<DB>> {
        let session = tokio::time::timeout(limit, async {
            let _turn = match writer {
                Some(writer) => Some(writer.lock_owned().await),
                None => None,
            };
            Ok(Session { connection: self.pool.acquire().await?, ended: false, _turn })
        });
        // The pool tries again when a connection is refused, and keeps the reason to itself.
        session.await.unwrap_or_else(|_| {
            Err(timed_out(format!(
                "no connection within {limit:?}; the database is down, or all connections are in use"
            )))
        })
    }

    /// Runs statements that change nothing.
    pub(crate) async fn query(&self, sql: &str, limit: Duration) -> sqlx::Result<Vec<DB::Row>> {
        let mut session = self.read(limit).await?;
        let rows = limited(limit, async { Ok(DB::script(&mut session.connection, sql).await) });
        let rows = rows.await?;
        session.end();
        rows
    }

    /// Runs statements as one transaction, which never waits for this process on PostgreSQL.
    pub(crate) async fn change(&self, sql: &str, limit: Duration) -> sqlx::Result<Vec<DB::Row>> {
        let mut session = self.write(limit).await?;
        let connection = &mut *session.connection;
        let rows = limited(limit, async {
            if DB::KIND == Kind::Postgres {
                return Ok(DB::script(connection, sql).await);
            }
            let mut transaction = begin::<DB>(connection).await?;
            let rows = DB::script(&mut transaction, sql).await?;
            transaction.commit().await.map(|()| Ok(rows))
        });
        let rows = rows.await?;
        session.end();
        rows
    }

    /// Runs `schema` unless `probe` finds it there. Any number of processes can do so at once, one
    /// after another under the lock called `name`.
    pub(crate) async fn set_up(
        &self,
        name: &'static str,
        probe: &str,
        schema: &str,
        limit: Duration,
    ) -> sqlx::Result<()> {
        // Even when it exists, creating an index needs ownership, and waits for every writer.
        if self.query(probe, limit).await.is_ok() {
            return Ok(());
        }
        // `IF NOT EXISTS` alone fails when two sessions race.
        let lock = format!(
            "SET LOCAL client_min_messages = warning; SELECT pg_advisory_xact_lock(hashtext('{name}'));"
        );
        let created = self.change(&[DB::KIND.pick(&*lock, ""), schema].concat(), limit).await;
        match created {
            // The winner's first transactions can hold up the others.
            Err(error) => self.query(probe, limit).await.map(drop).map_err(|_| error),
            Ok(_) => Ok(()),
        }
    }
}

impl<DB: Database> Clone for Sessions<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), writer: self.writer.clone() }
    }
}

/// Inboxes and outboxes in one file stand in one line.
fn writer_of(file: PathBuf) -> Arc<Mutex<()>> {
    static WRITERS: std::sync::Mutex<BTreeMap<PathBuf, Weak<Mutex<()>>>> =
        std::sync::Mutex::new(BTreeMap::new());
    let mut writers = lock(&WRITERS);
    writers.retain(|_, writer| writer.strong_count() > 0);
    let writer = writers.get(&file).and_then(Weak::upgrade).unwrap_or_default();
    writers.insert(file, Arc::downgrade(&writer));
    writer
}

/// Begins a transaction that will write.
pub(crate) async fn begin<DB: Database>(
    connection: &mut DB::Connection,
) -> sqlx::Result<Transaction<'_, DB>> {
    // On SQLite, one that began as a reader can be refused the write lock without any wait.
    connection.begin_with(SqlStr::from_static(DB::KIND.pick("BEGIN", "BEGIN IMMEDIATE"))).await
}

pub(crate) async fn limited<T>(
    limit: Duration,
    step: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    let answer = tokio::time::timeout(limit, step).await;
    answer.unwrap_or_else(|_| Err(timed_out(format!("no answer within {limit:?}"))))
}

fn timed_out(text: String) -> sqlx::Error {
    let text = if is_clock_paused() { PAUSED_CLOCK.to_owned() } else { text };
    io::Error::new(io::ErrorKind::TimedOut, text).into()
}

/// A connection that goes back to its pool only if it is known to answer.
pub(crate) struct Session<DB: Database> {
    pub(crate) connection: PoolConnection<DB>,
    ended: bool,
    _turn: Option<OwnedMutexGuard<()>>,
}

impl<DB: Database> Session<DB> {
    pub(crate) fn end(mut self) {
        self.ended = true;
    }
}

impl<DB: Database> Drop for Session<DB> {
    fn drop(&mut self) {
        // The pool pings a returned connection with no deadline, so a silent one would keep its
        // place.
        if !self.ended && DB::KIND == Kind::Postgres {
            self.connection.close_on_drop();
        }
    }
}
