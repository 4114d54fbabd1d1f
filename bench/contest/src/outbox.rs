//! All of a Rust outbox contestant but its database and AMQP code.

use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::task::JoinSet;
use tokio::time::interval;

use crate::{Job, Step, first_job, next_job, payload};

pub trait Contestant: Send + Sync + 'static {
    /// Commits a message for each stamp, in one transaction.
    fn commit(&self, job: &Job, stamps: &[u64]) -> impl Future<Output = Result<()>> + Send;

    /// Starts a relay, and returns what stops it.
    fn relay(&self, job: &Job) -> impl Future<Output = Result<impl Future<Output = Result<()>>>>;
}

/// The `main` of a contestant. `open` is the first step.
pub fn run<C: Contestant>(open: impl AsyncFnOnce(&Job) -> Result<C>) -> Result<()> {
    let (runtime, job) = (tokio::runtime::Runtime::new()?, first_job()?);
    let contestant = Arc::new(runtime.block_on(open(job))?);
    let mut stop = None;
    println!("{}", Step::DONE);
    while let Some(next) = next_job()? {
        match next.step {
            Step::Open => bail!("the outbox is open already"),
            Step::Write => runtime.block_on(write(&contestant, &next))?,
            Step::Relay => stop = Some(runtime.block_on(contestant.relay(job))?),
            Step::Close => stop.take().map_or(Ok(()), |stop| runtime.block_on(stop))?,
        }
        println!("{}", Step::DONE);
    }
    Ok(())
}

async fn write(contestant: &Arc<impl Contestant>, job: &Job) -> Result<()> {
    let mut writers = JoinSet::new();
    for numbers in shares(job) {
        let (contestant, job) = (Arc::clone(contestant), job.clone());
        writers.spawn(async move {
            let mut pace = job.is_paced().then(|| interval(job.wait()));
            for numbers in numbers.chunks(job.batch) {
                if let Some(pace) = &mut pace {
                    pace.tick().await;
                    contestant.commit(&job, &[payload::now_us()]).await?;
                } else {
                    contestant.commit(&job, numbers).await?;
                }
            }
            Ok(())
        });
    }
    writers.join_all().await.into_iter().collect()
}

/// Each key has one writer, so that the order of its commits is that of its stamps.
fn shares(job: &Job) -> Vec<Vec<u64>> {
    let mut shares = vec![Vec::new(); job.concurrency];
    for number in 0..job.count {
        shares[job.key_of(number) as usize % job.concurrency].push(number);
    }
    shares
}
