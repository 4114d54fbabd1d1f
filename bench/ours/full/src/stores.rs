//! The idempotency stores. The inbox's transactions hold nothing but its own record.

use anyhow::Result;
use contest::{Job, payload::Order};
use rabbit_listener::{
    ContainerBuilder, HasListener, Json,
    idempotency::{Idempotent, Inbox, MemoryStore, RedisStore, redis, sqlx},
};
use sqlx::{
    PgConnection, SqliteConnection, SqlitePool,
    postgres::PgPoolOptions,
    sqlite::{SqliteConnectOptions, SqliteJournalMode},
};

use ours::consume::{IN_FLIGHT, count, order};

pub async fn configure(
    builder: ContainerBuilder,
    job: &Job,
) -> Result<ContainerBuilder<HasListener>> {
    Ok(match job.variant.as_str() {
        "memory" => builder.middleware(Idempotent::new("bench", MemoryStore::new())).handler(order),
        "redis" => {
            let connection =
                redis::Client::open(job.store_url.as_str())?.get_connection_manager().await?;
            builder.middleware(Idempotent::new("bench", RedisStore::new(connection))).handler(order)
        }
        "postgres" => {
            let pool = PgPoolOptions::new()
                .max_connections(IN_FLIGHT as u32)
                .connect(&job.store_url)
                .await?;
            let inbox = Inbox::new("bench", pool);
            inbox.set_up().await?;
            builder.handler(
                inbox.handler(async |_: &mut PgConnection, order: Json<Order>| count(order)),
            )
        }
        "sqlite" => {
            let file = SqliteConnectOptions::new().filename(&job.store_url).create_if_missing(true);
            let inbox = Inbox::new(
                "bench",
                SqlitePool::connect_with(file.journal_mode(SqliteJournalMode::Wal)).await?,
            );
            inbox.set_up().await?;
            builder.handler(
                inbox.handler(async |_: &mut SqliteConnection, order: Json<Order>| count(order)),
            )
        }
        _ => return Err(job.unsupported()),
    })
}
