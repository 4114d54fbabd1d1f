//! shove, with raw bodies and no handler timeout, so that it does no more work than the others.

use std::time::Duration;

use anyhow::{Result, ensure};
use contest::{Job, Meter, Work};
use shove::rabbitmq::RabbitMqConfig;
use shove::{
    BatchConsumerOptions, BatchMessageHandler, Broker, ConsumerOptions, MessageHandler,
    MessageMetadata, Outcome, RabbitMq, RawBytesCodec, TopologyBuilder, define_topic,
};
use tokio_util::sync::CancellationToken;

define_topic!(
    Bench,
    Vec<u8>,
    TopologyBuilder::new(&contest::job().queue).build(),
    codec = RawBytesCodec
);

struct Listener(&'static Meter);

impl MessageHandler<Bench> for Listener {
    type Context = ();

    async fn handle(&self, body: Vec<u8>, _: MessageMetadata, (): &()) -> Outcome {
        self.0.handle(&body);
        Outcome::Ack
    }
}

impl BatchMessageHandler<Bench> for Listener {
    type Context = ();

    async fn handle_batch(&self, batch: Vec<(Vec<u8>, MessageMetadata)>, (): &()) -> Outcome {
        batch.iter().for_each(|(body, _)| self.0.handle(body));
        Outcome::Ack
    }
}

fn main() -> Result<()> {
    contest::run(async |job, meter| {
        let broker = Broker::<RabbitMq>::new(RabbitMqConfig::new(&job.url)).await?;
        match (job.work, job.variant.as_str()) {
            (Work::Drain, "concurrent") => concurrent(&broker, job, meter).await?,
            (Work::Drain, "batch") => batch(&broker, job, meter).await?,
            _ => return Err(job.unsupported()),
        }
        broker.close().await;
        Ok(())
    })
}

/// Without concurrent processing, shove holds the prefetch at 1.
async fn concurrent(broker: &Broker<RabbitMq>, job: &Job, meter: &'static Meter) -> Result<()> {
    let options = ConsumerOptions::<RabbitMq>::new()
        .with_prefetch_count(job.prefetch)
        .with_concurrent_processing(true)
        .without_handler_timeout();
    let mut supervisor = broker.consumer_supervisor();
    supervisor.register::<Bench, _>(Listener(meter), options)?;
    let outcome = supervisor.run_until_timeout(meter.finished(), Duration::from_secs(10)).await;
    ensure!(outcome.is_clean(), "{outcome:?}");
    Ok(())
}

/// The size of a batch is also its prefetch.
async fn batch(broker: &Broker<RabbitMq>, job: &Job, meter: &'static Meter) -> Result<()> {
    let stop = CancellationToken::new();
    let options = BatchConsumerOptions::<RabbitMq>::new()
        .with_max_batch_size(job.prefetch.into())
        .without_handler_timeout()
        .with_shutdown(stop.clone());
    let consumer = broker.batch_consumer();
    let running =
        tokio::spawn(async move { consumer.run::<Bench, _>(Listener(meter), (), options).await });
    meter.finished().await;
    stop.cancel();
    Ok(running.await??)
}
