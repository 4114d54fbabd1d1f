//! Spring AMQP's conventions, and scenarios from its container's tests, where no Java is needed.
//! `interop/` runs the real library.

#[cfg(target_os = "linux")]
mod bombs;
mod compression;
mod fragments;
mod framing;
mod lifecycle;
mod outcomes;
mod scenarios;
mod serialized;

use std::io::Write;

use flate2::{
    Compression,
    write::{GzEncoder, ZlibEncoder},
};
use harness::{
    Rabbit, json,
    lapin::{BasicProperties, message::Delivery, types::AMQPValue},
    table,
};
use rabbit_listener::{Broker, ContainerBuilder, Failure, ListenerContainer, State};

use crate::support::{Seen, builder, record, setup};

/// A virtual host with the queue `work`, and a listener that notes what it is given.
struct Work {
    rabbit: Rabbit,
    broker: Broker,
    seen: Seen<String>,
}

impl Work {
    async fn new() -> Self {
        let (rabbit, broker) = setup().await;
        rabbit.declare_classic("work").await;
        Self { rabbit, broker, seen: Seen::new() }
    }

    /// With a `work` that dead-letters to the queue `dead`.
    async fn with_dead_letters() -> Self {
        let (rabbit, broker) = setup().await;
        rabbit.declare_classic("dead").await;
        let arguments = json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"});
        rabbit.declare("work", arguments).await;
        Self { rabbit, broker, seen: Seen::new() }
    }

    fn builder(&self) -> ContainerBuilder {
        builder(&self.broker).queue("work")
    }

    async fn record_text(&self, builder: ContainerBuilder) -> ListenerContainer {
        builder.state(self.seen.clone()).handler(record::<String>).start().await.unwrap()
    }

    async fn publish(&self, body: impl AsRef<[u8]>, properties: BasicProperties) {
        self.rabbit.publish_with("", "work", body, properties).await;
    }

    /// Sends a message that must be parked as it came, and returns the reason.
    async fn reason_for_parking(&self, body: &[u8], properties: BasicProperties) -> String {
        self.publish(body, properties.clone()).await;
        let parked = self.rabbit.receive("work.dlq").await;
        assert!(parked.data == body, "the parked body is the original");
        assert_eq!(parked.properties.content_encoding(), properties.content_encoding());
        header(&parked, "x-exception-message").as_long_string().unwrap().to_string()
    }

    /// Checks that the listener has had nothing so far, and still works.
    async fn assert_untouched(&self) {
        self.rabbit.publish("work", "next").await;
        assert_eq!(self.seen.at_least(1).await, ["next"]);
    }

    /// Stops the container, which returns whatever it has not settled, and finds the queue empty.
    async fn assert_settled(&self, container: ListenerContainer) {
        assert!(container.stop().await.is_clean());
        assert_eq!(self.rabbit.ready("work").await, 0);
    }
}

/// Notes a text, and does what its first word says.
async fn obey(State(seen): State<Seen<String>>, text: String) -> Result<(), Failure> {
    seen.push(text.clone());
    let times = seen.all().iter().filter(|known| **known == text).count();
    match (text.split(' ').next().unwrap(), times) {
        ("permanent", _) => Err(Failure::permanent("no")),
        ("reject", _) => Err(Failure::reject("no")),
        ("always", _) | ("once", 1) => Err(Failure::retry("no")),
        ("requeue", 1) => Err(Failure::requeue("no")),
        ("hang", 1) => std::future::pending().await,
        _ => Ok(()),
    }
}

fn header(delivery: &Delivery, name: &str) -> AMQPValue {
    delivery.properties.headers().as_ref().unwrap().inner()[name].clone()
}

fn encoded(encoding: &str) -> BasicProperties {
    BasicProperties::default().with_content_encoding(encoding.into())
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes.as_ref()).and_then(|()| encoder.finish()).unwrap()
}

fn deflate(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes.as_ref()).and_then(|()| encoder.finish()).unwrap()
}

/// The body of a batch.
fn framed(fragments: &[&str]) -> Vec<u8> {
    let frame = |text: &&str| [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat();
    fragments.iter().flat_map(frame).collect()
}

/// The properties of a batch.
fn batch(id: &str) -> BasicProperties {
    let headers = table(json!({"springBatchFormat": "lengthHeader4"}));
    BasicProperties::default().with_message_id(id.into()).with_headers(headers)
}
