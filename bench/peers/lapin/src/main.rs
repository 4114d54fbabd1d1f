//! Hand-written loops on lapin: the floor for anything built on it.

use anyhow::{Context, Result, ensure};
use contest::{Job, Meter, Work, payload};
use futures::{StreamExt, TryStreamExt, stream};
use lapin::options::{BasicAckOptions, BasicPublishOptions};
use lapin::{Channel, Connection, Consumer};

const ACK_EVERY: u64 = 64;

type Deliveries = stream::SelectAll<Consumer>;

fn main() -> Result<()> {
    // On a worker thread, where an application's consumer runs.
    contest::run(async |job, meter| tokio::spawn(compete(job, meter)).await?)
}

async fn compete(job: &Job, meter: &Meter) -> Result<()> {
    let connection = Connection::connect(&job.url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    // These outlive the channel: dropping a consumer sends a cancel, which would race the close.
    let mut deliveries = Deliveries::new();
    if job.work != Work::Send {
        deliveries = consume(&channel, job).await?;
    }
    match (job.work, job.variant.as_str()) {
        (Work::Drain | Work::Latency, "ack-each") => ack_each(&mut deliveries, job, meter).await?,
        (Work::Drain, "ack-64th") => ack_64th(&channel, &mut deliveries, job, meter).await?,
        (Work::Send, "pipeline") => pipeline(&channel, job, meter).await?,
        _ => return Err(job.unsupported()),
    }
    // A quorum queue can drop a burst of acks that a close follows directly.
    for consumer in deliveries.iter() {
        channel.basic_cancel(consumer.tag(), Default::default()).await?;
    }
    channel.close(200, "done".into()).await?;
    Ok(connection.close(200, "done".into()).await?)
}

async fn consume(channel: &Channel, job: &Job) -> Result<Deliveries> {
    channel.basic_qos(job.prefetch, Default::default()).await?;
    let mut consumers = Deliveries::new();
    for queue in job.queue_names() {
        let consumer =
            channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default());
        consumers.push(consumer.await?);
    }
    Ok(consumers)
}

async fn ack_each(deliveries: &mut Deliveries, job: &Job, meter: &Meter) -> Result<()> {
    for _ in 0..job.count {
        let delivery = deliveries.next().await.context("cancelled")??;
        listen(&delivery.data, job, meter)?;
        delivery.ack(BasicAckOptions::default()).await?;
    }
    Ok(())
}

/// With several queues deliveries interleave, so a tag may be acked before its turn. That would
/// be wrong in a library, but can only flatter a floor.
async fn ack_64th(
    channel: &Channel,
    deliveries: &mut Deliveries,
    job: &Job,
    meter: &Meter,
) -> Result<()> {
    for handled in 1..=job.count {
        let delivery = deliveries.next().await.context("cancelled")??;
        listen(&delivery.data, job, meter)?;
        if handled % ACK_EVERY == 0 || handled == job.count {
            // Tags count up from 1 on a channel, so this many have arrived at least.
            channel.basic_ack(handled, BasicAckOptions { multiple: true }).await?;
        }
    }
    Ok(())
}

fn listen(body: &[u8], job: &Job, meter: &Meter) -> Result<()> {
    if job.json {
        std::hint::black_box(serde_json::from_slice::<payload::Order>(body)?);
    }
    meter.handle(body);
    Ok(())
}

/// Publishes overlap too: awaiting each would wait for its write, a system call a message.
async fn pipeline(channel: &Channel, job: &Job, meter: &Meter) -> Result<()> {
    channel.confirm_select(Default::default()).await?;
    let body = &payload::body(job, 0);
    let send = |stamp| async move {
        let (queue, options) = (job.queue.as_str().into(), BasicPublishOptions::default());
        let properties = payload::properties(job, stamp);
        let confirm = channel.basic_publish("".into(), queue, options, body, properties).await?;
        ensure!(confirm.await?.is_ack(), "a send was refused");
        meter.tick();
        Ok(())
    };
    stream::iter(0..job.count).map(Ok).try_for_each_concurrent(job.concurrency, send).await
}
