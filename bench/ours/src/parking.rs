//! Parks every message, and for `replay` then sends them all back. Only the last step is timed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Result, ensure};
use contest::{Job, Meter};
use futures::StreamExt;
use rabbit_listener::{Broker, Event, Failure, ListenerContainer};

pub async fn run(broker: &Broker, job: &'static Job, meter: &'static Meter) -> Result<()> {
    let (replay, mut events) = (job.variant == "replay", broker.events());
    let fail = async || Err::<(), _>(Failure::permanent("planned failure"));
    let container =
        ListenerContainer::builder(broker).queue(&job.queue).handler(fail).start().await?;
    let mut parked = 0;
    while parked < job.count {
        let more = match events.next().await {
            Some(Event::Parked { .. }) => 1,
            Some(Event::Missed(missed)) => missed,
            _ => 0,
        };
        // The first event that is missed can be the consumer's start.
        let more = more.min(job.count - parked);
        parked += more;
        (0..more).filter(|_| !replay).for_each(|_| meter.tick());
    }
    ensure!(container.stop().await.is_clean(), "the stop was not clean");

    if replay {
        let counted = AtomicU64::new(0);
        let parked = broker.parked(&job.queue).on_progress(move |progress| {
            (counted.swap(progress.matched, Relaxed)..progress.matched).for_each(|_| meter.tick());
        });
        parked.replay().await?;
    }
    let holder = if replay { job.queue.clone() } else { format!("{}.dlq", job.queue) };
    ensure!(
        u64::from(broker.purge_queue(&holder).await?) == job.count,
        "{holder} lacks some messages"
    );
    Ok(())
}
