//! Rows that should not slow a relay. SQL makes them, since sending so many would take minutes.
//! None is a valid message, so they are never sent.

use anyhow::Result;
use contest::Job;
use rabbit_listener::outbox::sqlx::{self, Connection, PgConnection, PgPool};

const DELETED: i64 = 500_000;
const SCHEDULED: i64 = 1_000_000;

/// The snapshot stays open until the process ends, so PostgreSQL has to keep the dead rows.
pub async fn delete_under_a_snapshot(pool: &PgPool, job: &Job) -> Result<()> {
    let reader = Box::leak(Box::new(PgConnection::connect(&job.store_url).await?));
    sqlx::raw_sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").execute(reader).await?;
    let insert = "INSERT INTO rabbit_listener_outbox (key, message)
        SELECT n, $1 FROM generate_series(1, $2) AS n";
    fill(pool, job, insert, DELETED).await?;
    sqlx::raw_sql("DELETE FROM rabbit_listener_outbox").execute(pool).await?;
    Ok(())
}

pub async fn schedule_far_ahead(pool: &PgPool, job: &Job) -> Result<()> {
    let insert = "INSERT INTO rabbit_listener_outbox_scheduled (key, message, message_id, due_at)
        SELECT n, $1, int8send(n), now() + interval '1 day' + n * interval '1 second'
        FROM generate_series(1, $2) AS n";
    fill(pool, job, insert, SCHEDULED).await
}

async fn fill(pool: &PgPool, job: &Job, insert: &'static str, rows: i64) -> Result<()> {
    sqlx::query(insert).bind(vec![0_u8; job.body_size]).bind(rows).execute(pool).await?;
    Ok(())
}
