//! One run of an outbox. The contestant only writes and relays; the runner listens and measures.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use contest::{Job, Report, Step, Work, payload};
use futures::StreamExt;
use harness::Rabbit;
use lapin::Consumer;

use crate::arrivals::Arrivals;
use crate::broker::Queues;
use crate::process::Process;
use crate::results::Sample;
use crate::scenario::Server;
use crate::store::Store;

pub async fn run(
    relay: &mut Process,
    mut job: Job,
    server: Server,
    ordered: bool,
) -> Result<Sample> {
    let (rabbit, store) = (Rabbit::shared().await, Store::for_job(&job).await?);
    (job.url, job.store_url) = (rabbit.url(), store.url());
    let queues = Queues::declare(&job.url, &job, server).await?;
    let mut arrivals = Arrivals::new(&job, ordered);
    relay.step(&job, Step::Open).await?;

    let mut consumer;
    let (report, writing) = if job.work == Work::Backlog {
        let report = drain(relay, &job, &store, &queues).await?;
        consumer = queues.listen().await?;
        receive(&mut consumer, &mut arrivals).await?;
        (report, None)
    } else {
        consumer = queues.listen().await?;
        let (report, writing) = follow(relay, &job, receive(&mut consumer, &mut arrivals)).await?;
        (Report { latencies_us: arrivals.latencies_us, ..report }, Some(writing))
    };

    relay.step(&job, Step::Close).await?;
    let extra = queues.cancel(consumer).await?;
    ensure!(extra == 0, "{extra} messages too many came");
    queues.end_with(0).await?;
    Ok(Sample::of_outbox(report, writing, relay.peak_memory_kb()?))
}

/// Nothing consumes meanwhile: on few cores, that would hide the differences between fast relays.
async fn drain(
    relay: &mut Process,
    job: &Job,
    store: &Store,
    queues: &Queues<'_>,
) -> Result<Report> {
    relay.step(job, Step::Write).await?;
    store.settle().await;
    let clocks = Clocks::start(relay)?;
    relay.step(job, Step::Relay).await?;
    queues.await_messages(job.count).await?;
    clocks.stop(relay, job)
}

/// Writes while the relay runs. Also gives the time that the writers took.
async fn follow(
    relay: &mut Process,
    job: &Job,
    received: impl Future<Output = Result<()>>,
) -> Result<(Report, Duration)> {
    relay.step(job, Step::Relay).await?;
    let mut apart = (job.work == Work::Apart).then(|| Process::start(relay.program)).transpose()?;
    if let Some(writer) = &mut apart {
        writer.step(job, Step::Open).await?;
    }
    let clocks = Clocks::start(relay)?;
    let written = async {
        apart.as_mut().unwrap_or(relay).step(job, Step::Write).await?;
        Ok(clocks.wall.elapsed())
    };
    let (writing, ()) = tokio::try_join!(written, received)?;
    Ok((clocks.stop(relay, job)?, writing))
}

async fn receive(consumer: &mut Consumer, arrivals: &mut Arrivals<'_>) -> Result<()> {
    while !arrivals.are_complete() {
        let delivery = consumer.next().await.context("the runner's consumer was cancelled")??;
        let mode = *delivery.properties.delivery_mode();
        ensure!(mode == Some(payload::PERSISTENT), "a message was not persistent");
        arrivals.note(&delivery.data, payload::now_us())?;
    }
    Ok(())
}

struct Clocks {
    wall: Instant,
    cpu: Duration,
}

impl Clocks {
    fn start(process: &Process) -> Result<Self> {
        Ok(Self { cpu: process.cpu_time()?, wall: Instant::now() })
    }

    fn stop(&self, process: &Process, job: &Job) -> Result<Report> {
        Ok(Report {
            handled: job.count,
            wall_ns: self.wall.elapsed().as_nanos().try_into()?,
            cpu_ns: (process.cpu_time()? - self.cpu).as_nanos().try_into()?,
            latencies_us: Vec::new(),
        })
    }
}
