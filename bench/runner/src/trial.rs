//! One run of one contestant, with the checks that make its figures count.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use contest::{Job, Report, Work};
use harness::{Rabbit, SecureRabbit};
use scripted_peer::ScriptedPeer;
use tokio::time::timeout;

use crate::broker::Queues;
use crate::distance::Distance;
use crate::outbox;
use crate::process::Process;
use crate::results::Sample;
use crate::scenario::Server;
use crate::store::Store;

const TIME_LIMIT: Duration = Duration::from_secs(120);

pub async fn run(process: &mut Process, server: Server, job: Job, ordered: bool) -> Result<Sample> {
    let running = async {
        if job.work.is_outbox() {
            return outbox::run(process, job, server, ordered).await;
        }
        let count = job.count;
        let report = match server {
            Server::Classic | Server::Quorum => on_broker(process, job, server).await?,
            Server::Far => from_afar(process, job).await?,
            Server::Tls => over_tls(process, job).await?,
            Server::Scripted => on_script(process, job).await?,
        };
        ensure!(report.handled == count, "it handled {} of {count} messages", report.handled);
        Ok(Sample::new(report, process.peak_memory_kb()?))
    };
    timeout(TIME_LIMIT, running).await.context("it ran out of time")?
}

/// A fresh virtual host on a private broker, so that no run finds what another left.
async fn on_broker(process: &mut Process, mut job: Job, server: Server) -> Result<Report> {
    let (rabbit, store) = (Rabbit::shared().await, Store::for_job(&job).await?);
    (job.url, job.store_url) = (rabbit.url(), store.url());
    on_queues(process, &rabbit, job, server).await
}

async fn from_afar(process: &mut Process, mut job: Job) -> Result<Report> {
    let rabbit = Rabbit::shared().await;
    let distance = Distance::to(rabbit.address()).await?;
    job.url = rabbit.url().replace(&rabbit.address().to_string(), &distance.address.to_string());
    on_queues(process, &rabbit, job, Server::Far).await
}

async fn over_tls(process: &mut Process, mut job: Job) -> Result<Report> {
    let rabbit = SecureRabbit::shared().await;
    let ca_file = crate::peer::target().join("ca.pem");
    std::fs::write(&ca_file, &rabbit.certificates().ca)?;
    (job.url, job.ca_file) = (rabbit.tls_url(), ca_file.display().to_string());
    on_queues(process, &rabbit, job, Server::Tls).await
}

async fn on_queues(
    process: &mut Process,
    rabbit: &Rabbit,
    job: Job,
    server: Server,
) -> Result<Report> {
    let queues = Queues::declare(&rabbit.url(), &job, server).await?;
    let report = match job.work {
        Work::Drain | Work::Keyed | Work::Retry => {
            queues.fill().await?;
            process.run(&job).await?
        }
        Work::Latency => tokio::try_join!(process.run(&job), queues.feed())?.0,
        _ => process.run(&job).await?,
    };
    queues.end_with(if job.work == Work::Send { job.count } else { 0 }).await?;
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
