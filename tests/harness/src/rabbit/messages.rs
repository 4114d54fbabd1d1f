//! Putting messages in and taking them out.

use std::collections::VecDeque;

use futures::StreamExt;
use lapin::{
    BasicProperties, Channel, Confirmation, Consumer, PublisherConfirm,
    message::Delivery,
    options::{BasicGetOptions, BasicPublishOptions},
};

use super::{Rabbit, client::expect};
use crate::eventually;

/// How many publishes may await their confirms at once.
const WINDOW: usize = 2_000;

/// A subscription that keeps whatever it is given.
#[derive(Debug)]
pub struct DeadConsumer {
    channel: Channel,
    deliveries: Consumer,
}

impl DeadConsumer {
    /// Closes its channel, which returns its messages.
    pub async fn close(self) {
        expect("close a channel", self.channel.close(200, "".into())).await;
    }
}

impl Rabbit {
    /// Sends one persistent message to a queue. Like every publish here, it waits for the
    /// confirm and panics if the message is refused or unroutable.
    pub async fn publish(&self, queue: &str, body: impl AsRef<[u8]>) {
        self.publish_many(queue, [body]).await;
    }

    /// Sends persistent messages to a queue, in order.
    pub async fn publish_many(&self, queue: &str, bodies: impl IntoIterator<Item: AsRef<[u8]>>) {
        let persistent = |body| (body, BasicProperties::default().with_delivery_mode(2));
        self.publish_many_with("", queue, bodies.into_iter().map(persistent)).await;
    }

    /// Sends one message with exactly these properties. The exchange `""` routes by queue name.
    pub async fn publish_with(
        &self,
        exchange: &str,
        key: &str,
        body: impl AsRef<[u8]>,
        properties: BasicProperties,
    ) {
        self.publish_many_with(exchange, key, [(body, properties)]).await;
    }

    /// Sends messages, each with exactly its properties, in order.
    pub async fn publish_many_with<B: AsRef<[u8]>>(
        &self,
        exchange: &str,
        key: &str,
        messages: impl IntoIterator<Item = (B, BasicProperties)>,
    ) {
        let what = format!("publish to exchange {exchange:?} with key {key:?}");
        let channel = self.publisher.channel().await;
        expect(&what, channel.confirm_select(Default::default())).await;
        let options = BasicPublishOptions { mandatory: true, ..Default::default() };
        let mut pending = VecDeque::new();
        for (body, properties) in messages {
            let call = channel.basic_publish(
                exchange.into(),
                key.into(),
                options,
                body.as_ref(),
                properties,
            );
            pending.push_back(expect(&what, call).await);
            if pending.len() == WINDOW {
                confirmed(&what, pending.pop_front().expect("a full window")).await;
            }
        }
        for confirm in pending {
            confirmed(&what, confirm).await;
        }
    }

    /// Removes and returns the first ready message of a queue, which must exist.
    pub async fn get(&self, queue: &str) -> Option<Delivery> {
        get(&self.channel().await, queue).await
    }

    /// Removes and returns every ready message of a queue, which must exist.
    pub async fn drain(&self, queue: &str) -> Vec<Delivery> {
        let channel = self.channel().await;
        let mut deliveries = Vec::new();
        while let Some(delivery) = get(&channel, queue).await {
            deliveries.push(delivery);
        }
        deliveries
    }

    /// Like [`drain`](Self::drain), but returns only the bodies, as text.
    pub async fn drain_text(&self, queue: &str) -> Vec<String> {
        let text = |delivery: Delivery| String::from_utf8_lossy(&delivery.data).into_owned();
        self.drain(queue).await.into_iter().map(text).collect()
    }

    /// Waits until a queue exists and has a message, then removes and returns the first.
    pub async fn receive(&self, queue: &str) -> Delivery {
        let what = format!("a message in {queue}");
        eventually(&what, || async { self.ready(queue).await > 0 }).await;
        self.get(queue).await.expect("nobody else takes the message")
    }

    /// Subscribes a channel that never settles anything, as a dead consumer's does. It ends with
    /// [`DeadConsumer::close`].
    pub async fn dead_consumer(&self, queue: &str, prefetch: u16) -> DeadConsumer {
        let (what, channel) = (format!("consume {queue}"), self.channel().await);
        expect(&what, channel.basic_qos(prefetch, Default::default())).await;
        let (options, arguments) = Default::default();
        let call = channel.basic_consume(queue.into(), "".into(), options, arguments);
        let deliveries = expect(&what, call).await;
        DeadConsumer { channel, deliveries }
    }

    /// Has the first `count` messages of a queue delivered and returned, `times` over. The queue
    /// must have no other consumer.
    pub async fn return_messages(&self, queue: &str, count: u16, times: usize) {
        for _ in 0..times {
            let mut consumer = self.dead_consumer(queue, count).await;
            for _ in 0..count {
                let next = consumer.deliveries.next();
                expect(&format!("receive from {queue}"), async { next.await.transpose() }).await;
            }
            consumer.close().await;
            eventually("the consumer to go", || async { self.consumers(queue).await == 0 }).await;
        }
    }
}

async fn confirmed(what: &str, confirm: PublisherConfirm) {
    match expect(what, confirm).await {
        Confirmation::Ack(None) => {}
        Confirmation::Ack(Some(_)) => panic!("the harness cannot {what}: unroutable"),
        _ => panic!("the harness cannot {what}: refused"),
    }
}

async fn get(channel: &Channel, queue: &str) -> Option<Delivery> {
    let call = channel.basic_get(queue.into(), BasicGetOptions { no_ack: true });
    Some(expect(&format!("get from {queue}"), call).await?.delivery)
}
