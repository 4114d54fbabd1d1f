//! A select-send-delete loop with no keys, leases or recovery: the least that an outbox can do.

use std::time::Duration;

use anyhow::{Result, ensure};
use contest::outbox::Contestant;
use contest::{Job, payload};
use futures::future::try_join_all;
use lapin::options::BasicPublishOptions;
use lapin::{Channel, Confirmation, Connection};
use sqlx::{Connection as _, PgConnection, PgPool, postgres::PgPoolOptions};

const MOST_ROWS: usize = 4_000;
const MOST_BYTES: usize = 16 << 20;
const IDLE_PAUSE: Duration = Duration::from_millis(1);

struct Bare {
    pool: PgPool,
    broker: Connection,
}

fn main() -> Result<()> {
    contest::outbox::run(async |job| {
        ensure!(job.variant == "loop" && job.delay_ms == 0, job.unsupported());
        let size = job.concurrency as u32;
        let options = PgPoolOptions::new().min_connections(size).max_connections(size);
        let pool = options.test_before_acquire(false).connect(&job.store_url).await?;
        let table = "CREATE TABLE outbox (id BIGSERIAL PRIMARY KEY, body BYTEA NOT NULL)";
        sqlx::raw_sql(table).execute(&pool).await?;
        Ok(Bare { pool, broker: Connection::connect(&job.url, Default::default()).await? })
    })
}

impl Contestant for Bare {
    async fn commit(&self, job: &Job, stamps: &[u64]) -> Result<()> {
        let mut tx = self.pool.begin().await?;
        for &stamp in stamps {
            let insert = sqlx::query("INSERT INTO outbox (body) VALUES ($1)");
            insert.bind(payload::body(job, stamp)).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }

    async fn relay(&self, job: &Job) -> Result<impl Future<Output = Result<()>>> {
        let channel = self.broker.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        let mut database = PgConnection::connect(&job.store_url).await?;
        // A deletion that a crash forgets only repeats a message. And a plan that was made for an
        // empty table would read all of a full one.
        let settings = "SET synchronous_commit = off; SET enable_seqscan = off";
        sqlx::raw_sql(settings).execute(&mut database).await?;
        let job = job.clone();
        let relaying = tokio::spawn(async move {
            loop {
                pass(&mut database, &channel, &job).await.expect("the loop has no recovery");
            }
        });
        Ok(async move {
            relaying.abort();
            Ok(self.broker.close(200, "done".into()).await?)
        })
    }
}

async fn pass(database: &mut PgConnection, channel: &Channel, job: &Job) -> Result<()> {
    let limit = MOST_ROWS.min(MOST_BYTES / job.body_size) as i64;
    let select = sqlx::query_as("SELECT id, body FROM outbox ORDER BY id LIMIT $1").bind(limit);
    let rows: Vec<(i64, Vec<u8>)> = select.fetch_all(&mut *database).await?;
    if rows.is_empty() {
        tokio::time::sleep(IDLE_PAUSE).await;
        return Ok(());
    }
    let sent = try_join_all(rows.iter().map(|(id, body)| async move {
        let options = BasicPublishOptions { mandatory: true, ..Default::default() };
        let (queue, properties) = (job.queue.as_str().into(), payload::properties(job, 0));
        let confirm = channel.basic_publish("".into(), queue, options, body, properties).await?;
        ensure!(confirm.await? == Confirmation::Ack(None), "a send was refused");
        Ok(*id)
    }));
    let ids: Vec<i64> = sent.await?;
    sqlx::query("DELETE FROM outbox WHERE id = ANY ($1)").bind(ids).execute(database).await?;
    Ok(())
}
