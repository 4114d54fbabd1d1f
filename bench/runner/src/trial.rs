//! One run of one contestant, with the checks that make its figures count.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use contest::{Job, Report, Work};
use harness::{Postgres, Rabbit, Redis, SecureRabbit};
use scripted_peer::ScriptedPeer;
use tokio::time::timeout;

use crate::broker::Queues;
use crate::process::Process;
use crate::results::Sample;
use crate::scenario::Server;

const TIME_LIMIT: Duration = Duration::from_secs(120);

pub async fn run(process: &mut Process, server: Server, job: Job) -> Result<Sample> {
    let count = job.count;
    let running = async {
        match server {
            Server::Classic => on_broker(process, job, "classic").await,
            Server::Quorum => on_broker(process, job, "quorum").await,
            Server::Tls => over_tls(process, job).await,
            Server::Scripted => on_script(process, job).await,
        }
    };
    let report = timeout(TIME_LIMIT, running).await.context("it ran out of time")??;
    ensure!(report.handled == count, "it handled {} of {count} messages", report.handled);
    Ok(Sample::new(report, process.peak_memory_kb()?))
}

/// A fresh virtual host on a private broker, so that no run finds what another left.
async fn on_broker(process: &mut Process, mut job: Job, queue_type: &str) -> Result<Report> {
    let rabbit = Rabbit::shared().await;
    job.url = rabbit.url();
    let (_redis, _postgres, folder);
    if job.variant == "redis" {
        _redis = Redis::shared().await;
        job.store_url = _redis.url();
    } else if job.variant.starts_with("postgres") {
        _postgres = Postgres::shared().await;
        job.store_url = _postgres.url();
    } else if job.variant.starts_with("sqlite") {
        folder = tempfile::tempdir()?;
        job.store_url = folder.path().join("inbox.db").display().to_string();
    }
    on_queues(process, &rabbit, job, queue_type).await
}

async fn over_tls(process: &mut Process, mut job: Job) -> Result<Report> {
    let rabbit = SecureRabbit::shared().await;
    let ca_file = crate::peer::target().join("ca.pem");
    std::fs::write(&ca_file, &rabbit.certificates().ca)?;
    (job.url, job.ca_file) = (rabbit.tls_url(), ca_file.display().to_string());
    on_queues(process, &rabbit, job, "classic").await
}

async fn on_queues(
    process: &mut Process,
    rabbit: &Rabbit,
    job: Job,
    queue_type: &str,
) -> Result<Report> {
    let queues = Queues::declare(&rabbit.url(), &job, queue_type).await?;
    let report = match job.work {
        Work::Drain | Work::Keyed | Work::Retry => {
            queues.fill().await?;
            process.run(&job).await?
        }
        Work::Latency => tokio::try_join!(process.run(&job), queues.feed())?.0,
        Work::Send | Work::Request => process.run(&job).await?,
    };
    let left = queues.messages_left().await?;
    queues.delete().await?;
    let expected = if job.work == Work::Send { job.count } else { 0 };
    ensure!(left == expected, "the queue ended with {left} messages, not {expected}");
    Ok(report)
}

async fn on_script(process: &mut Process, mut job: Job) -> Result<Report> {
    let peer = ScriptedPeer::start(&job).await?;
    job.url = peer.url();
    // A client whose connection was dropped for a fault may reconnect and wait for ever.
    let report = tokio::select! {
        biased;
        fault = peer.fault() => bail!("the scripted peer refused it: {fault}"),
        report = process.run(&job) => report?,
    };
    let tally = peer.tally();
    let (done, verb) = match job.work {
        Work::Send => (tally.published, "published"),
        _ => (tally.acked, "acked"),
    };
    ensure!(done == job.count, "it {verb} {done} of {} messages", job.count);
    Ok(report)
}
