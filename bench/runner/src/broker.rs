//! The runner's own use of RabbitMQ: preparing a job's queues, and inspecting them afterwards.

use std::time::Duration;

use anyhow::{Result, ensure};
use contest::{Job, payload};
use futures::{StreamExt, TryStreamExt, stream};
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection, Consumer, PublisherConfirm};
use tokio::time::{interval, sleep};

use crate::scenario::Server;

const FILL_WINDOW: usize = 1_000;
const FEED_PERIOD: Duration = Duration::from_millis(1);
const POLL_PERIOD: Duration = Duration::from_millis(10);

/// The queues of one job.
#[derive(Debug)]
pub struct Queues<'a> {
    job: &'a Job,
    names: Vec<String>,
    connection: Connection,
    channel: Channel,
}

/// Summed over the queues.
#[derive(Debug, Default)]
struct Counts {
    messages: u64,
    consumers: u64,
}

impl<'a> Queues<'a> {
    pub async fn declare(url: &str, job: &'a Job, server: Server) -> Result<Self> {
        let connection = Connection::connect(url, Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        let queue_type =
            if matches!(server, Server::Quorum | Server::Far) { "quorum" } else { "classic" };
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(queue_type.into()));
        let names = job.queue_names();
        for name in &names {
            let durable = QueueDeclareOptions { durable: true, ..Default::default() };
            channel.queue_declare(name.as_str().into(), durable, arguments.clone()).await?;
        }
        Ok(Self { job, names, connection, channel })
    }

    pub async fn fill(&self) -> Result<()> {
        let send = |stamp| async move { confirmed(self.publish(stamp).await?).await };
        stream::iter(0..self.job.count).map(Ok).try_for_each_concurrent(FILL_WINDOW, send).await
    }

    /// Once the contestant listens, sends it messages at a steady pace, stamped with the time.
    pub async fn feed(&self) -> Result<()> {
        while self.counts().await?.consumers == 0 {
            sleep(POLL_PERIOD).await;
        }
        let mut pace = interval(FEED_PERIOD);
        let mut confirms = Vec::new();
        for _ in 0..self.job.count {
            pace.tick().await;
            confirms.push(self.publish(payload::now_us()).await?);
        }
        stream::iter(confirms).map(Ok).try_for_each(confirmed).await
    }

    pub async fn await_messages(&self, count: u64) -> Result<()> {
        while self.counts().await?.messages < count {
            sleep(POLL_PERIOD).await;
        }
        Ok(())
    }

    /// Consumes the first queue without acks, which takes the least from the contestant.
    pub async fn listen(&self) -> Result<Consumer> {
        let queue = self.job.queue.as_str().into();
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        Ok(self.channel.basic_consume(queue, "".into(), options, Default::default()).await?)
    }

    /// Returns how many messages the consumer had been sent and had not taken.
    pub async fn cancel(&self, consumer: Consumer) -> Result<usize> {
        self.channel.basic_cancel(consumer.tag(), Default::default()).await?;
        Ok(consumer.count().await)
    }

    /// Unacked messages are not counted until their consumer has gone, so this waits for that.
    async fn messages_left(&self) -> Result<u64> {
        while self.counts().await?.consumers > 0 {
            sleep(POLL_PERIOD).await;
        }
        sleep(POLL_PERIOD).await;
        Ok(self.counts().await?.messages)
    }

    /// Deletes the queues, and fails unless they held this many messages.
    pub async fn end_with(self, expected: u64) -> Result<()> {
        let left = self.messages_left().await?;
        for name in self.names {
            self.channel.queue_delete(name.into(), Default::default()).await?;
        }
        self.connection.close(200, "done".into()).await?;
        ensure!(left == expected, "the queue ended with {left} messages, not {expected}");
        Ok(())
    }

    async fn publish(&self, stamp: u64) -> Result<PublisherConfirm> {
        let queue = self.names[(stamp % self.job.queues) as usize].as_str().into();
        let (body, properties) =
            (payload::body(self.job, stamp), payload::properties(self.job, stamp));
        Ok(self
            .channel
            .basic_publish("".into(), queue, Default::default(), &body, properties)
            .await?)
    }

    async fn counts(&self) -> Result<Counts> {
        let mut counts = Counts::default();
        for name in &self.names {
            let passive = QueueDeclareOptions { passive: true, ..Default::default() };
            let queue = self
                .channel
                .queue_declare(name.as_str().into(), passive, Default::default())
                .await?;
            counts.messages += u64::from(queue.message_count());
            counts.consumers += u64::from(queue.consumer_count());
        }
        Ok(counts)
    }
}

async fn confirmed(confirm: PublisherConfirm) -> Result<()> {
    ensure!(confirm.await?.is_ack(), "the broker refused a message");
    Ok(())
}
