//! The outbox and its relay, with default settings.

use std::time::Duration;

use anyhow::Result;
use contest::{
    Job,
    outbox::{Contestant, run},
    payload::{self, KEY_PREFIX},
};
use rabbit_listener::{
    Broker, Destination, Message,
    outbox::{Outbox, OutboxDatabase, sqlx::Pool},
};

use crate::{burdens, pools};

/// The relay reads, renews its lease and counts, each at its own time.
const RELAY_CONNECTIONS: usize = 3;

pub fn compete(job: &Job) -> Result<()> {
    let postgres = async |job: &Job| {
        Ours::open(job, pools::postgres(job, job.concurrency + RELAY_CONNECTIONS).await?).await
    };
    match job.variant.as_str() {
        "sqlite" => run(async |job| Ours::open(job, pools::sqlite(job).await?).await),
        "postgres" => run(postgres),
        "postgres-snapshot" => run(async |job| {
            let ours = postgres(job).await?;
            burdens::delete_under_a_snapshot(&ours.pool, job).await?;
            Ok(ours)
        }),
        "postgres-scheduled" => run(async |job| {
            let ours = postgres(job).await?;
            burdens::schedule_far_ahead(&ours.pool, job).await?;
            Ok(ours)
        }),
        _ => Err(job.unsupported()),
    }
}

struct Ours<DB: OutboxDatabase> {
    pool: Pool<DB>,
    outbox: Outbox<DB>,
    broker: Broker,
}

impl<DB: OutboxDatabase> Ours<DB> {
    async fn open(job: &Job, pool: Pool<DB>) -> Result<Self> {
        let outbox = Outbox::new(pool.clone());
        outbox.set_up().await?;
        Ok(Self { pool, outbox, broker: Broker::connect(&job.url).await? })
    }
}

impl<DB: OutboxDatabase> Contestant for Ours<DB> {
    async fn commit(&self, job: &Job, stamps: &[u64]) -> Result<()> {
        let mut tx = self.pool.begin().await?;
        for &stamp in stamps {
            let key = format!("{KEY_PREFIX}{}", job.key_of(stamp));
            let message = Message::bytes(payload::body(job, stamp)).with_key(key);
            let queue = Destination::queue(&job.queue);
            match Duration::from_millis(job.delay_ms) {
                Duration::ZERO => self.outbox.send(&mut tx, queue, message).await?,
                delay => self.outbox.send_after(&mut tx, delay, queue, message).await?,
            };
        }
        Ok(tx.commit().await?)
    }

    async fn relay(&self, _: &Job) -> Result<impl Future<Output = Result<()>>> {
        let relay = self.outbox.relay(&self.broker).start().await?;
        Ok(async move {
            relay.stop().await;
            self.broker.close().await;
            Ok(())
        })
    }
}
