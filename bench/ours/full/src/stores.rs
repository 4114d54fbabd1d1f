//! The idempotency stores. The inbox's transactions hold nothing but its own record.

use std::time::Duration;

use anyhow::Result;
use contest::{Job, payload::Order};
use rabbit_listener::{
    ContainerBuilder, HasListener, Json,
    idempotency::{
        Idempotent, Inbox, InboxDatabase, InboxFn, MemoryStore, RedisStore, redis, sqlx,
    },
};
use sqlx::{PgConnection, SqliteConnection};

use ours::consume::{IN_FLIGHT, count, order};

use crate::pools;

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
        "postgres" | "postgres-batch" => {
            let pool = pools::postgres(job, IN_FLIGHT).await?;
            let listener = async |_: &mut PgConnection, order: Json<Order>| count(order);
            with_inbox(builder, job, pool, listener).await?
        }
        "sqlite" | "sqlite-batch" => {
            let pool = pools::sqlite(job).await?;
            let listener = async |_: &mut SqliteConnection, order: Json<Order>| count(order);
            with_inbox(builder, job, pool, listener).await?
        }
        _ => return Err(job.unsupported()),
    })
}

async fn with_inbox<DB: InboxDatabase>(
    builder: ContainerBuilder,
    job: &Job,
    pool: sqlx::Pool<DB>,
    listener: impl InboxFn<DB, (Json<Order>,)>,
) -> Result<ContainerBuilder<HasListener>> {
    let inbox = Inbox::new("bench", pool);
    inbox.set_up().await?;
    Ok(if job.variant.ends_with("-batch") {
        let builder = builder.in_flight(4).batch(100, Duration::from_millis(10));
        builder.batch_handler(inbox.batch_handler(listener))
    } else {
        builder.handler(inbox.handler(listener))
    })
}
