//! Declaring, deleting and counting queues and exchanges.

use lapin::{
    Channel, ErrorKind, ExchangeKind, Queue,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    protocol::{AMQPErrorKind, AMQPSoftError},
    types::{AMQPValue, FieldTable},
};
use serde_json::{Value, json};

use super::{Rabbit, client::expect};

/// Turns a JSON object into arguments or headers. Integers become 64-bit and text long strings.
pub fn table(object: Value) -> FieldTable {
    let Value::Object(entries) = object else { panic!("not a JSON object: {object}") };
    let mut table = FieldTable::default();
    for (name, value) in entries {
        table.insert(name.into(), field(value));
    }
    table
}

fn field(value: Value) -> AMQPValue {
    match value {
        Value::Null => AMQPValue::Void,
        Value::Bool(flag) => AMQPValue::Boolean(flag),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => AMQPValue::LongLongInt(integer),
            None => AMQPValue::Double(number.as_f64().expect("a finite number")),
        },
        Value::String(text) => AMQPValue::LongString(text.into()),
        Value::Array(items) => {
            AMQPValue::FieldArray(items.into_iter().map(field).collect::<Vec<_>>().into())
        }
        Value::Object(_) => AMQPValue::FieldTable(table(value)),
    }
}

impl Rabbit {
    /// A new lapin channel, for whatever the methods here do not cover.
    pub async fn channel(&self) -> Channel {
        self.auditor.channel().await
    }

    /// Declares a durable classic queue.
    pub async fn declare_classic(&self, queue: &str) {
        self.declare(queue, json!({ "x-queue-type": "classic" })).await;
    }

    /// Declares a quorum queue.
    pub async fn declare_quorum(&self, queue: &str) {
        self.declare(queue, json!({ "x-queue-type": "quorum" })).await;
    }

    /// Declares a stream.
    pub async fn declare_stream(&self, queue: &str) {
        self.declare(queue, json!({ "x-queue-type": "stream" })).await;
    }

    /// Declares a durable queue, as in
    /// `declare("q", json!({ "x-queue-type": "quorum", "x-delivery-limit": 3 }))`.
    pub async fn declare(&self, queue: &str, arguments: Value) {
        let channel = self.channel().await;
        let call =
            channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), table(arguments));
        expect(&format!("declare {queue}"), call).await;
    }

    /// Deletes a queue with its messages, if it exists.
    pub async fn delete_queue(&self, queue: &str) {
        let channel = self.channel().await;
        let call = channel.queue_delete(queue.into(), Default::default());
        expect(&format!("delete {queue}"), call).await;
    }

    /// Removes the ready messages of a queue.
    pub async fn purge(&self, queue: &str) {
        let channel = self.channel().await;
        let call = channel.queue_purge(queue.into(), Default::default());
        expect(&format!("purge {queue}"), call).await;
    }

    /// Declares a durable exchange of a kind such as `"direct"` or `"topic"`.
    pub async fn declare_exchange(&self, exchange: &str, kind: &str) {
        let channel = self.channel().await;
        let kind = ExchangeKind::Custom(kind.to_owned());
        let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
        let call = channel.exchange_declare(exchange.into(), kind, options, Default::default());
        expect(&format!("declare {exchange}"), call).await;
    }

    /// Deletes an exchange, if it exists.
    pub async fn delete_exchange(&self, exchange: &str) {
        let channel = self.channel().await;
        let call = channel.exchange_delete(exchange.into(), Default::default());
        expect(&format!("delete {exchange}"), call).await;
    }

    /// Binds a queue to an exchange.
    pub async fn bind(&self, queue: &str, exchange: &str, key: &str) {
        let channel = self.channel().await;
        let (options, arguments) = Default::default();
        let call =
            channel.queue_bind(queue.into(), exchange.into(), key.into(), options, arguments);
        expect(&format!("bind {queue} to {exchange}"), call).await;
    }

    /// Removes a binding.
    pub async fn unbind(&self, queue: &str, exchange: &str, key: &str) {
        let channel = self.channel().await;
        let call =
            channel.queue_unbind(queue.into(), exchange.into(), key.into(), Default::default());
        expect(&format!("unbind {queue} from {exchange}"), call).await;
    }

    /// Whether a queue exists, exclusive ones included.
    pub async fn exists(&self, queue: &str) -> bool {
        self.queue(queue).await.is_some()
    }

    /// How many messages wait in a queue, leaving out those delivered and not yet settled.
    ///
    /// A missing queue has none, so that a test can poll one that is made at first need. The
    /// broker refuses to count another connection's exclusive queue.
    pub async fn ready(&self, queue: &str) -> u32 {
        self.probe(queue).await.map_or(0, |queue| queue.message_count())
    }

    /// How many consumers a queue has. The remarks on [`ready`](Self::ready) apply.
    pub async fn consumers(&self, queue: &str) -> u32 {
        self.probe(queue).await.map_or(0, |queue| queue.consumer_count())
    }

    async fn probe(&self, queue: &str) -> Option<Queue> {
        let channel = self.channel().await;
        let options = QueueDeclareOptions::default().passive();
        let call = async {
            match channel.queue_declare(queue.into(), options, Default::default()).await {
                Err(error) if is_not_found(&error) => Ok(None),
                outcome => outcome.map(Some),
            }
        };
        expect(&format!("count {queue}"), call).await
    }
}

fn is_not_found(error: &lapin::Error) -> bool {
    matches!(error.kind(), ErrorKind::ProtocolError(error)
        if *error.kind() == AMQPErrorKind::Soft(AMQPSoftError::NOTFOUND))
}
