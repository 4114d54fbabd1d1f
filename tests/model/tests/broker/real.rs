//! A queue on the real broker, with the model's operations and the model's kind of delivery.

use std::{collections::BTreeMap, ops::Range};

use futures::{FutureExt, StreamExt};
use harness::{
    Rabbit, eventually, json,
    lapin::{
        self, BasicProperties, Channel, Connection, ConnectionProperties, Consumer, Result,
        options::*,
        types::{AMQPValue, FieldTable},
    },
};
use model::{Delivery, Kind, Rules};

use crate::operations::{Operation, SLOTS};

struct Slot {
    channel: Channel,
    /// Cancelled ones too, since lapin acts on a consumer that is dropped.
    consumers: BTreeMap<u32, Consumer>,
    /// By tag. lapin hands them out by consumer, which hides their order on the channel.
    received: BTreeMap<u64, Delivery>,
}

impl Slot {
    async fn open(connection: &Connection) -> Result<Self> {
        let channel = connection.create_channel().await?;
        Ok(Self { channel, consumers: BTreeMap::new(), received: BTreeMap::new() })
    }
}

pub(crate) struct RealQueue<'a> {
    rabbit: &'a Rabbit,
    name: String,
    connection: Connection,
    publisher: Channel,
    slots: Vec<Slot>,
    /// What the queue dead-letters, which is the only way to see a deletion as it happens.
    graveyard: Consumer,
    /// Every queue that was declared.
    queues: Vec<String>,
}

impl<'a> RealQueue<'a> {
    pub(crate) async fn declare(rabbit: &'a Rabbit, name: String, rules: Rules) -> Result<Self> {
        let dead = format!("{name}.dead");
        let mut arguments = match rules.kind {
            Kind::Classic => json!({ "x-queue-type": "classic" }),
            Kind::Quorum => json!({
                "x-queue-type": "quorum",
                "x-dead-letter-exchange": "",
                "x-dead-letter-routing-key": dead,
            }),
        };
        arguments["x-single-active-consumer"] = rules.single_active.into();
        if let Some(limit) = rules.delivery_limit {
            arguments["x-delivery-limit"] = limit.into();
        }
        rabbit.declare(&name, arguments).await;
        rabbit.declare_classic(&dead).await;

        let connection =
            Connection::connect(&rabbit.url(), ConnectionProperties::default()).await?;
        let publisher = connection.create_channel().await?;
        publisher.confirm_select(Default::default()).await?;
        let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let graveyard = publisher
            .basic_consume(dead.as_str().into(), "dead".into(), no_ack, Default::default())
            .await?;
        let mut slots = Vec::new();
        for _ in 0..SLOTS {
            slots.push(Slot::open(&connection).await?);
        }
        let queues = vec![name.clone(), dead];
        Ok(Self { rabbit, name, connection, publisher, slots, graveyard, queues })
    }

    /// When this returns, the queue has been sent the operation, or will show it in its counts.
    pub(crate) async fn play(&mut self, operation: &Operation) -> Result<()> {
        match *operation {
            Operation::Publish(ref messages) => self.publish(&self.name, messages.clone()).await,
            Operation::DeadLetter { message, count } => self.dead_letter(message, count).await,
            Operation::Consume { slot, consumer, prefetch } => {
                let Slot { channel, consumers, .. } = &mut self.slots[slot];
                channel.basic_qos(prefetch, Default::default()).await?;
                let (queue, tag) = (self.name.as_str().into(), consumer_tag(consumer).into());
                let call =
                    channel.basic_consume(queue, tag, Default::default(), Default::default());
                consumers.insert(consumer, call.await?);
                Ok(())
            }
            Operation::Cancel { slot, consumer } => self.cancel(slot, consumer).await,
            Operation::AckAndCancel { slot, tag, consumer } => {
                self.channel(slot).basic_ack(tag, BasicAckOptions { multiple: true }).await?;
                self.cancel(slot, consumer).await
            }
            Operation::Ack { slot, tag, multiple } => {
                self.channel(slot).basic_ack(tag, BasicAckOptions { multiple }).await?;
                self.flush(slot).await
            }
            Operation::Nack { slot, tag } => {
                let options = BasicNackOptions { multiple: false, requeue: true };
                self.channel(slot).basic_nack(tag, options).await?;
                self.flush(slot).await
            }
            Operation::Reject { slot, tag, requeue } => {
                self.channel(slot).basic_reject(tag, BasicRejectOptions { requeue }).await?;
                self.flush(slot).await
            }
            Operation::Reopen { slot } => {
                self.channel(slot).close(200, "".into()).await?;
                self.slots[slot] = Slot::open(&self.connection).await?;
                Ok(())
            }
        }
    }

    /// The ready messages and the consumers.
    pub(crate) async fn counts(&self) -> Result<(u32, u32)> {
        self.counts_on(&self.publisher).await
    }

    /// What has arrived on a channel since [`forget_received`](Self::forget_received).
    pub(crate) fn received(&mut self, slot: usize) -> Vec<Delivery> {
        let Slot { consumers, received, .. } = &mut self.slots[slot];
        for (&consumer, stream) in consumers {
            for delivery in arrived(stream) {
                let count = |name| header(&delivery, name).map(integer);
                let delivery = Delivery {
                    tag: delivery.delivery_tag,
                    consumer,
                    message: message_of(&delivery),
                    redelivered: delivery.redelivered,
                    delivery_count: count("x-delivery-count"),
                    acquired_count: count("x-acquired-count"),
                };
                received.insert(delivery.tag, delivery);
            }
        }
        received.values().copied().collect()
    }

    pub(crate) fn forget_received(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.received.clear());
    }

    /// The messages that passed the delivery limit since the last call.
    pub(crate) fn take_deleted(&mut self) -> impl Iterator<Item = u32> {
        let limit = AMQPValue::LongString("delivery_limit".into());
        arrived(&mut self.graveyard)
            .filter(move |dead| header(dead, "x-last-death-reason") == Some(&limit))
            .map(|dead| message_of(&dead))
    }

    pub(crate) async fn delete(self) -> Result<()> {
        for queue in &self.queues {
            self.rabbit.delete_queue(queue).await;
        }
        self.connection.close(200, "".into()).await
    }

    fn channel(&self, slot: usize) -> &Channel {
        &self.slots[slot].channel
    }

    async fn cancel(&self, slot: usize, consumer: u32) -> Result<()> {
        self.channel(slot).basic_cancel(consumer_tag(consumer).into(), Default::default()).await
    }

    /// A settlement has no reply, but a channel passes it on before it answers a later question.
    async fn flush(&self, slot: usize) -> Result<()> {
        self.counts_on(self.channel(slot)).await.map(drop)
    }

    async fn counts_on(&self, channel: &Channel) -> Result<(u32, u32)> {
        let (name, options) = (self.name.as_str().into(), QueueDeclareOptions::default().passive());
        let queue = channel.queue_declare(name, options, FieldTable::default()).await?;
        Ok((queue.message_count(), queue.consumer_count()))
    }

    async fn publish(&self, queue: &str, messages: Range<u32>) -> Result<()> {
        let mut confirms = Vec::new();
        for message in messages {
            let (body, properties) = (message.to_be_bytes(), BasicProperties::default());
            let (exchange, key, options) = ("".into(), queue.into(), Default::default());
            let call = self.publisher.basic_publish(exchange, key, options, &body, properties);
            confirms.push(call.await?);
        }
        for confirm in confirms {
            assert!(confirm.await?.is_ack(), "{queue} refused a message");
        }
        Ok(())
    }

    /// Loses `count` channels with the message, on a queue that allows one fewer.
    async fn dead_letter(&mut self, message: u32, count: u32) -> Result<()> {
        let source = format!("{}.source-{count}", self.name);
        if !self.queues.contains(&source) {
            let arguments = json!({
                "x-queue-type": "quorum",
                "x-delivery-limit": count - 1,
                "x-dead-letter-exchange": "",
                "x-dead-letter-routing-key": self.name,
            });
            self.rabbit.declare(&source, arguments).await;
            self.queues.push(source.clone());
        }
        self.publish(&source, message..message + 1).await?;
        for _ in 0..count {
            let channel = self.connection.create_channel().await?;
            eventually("the message to be back in its source", || async {
                let got = channel.basic_get(source.as_str().into(), Default::default()).await;
                got.expect("get from the source").is_some()
            })
            .await;
            channel.close(200, "".into()).await?;
        }
        Ok(())
    }
}

fn consumer_tag(consumer: u32) -> String {
    format!("{consumer:010}")
}

fn arrived(consumer: &mut Consumer) -> impl Iterator<Item = lapin::message::Delivery> {
    std::iter::from_fn(|| Some(consumer.next().now_or_never()??.expect("a delivery")))
}

fn message_of(delivery: &lapin::message::Delivery) -> u32 {
    u32::from_be_bytes(delivery.data[..].try_into().expect("a body of four bytes"))
}

fn header<'a>(delivery: &'a lapin::message::Delivery, name: &str) -> Option<&'a AMQPValue> {
    delivery.properties.headers().as_ref()?.inner().get(name)
}

fn integer(value: &AMQPValue) -> u32 {
    let count = value.as_long_long_int().and_then(|count| count.try_into().ok());
    count.unwrap_or_else(|| panic!("not a count: {value:?}"))
}
