//! The inbox on a SQLite file.

use rabbit_listener::testing::Fate;
use sqlx::{
    Sqlite, SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous},
};
use tempfile::TempDir;

use super::{
    inbox::Database,
    rig::{Rig, fate, message},
};
use crate::support::ms;

fn options(directory: &TempDir) -> SqliteConnectOptions {
    SqliteConnectOptions::new()
        .filename(directory.path().join("inbox.db"))
        .create_if_missing(true)
        .synchronous(SqliteSynchronous::Off)
        .busy_timeout(harness::PATIENCE)
}

pub(super) async fn database() -> Database<Sqlite, TempDir> {
    let directory = TempDir::new().unwrap();
    Database::new(SqlitePool::connect_lazy_with(options(&directory)), directory).await
}

pub(super) async fn rig() -> Rig {
    let Database { pool, server, .. } = database().await;
    Rig::inbox(pool, server).await
}

/// It gives up on a lock at once.
async fn impatient() -> Database<Sqlite, TempDir> {
    let directory = TempDir::new().unwrap();
    let pool = SqlitePoolOptions::new().connect_lazy_with(options(&directory).busy_timeout(ms(0)));
    Database::new(pool, directory).await
}

#[tokio::test]
async fn the_table_has_the_documented_columns() {
    let db = database().await;
    db.desk().await;
    let columns = "SELECT name || ' ' || type || ' ' || \"notnull\" || pk
        FROM pragma_table_info('rabbit_listener_inbox')";
    assert_eq!(db.text(columns).await, ["key BLOB 11", "record BLOB 10", "expires_at INTEGER 10"]);
    let indexed = "SELECT name FROM pragma_index_info('rabbit_listener_inbox_expiry')";
    assert_eq!(db.text(indexed).await, ["expires_at"]);
}

#[tokio::test]
async fn calls_of_one_inbox_take_turns_without_meeting_a_lock() {
    let db = impatient().await;
    let desk = db.desk().await;
    let ids = (0..30).map(|id| id.to_string());
    for call in ids.map(|id| desk.start(message(&id, &id))).collect::<Vec<_>>() {
        assert_eq!(fate(call).await, Fate::Acked);
    }
    assert_eq!(db.probe.failures.all(), [""; 0]);
}

#[tokio::test]
async fn messages_wait_while_another_connection_blocks_their_begin_or_their_commit() {
    for lock in ["BEGIN IMMEDIATE", "BEGIN; SELECT * FROM effects"] {
        let db = impatient().await;
        let desk = db.desk().await;
        let other = db.pool.begin_with(lock).await.unwrap();
        let waiting = desk.start(message("a", "once"));
        db.probe.until_held_for("database is locked").await;
        other.rollback().await.unwrap();
        assert_eq!(fate(waiting).await, Fate::Acked);
        assert_eq!(db.effects().await, ["once"]);
    }
}

#[tokio::test]
async fn an_error_that_rolls_back_by_itself_is_the_messages_own_failure() {
    let db = database().await;
    let conflict = "INSERT OR ROLLBACK INTO effects VALUES ('x')";
    let report = db.desk().await.deliver(message("a", "x").with_header("sql", conflict)).await;
    assert!(report.error.unwrap().contains("UNIQUE"));
    assert_eq!(report.fate, Fate::Parked);
}

#[tokio::test]
async fn pruning_goes_on_past_one_step() {
    let db = database().await;
    db.desk().await;
    db.run(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2500)
        INSERT INTO rabbit_listener_inbox SELECT CAST(i AS BLOB), x'01', 0 FROM n",
    )
    .await;
    assert_eq!(db.inbox().prune().await.unwrap(), 2500);
}
