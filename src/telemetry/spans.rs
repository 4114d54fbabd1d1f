//! Spans, named and tagged by OpenTelemetry's conventions for messaging.

use std::ops::Deref;

use tracing::{Span, Value, field::Empty, info_span, level_filters::LevelFilter};

use super::propagation::{adopt, set_attribute};
use crate::message::{Destination, Message};

const BODY_SIZE: &str = "messaging.message.body.size";

/// With no subscriber, tracing would work out a span's fields and give them to `log` as a line.
fn unheard() -> bool {
    LevelFilter::current() < LevelFilter::INFO
}

/// The span of one attempt at a delivery.
///
/// A formatter repeats a span's fields in each line that is logged inside it, so the conventional
/// attributes are not fields while the listener runs. An OpenTelemetry layer that we can reach gets
/// them at once, in time for its sampler. Any other subscriber gets them when this is dropped.
pub(crate) struct ProcessSpan {
    span: Span,
    pending: Option<Box<Attributes>>,
}

struct Attributes {
    name: String,
    texts: [(&'static str, Option<String>); 4],
    body_size: i64,
}

impl Attributes {
    const FIXED: [(&str, &str); 3] = [
        ("messaging.system", "rabbitmq"),
        ("messaging.operation.name", "process"),
        ("messaging.operation.type", "process"),
    ];

    fn new(queue: &str, destination: &Destination, message: &Message) -> Self {
        let texts = [
            ("messaging.destination.name", Some(queue)),
            ("messaging.rabbitmq.destination.routing_key", Some(destination.routing_key())),
            ("messaging.message.id", message.id()),
            ("messaging.message.conversation_id", message.correlation_id()),
        ];
        Self {
            name: format!("process {queue}"),
            texts: texts.map(|(name, text)| (name, text.map(str::to_owned))),
            body_size: number(message.body().len()),
        }
    }

    fn export(self, span: &Span) {
        span.record("otel.name", self.name);
        Self::FIXED.into_iter().for_each(|(name, text)| set_attribute(span, name, text));
        for (name, text) in self.texts {
            text.into_iter().for_each(|text| set_attribute(span, name, text));
        }
        set_attribute(span, BODY_SIZE, self.body_size);
    }

    fn record(self, span: &Span) {
        span.record("otel.name", self.name);
        for (name, text) in Self::FIXED {
            span.record(name, text);
        }
        for (name, text) in self.texts {
            span.record(name, text);
        }
        span.record(BODY_SIZE, self.body_size);
    }
}

impl Deref for ProcessSpan {
    type Target = Span;

    fn deref(&self) -> &Span {
        &self.span
    }
}

impl Drop for ProcessSpan {
    fn drop(&mut self) {
        if let Some(attributes) = self.pending.take() {
            attributes.record(&self.span);
        }
    }
}

/// The fields are evaluated only if someone listens.
pub(crate) fn process_span(
    queue: &str,
    destination: &Destination,
    message: &Message,
    attempt: u32,
) -> ProcessSpan {
    if unheard() {
        return ProcessSpan { span: Span::none(), pending: None };
    }
    let span = info_span!(
        target: "rabbit_listener::span",
        parent: None,
        "process",
        queue,
        message_id = message.id(),
        attempt = i64::from(attempt),
        // A span's kind cannot change once it has started.
        otel.kind = "consumer",
        otel.name = Empty,
        otel.status_code = Empty,
        error.type = Empty,
        messaging.system = Empty,
        messaging.operation.name = Empty,
        messaging.operation.type = Empty,
        messaging.destination.name = Empty,
        messaging.rabbitmq.destination.routing_key = Empty,
        messaging.message.id = Empty,
        messaging.message.conversation_id = Empty,
        messaging.message.body.size = Empty,
        messaging.batch.message_count = Empty,
    );
    let mut pending = None;
    if !span.is_disabled() {
        let attributes = Attributes::new(queue, destination, message);
        if adopt(&span, message.headers()) {
            attributes.export(&span);
        } else {
            pending = Some(Box::new(attributes));
        }
    }
    ProcessSpan { span, pending }
}

/// No line is logged inside it, so it has all its fields from the start.
pub(crate) fn send_span(destination: &Destination, message: &Message) -> Span {
    if unheard() {
        return Span::none();
    }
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
        messaging.message.body.size = number(message.body().len()),
    )
}

pub(crate) fn record_error(span: &Span, kind: impl Value) {
    span.record("otel.status_code", "ERROR").record("error.type", kind);
}

pub(crate) fn record_batch(span: &Span, messages: usize) {
    span.record("messaging.batch.message_count", number(messages));
}

/// OpenTelemetry has no unsigned integers, and its layer turns one into a string.
fn number(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}
