//! Spans, named and tagged by OpenTelemetry's conventions for messaging.

use tracing::{Span, Value, field::Empty, info_span};

use super::propagation::adopt;
use crate::message::{Destination, Message};

/// The span of one attempt at a delivery. The fields are evaluated only if someone listens.
pub(crate) fn process_span(
    queue: &str,
    destination: &Destination,
    message: &Message,
    attempt: u32,
) -> Span {
    let span = info_span!(
        target: "rabbit_listener::span",
        parent: None,
        "process",
        otel.name = format!("process {queue}"),
        otel.kind = "consumer",
        otel.status_code = Empty,
        error.type = Empty,
        messaging.system = "rabbitmq",
        messaging.operation.name = "process",
        messaging.operation.type = "process",
        messaging.destination.name = queue,
        messaging.rabbitmq.destination.routing_key = destination.routing_key(),
        messaging.message.id = message.id(),
        messaging.message.conversation_id = message.correlation_id(),
        messaging.message.body.size = message.body().len(),
        messaging.batch.message_count = Empty,
        attempt,
    );
    adopt(&span, message.headers());
    span
}

pub(crate) fn send_span(destination: &Destination, message: &Message) -> Span {
    // A routing key can be different for each message, and a span's name should not be.
    let name = destination.queue_name().unwrap_or(destination.exchange_name());
    info_span!(
        target: "rabbit_listener::span",
        "send",
        otel.name = format!("send {name}"),
        otel.kind = "producer",
        otel.status_code = Empty,
        error.type = Empty,
        messaging.system = "rabbitmq",
        messaging.operation.name = "send",
        messaging.operation.type = "send",
        messaging.destination.name = name,
        messaging.rabbitmq.destination.routing_key = destination.routing_key(),
        messaging.message.id = message.id(),
        messaging.message.conversation_id = message.correlation_id(),
        messaging.message.body.size = message.body().len(),
    )
}

pub(crate) fn record_error(span: &Span, kind: impl Value) {
    span.record("otel.status_code", "ERROR").record("error.type", kind);
}

pub(crate) fn record_batch(span: &Span, messages: usize) {
    span.record("messaging.batch.message_count", messages);
}
