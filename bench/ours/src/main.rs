//! rabbit-listener as a contestant, through its public API alone.

mod consume;
mod produce;
mod telemetry;

use anyhow::Result;
use contest::{Job, Meter, Work};
use rabbit_listener::{Broker, BrokerSettings};

fn main() -> Result<()> {
    // On a worker thread, where an application's tasks run.
    contest::run(async |job, meter| tokio::spawn(compete(job, meter)).await?)
}

async fn compete(job: &'static Job, meter: &'static Meter) -> Result<()> {
    telemetry::install(&job.variant)?;
    let mut settings = BrokerSettings::from(&job.url);
    settings.tls.ca_file = Some(job.ca_file.clone().into()).filter(|_| !job.ca_file.is_empty());
    let broker = Broker::connect(settings).await?;
    match job.work {
        Work::Send => produce::send(&broker, job, meter).await?,
        Work::Request => produce::request(&broker, job, meter).await?,
        _ => consume::run(&broker, job, meter).await?,
    }
    broker.close().await;
    Ok(())
}
