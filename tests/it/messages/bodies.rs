//! Bodies as other clients label and encode them.

use std::io::Write;

use flate2::{Compression, write::DeflateEncoder};
use harness::{Rabbit, json, lapin::BasicProperties};
use rabbit_listener::{Json, ListenerContainer, Queue, State};
use serde_json::Value;

use crate::support::{Seen, builder, record, setup};

fn encoded(label: &str) -> BasicProperties {
    BasicProperties::default().with_content_encoding(label.into())
}

/// A listener that takes text from the queue `q`.
async fn reader() -> (Rabbit, Seen<String>, ListenerContainer) {
    let ((rabbit, broker), seen) = (setup().await, Seen::new());
    rabbit.declare_classic("q.dlq").await;
    let container = builder(&broker).queue(Queue::classic("q")).state(seen.clone());
    (rabbit, seen, container.handler(record::<String>).start().await.unwrap())
}

pub(super) async fn reason_for_parking(rabbit: &Rabbit) -> String {
    let headers = rabbit.receive("q.dlq").await.properties.headers().clone().unwrap();
    headers.inner()["x-exception-message"].as_long_string().unwrap().to_string()
}

#[tokio::test]
async fn json_is_read_whatever_its_sender_took_the_content_encoding_for() {
    let ((rabbit, broker), seen) = (setup().await, Seen::new());
    let listener = async |State(seen): State<Seen<Value>>, Json(order)| seen.push(order);
    let container = builder(&broker).queue(Queue::classic("q")).state(seen.clone());
    let _container = container.handler(listener).start().await.unwrap();
    let labels = ["1252", "application/json", "json", "65001", "IBM850", "utf_8", "none"];
    for label in labels {
        rabbit.publish_with("", "q", r#"{"id":7}"#, encoded(label)).await;
    }
    assert_eq!(seen.at_least(labels.len()).await, labels.map(|_| json!({"id": 7})));
}

#[tokio::test]
async fn text_is_read_in_a_numbered_code_page_or_a_misplaced_content_types_charset() {
    let (rabbit, seen, _container) = reader().await;
    let cases: [(&str, &[u8], &str); 6] = [
        ("1252", b"\x80 5", "€ 5"),
        ("65001", "€ 5".as_bytes(), "€ 5"),
        ("1200", b"h\0i\0", "hi"),
        ("437", b"plain", "plain"),
        ("text/plain", "café".as_bytes(), "café"),
        ("text/plain; charset=ISO-8859-1", b"caf\xe9", "café"),
    ];
    for (label, body, _) in cases {
        rabbit.publish_with("", "q", body, encoded(label)).await;
    }
    assert_eq!(seen.at_least(cases.len()).await, cases.map(|(.., text)| text));
}

#[tokio::test]
async fn a_body_that_would_be_garbled_is_parked_with_its_label() {
    let (rabbit, seen, _container) = reader().await;
    for (label, body) in [("base64", &b"eyJpZCI6N30="[..]), ("437", b"caf\x82"), ("hex", b"3132")] {
        rabbit.publish_with("", "q", body, encoded(label)).await;
        assert!(reason_for_parking(&rabbit).await.contains(label));
    }
    assert_eq!(seen.len(), 0);
}

#[tokio::test]
async fn deflate_without_its_wrapper_is_read() {
    let (rabbit, seen, _container) = reader().await;
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
    encoder.write_all("grüße".as_bytes()).unwrap();
    rabbit.publish_with("", "q", encoder.finish().unwrap(), encoded("deflate, UTF-8")).await;
    assert_eq!(seen.at_least(1).await, ["grüße"]);
}
