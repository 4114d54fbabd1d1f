//! A broker, a database with an outbox, and a listener on the queue `q`.

use std::{any::Any, collections::HashMap};

use harness::{Rabbit, eventually};
use rabbit_listener::{
    Broker, Delivery, Destination, ListenerContainer, Message, Queue,
    outbox::{Outbox, OutboxDatabase, Relay, sqlx},
};

use crate::support::{Seen, builder, record, setup};

pub(crate) trait Database: OutboxDatabase {
    /// With what keeps it alive.
    async fn empty() -> (sqlx::Pool<Self>, Box<dyn Any>);

    /// Runs any statements, and gives the first column of the last row, or 0.
    async fn run(pool: &sqlx::Pool<Self>, sql: &str) -> i64;
}

macro_rules! run {
    () => {
        async fn run(pool: &sqlx::Pool<Self>, sql: &str) -> i64 {
            let rows = sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).fetch_all(pool).await.unwrap();
            rows.last().map_or(0, |row| sqlx::Row::get(row, 0))
        }
    };
}

#[cfg(feature = "postgres")]
impl Database for sqlx::Postgres {
    async fn empty() -> (sqlx::Pool<Self>, Box<dyn Any>) {
        let server = harness::Postgres::shared().await;
        (sqlx::Pool::connect(&server.url()).await.unwrap(), Box::new(server))
    }

    run!();
}

#[cfg(feature = "sqlite")]
impl Database for sqlx::Sqlite {
    async fn empty() -> (sqlx::Pool<Self>, Box<dyn Any>) {
        use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
        let folder = tempfile::tempdir().unwrap();
        let options = SqliteConnectOptions::new()
            .filename(folder.path().join("db"))
            .create_if_missing(true)
            .busy_timeout(harness::PATIENCE)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Off);
        (sqlx::Pool::connect_with(options).await.unwrap(), Box::new(folder))
    }

    run!();
}

pub(super) struct Rig<DB: Database> {
    pub(super) rabbit: Rabbit,
    pub(super) broker: Broker,
    pub(super) pool: sqlx::Pool<DB>,
    pub(super) outbox: Outbox<DB>,
    pub(super) seen: Seen<Delivery>,
    _alive: (ListenerContainer, Box<dyn Any>),
}

pub(super) fn q() -> Destination {
    Destination::queue("q")
}

pub(super) fn keyed(key: impl ToString, number: impl ToString) -> Message {
    Message::text(number.to_string()).with_key(key.to_string())
}

impl<DB: Database> Rig<DB> {
    pub(super) async fn new() -> Self {
        let (pool, database) = DB::empty().await;
        Self::on(pool, database).await
    }

    pub(super) async fn on(pool: sqlx::Pool<DB>, database: Box<dyn Any>) -> Self {
        let ((rabbit, broker), seen) = (setup().await, Seen::new());
        let container = builder(&broker).queue(Queue::classic("q")).state(seen.clone());
        let container = container.handler(record::<Delivery>).start().await.unwrap();
        let outbox = Outbox::new(pool.clone());
        outbox.set_up().await.unwrap();
        Self { rabbit, broker, pool, outbox, seen, _alive: (container, database) }
    }

    pub(super) async fn relay(&self) -> Relay {
        self.outbox.relay(&self.broker).start().await.unwrap()
    }

    /// Sends them in one transaction.
    pub(super) async fn commit(
        &self,
        to: Destination,
        messages: impl IntoIterator<Item = Message>,
    ) {
        let mut tx = self.pool.begin().await.unwrap();
        for message in messages {
            self.outbox.send(&mut tx, to.clone(), message).await.unwrap();
        }
        tx.commit().await.unwrap();
    }

    pub(super) async fn texts(&self, at_least: usize) -> Vec<String> {
        let seen = self.seen.at_least(at_least).await;
        seen.iter().map(|delivery| delivery.to_text().unwrap().into_owned()).collect()
    }

    /// `table` is the end of its name.
    pub(super) async fn rows(&self, table: &str) -> i64 {
        DB::run(&self.pool, &format!("SELECT count(*) FROM rabbit_listener_outbox{table}")).await
    }

    pub(super) async fn until_empty(&self) {
        eventually("no row is left", || async {
            self.rows("_scheduled").await + self.rows("").await + self.rows("_held").await == 0
        })
        .await;
    }

    /// Waits for `count` different messages. Each key's must be numbered from 0, and must first have
    /// come in that order. Gives the number of duplicates.
    pub(super) async fn assert_in_order(&self, count: usize) -> usize {
        let firsts = || {
            let mut next = HashMap::<String, usize>::new();
            for delivery in self.seen.all() {
                let number: usize = delivery.to_text().unwrap().parse().unwrap();
                let next = next.entry(delivery.key().unwrap().to_owned()).or_default();
                assert!(number <= *next, "{number} of {:?} overtook {next}", delivery.key());
                *next += usize::from(number == *next);
            }
            next.values().sum::<usize>()
        };
        self.seen.at_least(count).await;
        eventually("all have come", || async { firsts() == count }).await;
        self.until_empty().await;
        self.seen.len() - count
    }
}
