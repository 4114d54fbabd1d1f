//! W3C trace context, as an OpenTelemetry exporter sees it.

use harness::eventually;
use opentelemetry::{
    Value,
    trace::{SpanId, SpanKind, Status, TracerProvider},
};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use rabbit_listener::{Destination, Failure, Headers, Message, Queue, RetryPolicy};
use tracing::{Instrument, info_span, level_filters::LevelFilter};
use tracing_subscriber::prelude::*;

use super::{process::own_process, send};
use crate::support::{Seen, builder, connect, ms, record};

struct Exported(InMemorySpanExporter);

impl Exported {
    fn install() -> Self {
        let exporter = InMemorySpanExporter::default();
        let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
        tracing_subscriber::registry().with(LevelFilter::INFO).with(layer).init();
        Self(exporter)
    }

    /// Waits for exactly `N` finished spans of that name.
    async fn named<const N: usize>(&self, name: &str) -> [SpanData; N] {
        let spans = || {
            let mut spans = self.0.get_finished_spans().unwrap();
            spans.retain(|span| span.name == name);
            spans
        };
        eventually(&format!("{N} of {name} end"), || async { spans().len() >= N }).await;
        spans().try_into().unwrap()
    }
}

fn attribute(span: &SpanData, name: &str) -> Option<String> {
    span.attributes.iter().find(|pair| pair.key.as_str() == name).map(|pair| pair.value.to_string())
}

#[track_caller]
fn assert_child(child: &SpanData, parent: &SpanData) {
    assert_eq!(child.span_context.trace_id(), parent.span_context.trace_id());
    assert_eq!(child.parent_span_id, parent.span_context.span_id());
}

#[tokio::test]
async fn one_trace_runs_through_a_send_its_retries_a_delay_and_parking() {
    let Some(url) = own_process().await else { return };
    let (exported, broker) = (Exported::install(), connect(url).await);
    let failing = builder(&broker)
        .queue(Queue::classic("q"))
        .retry(RetryPolicy::no_retries().in_process([ms(1)]).delayed([ms(20)]))
        .handler(|| async { Err::<(), _>(Failure::retry("no")) });
    let _failing = failing.start().await.unwrap();
    let parking = builder(&broker).queue(Queue::classic("q.dlq")).handler(|| async {});
    let _parking = parking.start().await.unwrap();
    send(&broker, Message::text("")).instrument(info_span!("checkout")).await;

    let [from_parking] = exported.named("process q.dlq").await;
    let ([checkout], [sent]) = (exported.named("checkout").await, exported.named("send q").await);
    assert_child(&sent, &checkout);
    assert_eq!(sent.span_kind, SpanKind::Producer);
    assert_child(&from_parking, &sent);
    for (attempt, number) in exported.named::<3>("process q").await.iter().zip(["1", "2", "3"]) {
        assert_child(attempt, &sent);
        assert_eq!(attempt.span_kind, SpanKind::Consumer);
        assert_eq!(attribute(attempt, "attempt").unwrap(), number);
        assert!(matches!(attempt.status, Status::Error { .. }));
    }
}

#[tokio::test]
async fn a_reply_carries_the_context_of_the_call_that_made_it() {
    let Some(url) = own_process().await else { return };
    let (exported, broker) = (Exported::install(), connect(url).await);
    let container = builder(&broker).queue(Queue::classic("q")).handler(|| async { "pong" });
    let _container = container.start().await.unwrap();
    let publisher = broker.publisher();
    let reply = publisher.request(Destination::queue("q"), Message::text("ping")).await.unwrap();

    let ([sent], [call]) = (exported.named("send q").await, exported.named("process q").await);
    assert_child(&call, &sent);
    let (trace, span) = (call.span_context.trace_id(), call.span_context.span_id());
    assert_eq!(reply.headers().get_str("traceparent").unwrap(), format!("00-{trace}-{span}-01"));
}

#[tokio::test]
async fn another_clients_context_flows_on_to_what_the_listener_sends() {
    const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
    let Some(url) = own_process().await else { return };
    let (broker, seen) = (connect(url).await, Seen::new());
    broker.declare(Queue::classic("q")).await.unwrap();
    // With no subscriber yet, these headers are sent as they are.
    let traced = Message::text("")
        .with_header("traceparent", format!("00-{TRACE}-b7ad6b7169203331-01"))
        .with_header("tracestate", "vendor=1");
    send(&broker, traced).await;
    send(&broker, Message::text("").with_header("traceparent", "nonsense")).await;

    let exported = Exported::install();
    let next = builder(&broker).queue(Queue::classic("next")).state(seen.clone());
    let _next = next.handler(record::<Headers>).start().await.unwrap();
    let publisher = broker.publisher().with_destination(Destination::queue("next"));
    let first = builder(&broker).queue("q").handler(move || {
        let publisher = publisher.clone();
        async move { publisher.send(None, Message::text("")).await.map(drop) }
    });
    let _first = first.start().await.unwrap();

    let headers = seen.at_least(2).await.remove(0);
    assert!(headers.get_str("traceparent").unwrap().contains(TRACE));
    assert_eq!(headers.get_str("tracestate"), Some("vendor=1"));
    let [continued, fresh] = exported.named("process q").await;
    assert_eq!(continued.parent_span_id.to_string(), "b7ad6b7169203331");
    assert_eq!(fresh.parent_span_id, SpanId::INVALID);
}

#[tokio::test]
async fn the_span_of_a_failed_send_has_its_kind_of_error() {
    let Some(url) = own_process().await else { return };
    let (exported, broker) = (Exported::install(), connect(url).await);
    let destination = Destination::exchange("amq.direct", "typo");
    broker.publisher().send(destination, Message::text("")).await.unwrap_err();

    let [sent] = exported.named("send amq.direct").await;
    assert!(matches!(sent.status, Status::Error { .. }));
    assert_eq!(attribute(&sent, "error.type").unwrap(), "Unroutable");
}

#[tokio::test]
async fn spans_have_the_conventional_attributes_once_each_and_numbers_as_numbers() {
    let Some(url) = own_process().await else { return };
    let (exported, broker) = (Exported::install(), connect(url).await);
    let container = builder(&broker).queue(Queue::classic("q")).batch(1, ms(1));
    let _container = container.batch_handler(async |_: Vec<String>| {}).start().await.unwrap();
    send(&broker, Message::text("12345").with_id("id").with_correlation_id("talk")).await;

    let ([sent], [call]) = (exported.named("send q").await, exported.named("process q").await);
    let values = |span: &SpanData, name: &str| -> Vec<Value> {
        let named = span.attributes.iter().filter(|pair| pair.key.as_str() == name);
        named.map(|pair| pair.value.clone()).collect()
    };
    for (span, operation) in [(&sent, "send"), (&call, "process")] {
        for (name, text) in [
            ("system", "rabbitmq"),
            ("operation.name", operation),
            ("operation.type", operation),
            ("destination.name", "q"),
            ("rabbitmq.destination.routing_key", "q"),
            ("message.id", "id"),
            ("message.conversation_id", "talk"),
        ] {
            assert_eq!(values(span, &format!("messaging.{name}")), [text.into()], "{name}");
        }
        assert_eq!(values(span, "messaging.message.body.size"), [Value::I64(5)]);
    }
    for name in ["attempt", "messaging.batch.message_count"] {
        assert_eq!(values(&call, name), [Value::I64(1)], "{name}");
    }
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn a_trace_runs_through_the_outbox() {
    use rabbit_listener::outbox::{Outbox, sqlx};
    let Some(url) = own_process().await else { return };
    let (exported, broker) = (Exported::install(), connect(url).await);
    let container = builder(&broker).queue(Queue::classic("q")).handler(|| async {});
    let _container = container.start().await.unwrap();
    let (pool, _folder) = <sqlx::Sqlite as crate::outbox::rig::Database>::empty().await;
    let outbox = Outbox::new(pool.clone());
    outbox.set_up().await.unwrap();
    let mut connection = pool.acquire().await.unwrap();
    let sending = outbox.send(&mut connection, Destination::queue("q"), Message::text(""));
    sending.instrument(info_span!("checkout")).await.unwrap();

    let _relay = outbox.relay(&broker).start().await.unwrap();

    let [call] = exported.named("process q").await;
    let ([checkout], [sent]) = (exported.named("checkout").await, exported.named("send q").await);
    assert_child(&sent, &checkout);
    assert_child(&call, &sent);
}
