//! ruststream-lapin, with raw bodies so that it decodes no more than the others.

use std::num::NonZeroU16;
use std::time::Duration;

use anyhow::{Context as _, Result};
use contest::Work;
use ruststream_lapin::prelude::*;

#[derive(Deserialized)]
struct Body<'a>(&'a [u8]);

#[subscriber(RabbitQueue::new(contest::job().queue.as_str()))]
async fn listen(body: &Body<'_>) -> HandlerOutcome {
    contest::meter().handle(body.0);
    HandlerOutcome::ack()
}

fn main() -> Result<()> {
    contest::run(async |job, meter| {
        let workers = match (job.work, job.variant.as_str()) {
            (Work::Drain | Work::Latency, "default") => None,
            // Each call awaits its ack's write, and workers let those overlap. Batch handlers
            // still ack singly, and are slower than this.
            (Work::Drain, "workers") => Some(nonzero!(128)),
            _ => return Err(job.unsupported()),
        };
        let prefetch = NonZeroU16::new(job.prefetch).context("no prefetch")?;
        let broker = LapinBroker::new(job.url.as_str()).prefetch(prefetch);
        let app =
            RustStream::new(AppInfo::new("bench", "0")).with_broker(broker, |b| match workers {
                Some(workers) => drop(b.include(listen.workers(workers))),
                None => drop(b.include(listen)),
            });
        let running = app.start().await?;
        meter.finished().await;
        // A quorum queue loses a burst of single acks if the close follows at once.
        tokio::time::sleep(Duration::from_millis(100)).await;
        Ok(running.shutdown().await?)
    })
}
