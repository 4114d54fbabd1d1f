//! Spans, as a subscriber that formats lines sees them.

use harness::eventually;
use rabbit_listener::{Message, Queue};
use tracing_subscriber::{fmt::format::FmtSpan, prelude::*};

use super::{lines::Lines, process::own_process, send};
use crate::support::{builder, connect};

async fn log_in_a_listener(url: String, lines: &Lines) -> String {
    let broker = connect(url).await;
    let container = builder(&broker).queue(Queue::classic("q"));
    let _container = container.handler(async || tracing::info!("inside")).start().await.unwrap();
    send(&broker, Message::text("12345").with_id("id").with_correlation_id("talk")).await;
    eventually("the listener logs", || async { !lines.with("inside").is_empty() }).await;
    lines.with("inside").remove(0)
}

#[tokio::test]
async fn a_listeners_own_lines_gain_only_the_queue_the_id_and_the_attempt() {
    let Some(url) = own_process().await else { return };
    let lines = Lines::new();
    tracing_subscriber::registry().with(lines.layer(FmtSpan::NONE)).init();
    let line = log_in_a_listener(url, &lines).await;
    let span = r#" process{queue="q" message_id="id" attempt=1 otel.kind="consumer"}: "#;
    assert!(line.contains(span), "{line}");
}

#[cfg(feature = "opentelemetry")]
#[tokio::test]
async fn they_stay_short_beside_an_opentelemetry_layer() {
    let Some(url) = own_process().await else { return };
    let lines = Lines::new();
    let subscriber = tracing_subscriber::registry().with(lines.layer(FmtSpan::NONE));
    subscriber.with(tracing_opentelemetry::layer()).init();
    let line = log_in_a_listener(url, &lines).await;
    assert!(line.contains(r#"message_id="id""#) && !line.contains("messaging."), "{line}");
}

#[tokio::test]
async fn each_send_and_call_has_the_conventional_fields_by_the_time_its_span_closes() {
    let Some(url) = own_process().await else { return };
    let lines = Lines::new();
    tracing_subscriber::registry().with(lines.layer(FmtSpan::CLOSE)).init();
    log_in_a_listener(url, &lines).await;
    eventually("both spans close", || async { lines.with(": close").len() == 2 }).await;

    for (operation, kind) in [("send", "producer"), ("process", "consumer")] {
        let mut closed = lines.with(": close").into_iter();
        let line = closed.find(|line| line.contains(&format!("{operation}{{"))).unwrap();
        for field in [
            &format!(r#"otel.name="{operation} q""#),
            &format!(r#"otel.kind="{kind}""#),
            &format!(r#"messaging.operation.name="{operation}""#),
            &format!(r#"messaging.operation.type="{operation}""#),
            r#"messaging.system="rabbitmq""#,
            r#"messaging.destination.name="q""#,
            r#"messaging.rabbitmq.destination.routing_key="q""#,
            r#"messaging.message.id="id""#,
            r#"messaging.message.conversation_id="talk""#,
            "messaging.message.body.size=5",
        ] {
            assert!(line.contains(field), "no {field} in {line}");
        }
    }
}
