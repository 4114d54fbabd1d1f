//! A hand-written loop on amqprs that acks every 64th message: the floor on another client.

use amqprs::channel::{BasicAckArguments, BasicConsumeArguments, BasicQosArguments, Channel};
use amqprs::connection::{Connection, OpenConnectionArguments};
use anyhow::{Context, Result};
use contest::{Job, Meter, Work};

const ACK_EVERY: u64 = 64;

fn main() -> Result<()> {
    contest::run(async |job, meter| {
        if (job.work, job.variant.as_str()) != (Work::Drain, "ack-64th") {
            return Err(job.unsupported());
        }
        let arguments = OpenConnectionArguments::try_from(job.url.as_str())?;
        let connection = Connection::open(&arguments).await?;
        let channel = connection.open_channel(None).await?;
        // On a worker thread, where the client's own tasks wake it most cheaply.
        tokio::spawn(ack_64th(channel.clone(), job, meter)).await??;
        channel.close().await?;
        Ok(connection.close().await?)
    })
}

async fn ack_64th(channel: Channel, job: &Job, meter: &Meter) -> Result<()> {
    channel.basic_qos(BasicQosArguments::new(0, job.prefetch, false)).await?;
    let consume = BasicConsumeArguments::new(&job.queue, "");
    let (_tag, mut messages) = channel.basic_consume_rx(consume).await?;
    for handled in 1..=job.count {
        let message = messages.recv().await.context("cancelled")?;
        meter.handle(&message.content.unwrap_or_default());
        if handled % ACK_EVERY == 0 || handled == job.count {
            let tag = message.deliver.context("not a delivery")?.delivery_tag();
            channel.basic_ack(BasicAckArguments::new(tag, true)).await?;
        }
    }
    Ok(())
}
