//! What the inbox does on both databases.

use std::{any::Any, time::Duration};

use futures::future::{BoxFuture, join_all};
use harness::{PATIENCE, eventually};
use rabbit_listener::{
    Delivery, Failure, Handler, MessageListener, RetryPolicy, Router, State,
    idempotency::{Inbox, InboxDatabase},
    testing::{self, Fate},
};
use sqlx::{AssertSqlSafe, Connection, Pool};

use super::rig::{Desk, Probe, fate, message, on_each};

on_each! {
    [
        writes_commit_with_the_key_and_roll_back_with_a_failure,
        a_deferred_constraint_that_fails_at_commit_parks_the_message,
        a_listener_that_ends_its_transaction_is_not_acked,
        a_savepoint_lets_a_listener_recover_from_an_error,
        routes_can_share_an_inbox,
        without_its_table_messages_wait_until_it_is_set_up,
        set_up_can_run_many_times_at_once,
        set_up_does_not_wait_for_running_calls,
        pruning_deletes_expired_keys_only,
        a_long_key_is_stored_as_its_digest,
    ]
    #[cfg(feature = "postgres")]
    postgres = crate::idempotency::postgres::database();
    #[cfg(feature = "sqlite")]
    sqlite = crate::idempotency::sqlite::database();
}

/// Plain SQL, without sqlx's generic bounds.
pub(super) trait Sql: InboxDatabase {
    fn run(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<()>>;
    fn column(pool: &Pool<Self>, sql: &'static str) -> BoxFuture<'static, Vec<Vec<u8>>>;
}

macro_rules! sql {
    ($($feature:literal $database:ty),*) => {$(
        #[cfg(feature = $feature)]
        impl Sql for $database {
            fn run(to: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<()>> {
                Box::pin(async { sqlx::Executor::execute(to, AssertSqlSafe(sql)).await.map(drop) })
            }

            fn column(pool: &Pool<Self>, sql: &'static str) -> BoxFuture<'static, Vec<Vec<u8>>> {
                let pool = pool.clone();
                Box::pin(async move {
                    let rows = sqlx::query(sql).fetch_all(&pool).await.unwrap();
                    rows.iter().map(|row| sqlx::Row::get_unchecked(row, 0)).collect()
                })
            }
        }
    )*};
}
sql!("postgres" sqlx::Postgres, "sqlite" sqlx::Sqlite);

/// A database with a table of `effects`, and no inbox table yet.
pub(super) struct Database<DB: Sql, Server> {
    pub(super) pool: Pool<DB>,
    pub(super) server: Server,
    pub(super) probe: Probe,
}

/// Writes its body to `effects`, runs the `sql` header, and then does as a [`Probe`] does. The
/// errors of the `ignore` header's SQL are ignored.
pub(super) async fn write<DB: Sql>(
    tx: &mut DB::Connection,
    State(probe): State<Probe>,
    body: String,
    delivery: Delivery,
) -> Result<(), Failure> {
    DB::run(tx, format!("INSERT INTO effects VALUES ('{body}')")).await?;
    let header = |name| delivery.headers().get_str(name).map(str::to_owned);
    probe.call(delivery.clone()).await?;
    if let Some(sql) = header("sql") {
        DB::run(tx, sql).await?;
    }
    if let Some(sql) = header("ignore") {
        let _ = DB::run(tx, sql).await;
    }
    Ok(())
}

impl<DB: Sql, Server> Database<DB, Server> {
    pub(super) async fn new(pool: Pool<DB>, server: Server) -> Self {
        let database = Self { pool, server, probe: Probe::new() };
        database.run("CREATE TABLE effects (body TEXT PRIMARY KEY)").await;
        database
    }

    pub(super) async fn run(&self, sql: &str) {
        DB::run(&mut self.pool.acquire().await.unwrap(), sql.to_owned()).await.unwrap();
    }

    pub(super) fn inbox(&self) -> Inbox<DB> {
        Inbox::new("c", self.pool.clone()).with_timeout(PATIENCE)
    }

    /// With no retries, whatever is not an outage parks its message.
    pub(super) fn desk_with(&self, inbox: &Inbox<DB>) -> Desk {
        let builder = self.probe.watch(testing::builder().retry(RetryPolicy::no_retries()));
        let builder = builder.state(self.probe.clone());
        Desk::new(builder.handler(inbox.handler(write::<DB>)))
    }

    pub(super) async fn desk(&self) -> Desk {
        self.inbox().set_up().await.unwrap();
        self.desk_with(&self.inbox())
    }

    pub(super) async fn text(&self, sql: &'static str) -> Vec<String> {
        let column = DB::column(&self.pool, sql).await;
        column.into_iter().map(|bytes| String::from_utf8(bytes).unwrap()).collect()
    }

    pub(super) async fn effects(&self) -> Vec<String> {
        self.text("SELECT body FROM effects ORDER BY body").await
    }

    pub(super) async fn keys(&self) -> Vec<String> {
        self.text("SELECT key FROM rabbit_listener_inbox ORDER BY key").await
    }
}

async fn writes_commit_with_the_key_and_roll_back_with_a_failure(db: Database<impl Sql, impl Any>) {
    let desk = db.desk().await;
    for (id, body) in [("a", "fail"), ("b", "panic")] {
        assert_eq!(desk.deliver(message(id, body)).await.fate, Fate::Parked);
    }
    let bad_sql = message("c", "bad").with_header("sql", "SELECT * FROM nowhere");
    assert_eq!(desk.deliver(bad_sql).await.fate, Fate::Parked);
    let running = desk.start(message("d", "hold"));
    db.probe.calls.at_least(4).await;
    assert!(db.effects().await.is_empty() && db.keys().await.is_empty());

    db.probe.let_go();
    assert_eq!(fate(running).await, Fate::Acked);
    assert_eq!(db.effects().await, ["hold"]);
    assert_eq!(db.keys().await, ["1:c:id:d"]);
    assert_eq!(db.text("SELECT record FROM rabbit_listener_inbox").await, ["\x01"]);
}

async fn a_deferred_constraint_that_fails_at_commit_parks_the_message(
    db: Database<impl Sql, impl Any>,
) {
    db.run("CREATE TABLE notes (body TEXT REFERENCES effects DEFERRABLE INITIALLY DEFERRED)").await;
    let desk = db.desk().await;
    let orphan = message("a", "first").with_header("sql", "INSERT INTO notes VALUES ('nobody')");
    assert!(desk.deliver(orphan).await.error.unwrap().contains("cannot commit"));
    desk.ack(message("a", "second")).await;
    assert_eq!(db.effects().await, ["second"]);
}

async fn a_listener_that_ends_its_transaction_is_not_acked(db: Database<impl Sql, impl Any>) {
    let desk = db.desk().await;
    let report = desk.deliver(message("a", "first").with_header("sql", "ROLLBACK")).await;
    assert!(report.error.unwrap().contains("its transaction is gone"));
    desk.ack(message("a", "second")).await;
    assert_eq!(db.effects().await, ["second"]);
}

async fn a_savepoint_lets_a_listener_recover_from_an_error<DB: Sql>(db: Database<DB, impl Any>) {
    async fn recover<DB: Sql>(tx: &mut DB::Connection) -> Result<(), Failure> {
        let mut savepoint = tx.begin().await?;
        let twice = "INSERT INTO effects VALUES ('x'); INSERT INTO effects VALUES ('x')";
        DB::run(&mut savepoint, twice.to_owned()).await.unwrap_err();
        savepoint.rollback().await?;
        Ok(DB::run(tx, "INSERT INTO effects VALUES ('kept')".to_owned()).await?)
    }
    db.inbox().set_up().await.unwrap();
    let desk = Desk::new(testing::builder().handler(db.inbox().handler(recover::<DB>)));
    desk.ack(message("a", "")).await;
    assert_eq!(db.effects().await, ["kept"]);
}

async fn routes_can_share_an_inbox<DB: Sql>(db: Database<DB, impl Any>) {
    let inbox = db.inbox();
    inbox.set_up().await.unwrap();
    let router = Router::by_type()
        .route("x", inbox.handler(write::<DB>))
        .fallback(inbox.handler(write::<DB>));
    let desk = Desk::new(testing::builder().state(db.probe.clone()).handler(router));
    for (id, kind, body) in [("a", "x", "one"), ("b", "y", "two"), ("a", "y", "again")] {
        desk.ack(message(id, body).with_message_type(kind)).await;
    }
    assert_eq!(db.effects().await, ["one", "two"]);
}

async fn without_its_table_messages_wait_until_it_is_set_up<DB: Sql>(db: Database<DB, impl Any>) {
    let handler = || db.inbox().handler(|_: &mut DB::Connection| async {});
    let routed = |name| Router::by_routing_key().route(name, handler());
    let listeners: [&dyn MessageListener; 4] = [
        &handler().with_state(()),
        &routed("exact").with_state(()),
        &routed("pattern.*").with_state(()),
        &Router::by_type().fallback(handler()).with_state(()),
    ];
    let readiness = || join_all(listeners.map(MessageListener::ready));
    let waiting = db.desk_with(&db.inbox()).start(message("a", "late"));
    db.probe.until_held_for("rabbit_listener_inbox").await;
    assert!(readiness().await.iter().all(Result::is_err));

    db.run(Inbox::<DB>::SCHEMA).await;
    assert!(readiness().await.iter().all(Result::is_ok));
    assert_eq!(fate(waiting).await, Fate::Acked);
}

async fn set_up_can_run_many_times_at_once(db: Database<impl Sql, impl Any>) {
    for _ in 0..3 {
        let inboxes: Vec<_> = (0..8).map(|_| db.inbox()).collect();
        for result in join_all(inboxes.iter().map(Inbox::set_up)).await {
            result.unwrap();
        }
        db.run("DROP TABLE rabbit_listener_inbox").await;
    }
}

async fn set_up_does_not_wait_for_running_calls(db: Database<impl Sql, impl Any>) {
    let _running = db.desk().await.start(message("a", "hold"));
    db.probe.calls.at_least(1).await;
    db.inbox().set_up().await.unwrap();
}

async fn pruning_deletes_expired_keys_only<DB: Sql>(db: Database<DB, impl Any>) {
    db.desk().await.ack(message("a", "week")).await;
    for (id, retention) in [("b", Duration::MAX), ("c", Duration::ZERO)] {
        db.desk_with(&db.inbox().with_retention(retention)).ack(message(id, id)).await;
    }
    eventually("a key is pruned", || async { db.inbox().prune().await.unwrap() == 1 }).await;
    assert_eq!(db.keys().await, ["1:c:id:a", "1:c:id:b"]);

    let past = if DB::NAME == "SQLite" { "0" } else { "'epoch'" };
    let expire = format!("UPDATE rabbit_listener_inbox SET expires_at = {past} RETURNING key");
    DB::column(&db.pool, expire.leak()).await;
    let pruning = tokio::spawn(db.inbox().keep_pruned());
    eventually("all are pruned", || async { db.keys().await.is_empty() }).await;
    db.pool.close().await;
    harness::within(harness::PATIENCE, pruning).await.unwrap();
}

async fn a_long_key_is_stored_as_its_digest<DB: Sql>(db: Database<DB, impl Any>) {
    db.inbox().set_up().await.unwrap();
    for (body, length) in [("fits", 1016), ("long", 1017)] {
        let inbox = db.inbox().key_by(move |_| Some("k".repeat(length)));
        db.desk_with(&inbox).ack(message("a", body)).await;
    }
    let keys = DB::column(&db.pool, "SELECT key FROM rabbit_listener_inbox ORDER BY key").await;
    assert_eq!(keys[0], format!("1:c:key:{}", "k".repeat(1016)).as_bytes());
    let digest = keys[1].strip_prefix(b"sha256:").unwrap();
    let digest: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(digest, "59df79fa9ec9d117dd8d1a64c925d912bc66a3cc8d1f1aab04369cbca64d6000");
}
