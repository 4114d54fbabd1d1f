//! The databases of the inbox and the outbox. Both flush each commit to disk.

use anyhow::Result;
use contest::Job;
use rabbit_listener::outbox::sqlx::{
    PgPool, SqlitePool,
    postgres::PgPoolOptions,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous},
};

/// Its connections are opened at once, and so before the clocks start.
pub async fn postgres(job: &Job, size: usize) -> Result<PgPool> {
    let options = PgPoolOptions::new().min_connections(size as u32).max_connections(size as u32);
    // By default sqlx pings a connection before each use, which the pools of Go and Java do not.
    Ok(options.test_before_acquire(false).connect(&job.store_url).await?)
}

pub async fn sqlite(job: &Job) -> Result<SqlitePool> {
    let file = SqliteConnectOptions::new().filename(&job.store_url).create_if_missing(true);
    let file = file.journal_mode(SqliteJournalMode::Wal).synchronous(SqliteSynchronous::Full);
    Ok(SqlitePool::connect_with(file).await?)
}
