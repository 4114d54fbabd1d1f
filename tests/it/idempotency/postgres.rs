//! The inbox on a real PostgreSQL, which goes away at the worst moments.

use anyhow::Context;
use harness::{PATIENCE, Postgres, Proxy, eventually, within};
use rabbit_listener::{
    RetryPolicy,
    idempotency::Inbox,
    testing::{self, Fate},
};
use sqlx::{Executor, PgConnection, PgPool, postgres::PgPoolOptions};

use super::{
    inbox::Database,
    rig::{Desk, Rig, fate, message},
};
use crate::support::ms;

async fn on(server: Postgres) -> Database<sqlx::Postgres, Postgres> {
    Database::new(PgPool::connect_lazy(&server.url()).unwrap(), server).await
}

pub(super) async fn database() -> Database<sqlx::Postgres, Postgres> {
    on(Postgres::shared().await).await
}

pub(super) async fn rig() -> Rig {
    let Database { pool, server, .. } = database().await;
    Rig::inbox(pool, server).await
}

/// An inbox with one connection, which goes through the proxy.
fn through(proxy: &Proxy) -> Inbox<sqlx::Postgres> {
    Inbox::new("c", PgPoolOptions::new().max_connections(1).connect_lazy(&proxy.url()).unwrap())
}

#[tokio::test]
async fn the_table_has_the_documented_columns() {
    let db = database().await;
    db.desk().await;
    let columns = "SELECT concat_ws(' ', column_name, udt_name, is_nullable)
        FROM information_schema.columns WHERE table_name = 'rabbit_listener_inbox'
        ORDER BY ordinal_position";
    let expected = ["key bytea NO", "record bytea NO", "expires_at timestamptz NO"];
    assert_eq!(db.text(columns).await, expected);
    let indexes = "SELECT indexname || substring(indexdef FROM ' \\(.*') FROM pg_indexes
        WHERE tablename = 'rabbit_listener_inbox' ORDER BY 1";
    let expected =
        ["rabbit_listener_inbox_expiry (expires_at)", "rabbit_listener_inbox_pkey (key)"];
    assert_eq!(db.text(indexes).await, expected);
}

#[tokio::test]
async fn a_running_call_holds_up_neither_other_keys_nor_a_connection_for_its_duplicate() {
    let db = database().await;
    let desk = db.desk().await;
    desk.start(message("a", "hold"));
    db.probe.calls.at_least(1).await;
    desk.start(message("a", "duplicate"));
    db.probe.until_held_for("still being handled").await;
    desk.ack(message("b", "other")).await;
}

#[tokio::test]
async fn a_listener_that_ignores_an_error_is_not_acked_on_a_commit_that_rolls_back() {
    let db = database().await;
    db.desk().await;
    let desk = db.desk_with(&db.inbox().allow_missing_key());
    for id in ["a", ""] {
        let report = desk.deliver(message(id, "lost").with_header("ignore", "SELECT 1 / 0")).await;
        assert_eq!(report.fate, Fate::Parked);
        assert!(report.error.unwrap().contains("cannot commit"));
    }
}

#[tokio::test]
async fn a_deadlock_in_the_listener_uses_up_no_retry() {
    let db = database().await;
    let deadlock = "DO $$ BEGIN RAISE deadlock_detected; END $$";
    db.desk().await.start(message("a", "").with_header("sql", deadlock));
    db.probe.until_held_for("deadlock_detected").await;
}

#[tokio::test]
async fn a_serialization_failure_through_anyhow_or_thiserror_uses_up_no_retry() {
    #[derive(Debug, thiserror::Error)]
    #[error(transparent)]
    struct Transparent(sqlx::Error);

    async fn conflict(tx: &mut PgConnection, way: String) -> anyhow::Result<()> {
        let result = tx.execute("DO $$ BEGIN RAISE serialization_failure; END $$").await.map(drop);
        match &*way {
            "bare" => result?,
            "transparent" => result.map_err(Transparent)?,
            _ => result.map_err(Transparent).context("paying")?,
        }
        Ok(())
    }

    for way in ["bare", "transparent", "context"] {
        let db = database().await;
        db.desk().await;
        let builder = db.probe.watch(testing::builder().retry(RetryPolicy::no_retries()));
        Desk::new(builder.handler(db.inbox().handler(conflict))).start(message("a", way));
        db.probe.until_held_for("serialization_failure").await;
    }
}

#[tokio::test]
async fn a_call_that_outlasts_the_idle_timeout_is_its_messages_own_failure() {
    // The session's end is met by the commit, by the listener, or by a listener that ignores it.
    for header in ["none", "sql", "ignore"] {
        let db = database().await;
        db.desk().await;
        let url = db.server.url() + "?options=-c%20idle_in_transaction_session_timeout%3D1500";
        let pool = PgPoolOptions::new().max_connections(2).connect_lazy(&url).unwrap();
        let desk = db.desk_with(&Inbox::new("c", pool));
        let call = desk.start(message("a", "hold").with_header(header, "SELECT 1"));
        db.probe.calls.at_least(1).await;
        let idle = "SELECT state FROM pg_stat_activity
            WHERE datname = current_database() AND state = 'idle in transaction'";
        eventually("the session is ended", || async { db.text(idle).await.is_empty() }).await;
        db.probe.let_go();

        let report = within(PATIENCE, call).await.unwrap();
        assert_eq!((report.fate, report.attempts), (Fate::Parked, 1), "{header}: {report:?}");
        assert!(report.error.unwrap().contains("raise `idle_in_transaction_session_timeout`"));
        desk.ack(message("b", "next")).await;
    }
}

#[tokio::test]
async fn messages_wait_out_a_database_that_stops_in_the_middle_of_their_calls() {
    let db = on(Postgres::private().await).await;
    db.desk().await;
    let desk = db.desk_with(&db.inbox().with_timeout(ms(500)));
    // The first meets the outage in its own SQL, the second at its commit, and the third at its
    // start.
    let mut calls = vec![
        desk.start(message("a", "hold a").with_header("sql", "SELECT 1")),
        desk.start(message("b", "hold b")),
    ];
    db.probe.calls.at_least(2).await;
    db.server.stop().await;
    db.probe.let_go();
    calls.push(desk.start(message("c", "new")));
    db.probe.until_held_for("the inbox's database failed").await;

    db.server.start().await;
    for call in calls {
        assert_eq!(fate(call).await, Fate::Acked);
    }
    assert_eq!(db.effects().await, ["hold a", "hold b", "new"]);
}

#[tokio::test]
async fn a_listener_that_fails_because_its_connection_was_cut_uses_up_no_retry() {
    let db = database().await;
    db.desk().await;
    let proxy = Proxy::start(&db.server.url());
    let desk = db.desk_with(&through(&proxy));
    let call = desk.start(message("a", "hold").with_header("sql", "SELECT 1"));
    db.probe.calls.at_least(1).await;
    proxy.cut();
    eventually("the connection is cut", || async { proxy.open_connections() == 0 }).await;
    db.probe.let_go();
    assert_eq!(fate(call).await, Fate::Acked);
    assert_eq!((db.effects().await.len(), db.probe.calls.len()), (1, 2));
}

#[tokio::test]
async fn a_commit_whose_answer_is_lost_is_not_applied_again() {
    let db = database().await;
    db.desk().await;
    db.run(
        "CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER pause AFTER INSERT ON effects INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION pause()",
    )
    .await;
    let pause = db.pool.begin_with("BEGIN; SELECT pg_advisory_xact_lock(1)").await.unwrap();
    let proxy = Proxy::start(&db.server.url());
    let call = db.desk_with(&through(&proxy)).start(message("a", "once"));
    let waiting = "SELECT query FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event = 'advisory'";
    eventually("the commit has begun", || async { db.text(waiting).await == ["COMMIT"] }).await;

    proxy.cut();
    db.probe.failures.at_least(1).await;
    pause.rollback().await.unwrap();
    assert_eq!(fate(call).await, Fate::Acked);
    assert_eq!((db.effects().await.len(), db.probe.calls.len()), (1, 1));
}

#[tokio::test]
async fn a_connection_that_falls_silent_gives_up_its_place_in_the_pool() {
    let db = database().await;
    db.desk().await;
    let proxy = Proxy::start(&db.server.url());
    let desk = db.desk_with(&through(&proxy).with_timeout(ms(1000)));
    desk.start(message("a", "hold"));
    db.probe.calls.at_least(1).await;
    proxy.stall_connection(proxy.total_connections() - 1);
    db.probe.let_go();
    desk.ack(message("b", "next")).await;
}

#[tokio::test]
async fn several_processes_prune_at_once_in_bounded_steps() {
    let db = database().await;
    db.desk().await;
    db.run(
        "INSERT INTO rabbit_listener_inbox
            SELECT int4send(n), '', now() FROM generate_series(1, 3500) n;
        CREATE TABLE steps (deleted BIGINT);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO steps SELECT count(*) FROM gone; RETURN NULL; END';
        CREATE TRIGGER note AFTER DELETE ON rabbit_listener_inbox
            REFERENCING OLD TABLE AS gone EXECUTE FUNCTION note()",
    )
    .await;
    let (one, other) = (db.inbox(), db.inbox());
    let (one, other) = tokio::try_join!(one.prune(), other.prune()).unwrap();
    assert_eq!(one + other, 3500);
    assert_eq!(db.text("SELECT max(deleted)::text FROM steps").await, ["1000"]);
}
