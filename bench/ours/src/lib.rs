//! rabbit-listener as a contestant, through its public API alone.

pub mod consume;
mod parking;
mod produce;

use anyhow::Result;
use contest::{Job, Meter, Work};
use rabbit_listener::{Broker, BrokerSettings, ContainerBuilder, HasListener, ListenerContainer};

/// The `main` of a contestant. `configure` chooses the listener of a job that consumes.
pub fn compete<F>(configure: fn(ContainerBuilder, &'static Job, &'static Meter) -> F) -> Result<()>
where
    F: Future<Output = Result<ContainerBuilder<HasListener>>> + Send + 'static,
{
    let work = async move |job: &'static Job, meter| {
        let mut settings = BrokerSettings::from(&job.url);
        settings.tls.ca_file = Some(job.ca_file.clone().into()).filter(|_| !job.ca_file.is_empty());
        let broker = Broker::connect(settings).await?;
        match (job.work, job.variant.as_str()) {
            (Work::Send, _) => produce::send(&broker, job, meter).await?,
            (Work::Request, _) => produce::request(&broker, job, meter).await?,
            (_, "park" | "replay") => parking::run(&broker, job, meter).await?,
            _ => {
                let builder = job
                    .queue_names()
                    .into_iter()
                    .fold(ListenerContainer::builder(&broker), ContainerBuilder::queue);
                let container = configure(builder, job, meter).await?.start().await?;
                meter.finished().await;
                anyhow::ensure!(container.stop().await.is_clean(), "the stop was not clean");
            }
        }
        broker.close().await;
        Ok(())
    };
    // On a worker thread, where an application's tasks run.
    contest::run(async |job, meter| tokio::spawn(async move { work(job, meter).await }).await?)
}
