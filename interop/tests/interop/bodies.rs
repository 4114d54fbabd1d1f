use rabbit_listener::{Json, Message};
use serde_json::json;

use crate::peer::{Order, Peers, order};

#[tokio::test]
async fn text_from_spring_is_read_in_its_charset() {
    let peers = Peers::new().await;
    let mut inbox = peers.inbox("rust").await;
    for (charset, text) in [
        ("UTF-8", "grüße 世界 🐇"),
        ("UTF-16", "grüße 世界 🐇"),
        ("UTF-16BE", "grüße 世界 🐇"),
        ("UTF-16LE", "grüße 世界 🐇"),
        ("US-ASCII", "plain"),
        ("ISO-8859-1", "grüße"),
        ("ISO-8859-15", "5 €"),
        ("windows-1252", "5 € …"),
        ("Shift_JIS", "世界"),
    ] {
        peers.spring_sends(text, json!({"charset": charset})).await;
        let delivery = inbox.next().await;
        assert_eq!(delivery.content_encoding(), Some(charset));
        assert_eq!(delivery.to_text().unwrap(), text, "in {charset}");
    }
}

#[tokio::test]
async fn iso_8859_1_is_read_as_java_reads_it() {
    let peers = Peers::new().await;
    let mut inbox = peers.inbox("rust").await;
    let every_character: String = (0..=u8::MAX).map(char::from).collect();
    for text in [&every_character, "þÿ is no byte-order mark here"] {
        peers.spring_sends(text, json!({"charset": "ISO-8859-1"})).await;
        assert_eq!(inbox.next().await.to_text().unwrap(), text);
    }
}

#[tokio::test]
async fn utf_16_without_a_mark_is_read_as_java_reads_it() {
    let peers = Peers::new().await;
    let message = Message::text("").with_body(&b"\0h\0i"[..]).with_content_encoding("UTF-16");
    let read = peers.spring_reads(message.clone(), json!({})).await;
    assert_eq!(read["payload"], *message.to_text().unwrap());
}

#[tokio::test]
async fn a_charset_that_only_java_knows_is_an_error_that_names_it() {
    let peers = Peers::new().await;
    peers.spring_sends("hello", json!({"charset": "IBM037"})).await;
    let error = peers.inbox("rust").await.next().await.to_text().unwrap_err();
    assert!(error.to_string().contains("IBM037"), "{error}");
}

#[tokio::test]
async fn our_text_is_a_string_to_spring() {
    let read = Peers::new().await.spring_reads(Message::text("grüße 🐇"), json!({})).await;
    assert_eq!(read["payload"], "grüße 🐇");
    assert_eq!(read["properties"]["contentEncoding"], "UTF-8");
}

#[tokio::test]
async fn bytes_cross_unchanged_in_both_directions() {
    let peers = Peers::new().await;
    let bytes: Vec<u8> = (0..=u8::MAX).collect();
    peers.spring_sends(("byte[]", &bytes), json!({})).await;
    assert_eq!(peers.inbox("rust").await.next().await.body(), bytes);

    let read = peers.spring_reads(Message::bytes(bytes.clone()), json!({})).await;
    assert_eq!(read["payload"], json!(["byte[]", bytes]));
}

#[tokio::test]
async fn jacksons_json_is_read_in_its_charset() {
    let peers = Peers::new().await;
    let mut inbox = peers.inbox("rust").await;
    for charset in ["UTF-8", "UTF-16", "ISO-8859-1"] {
        peers.spring_sends(("Order", order(1)), json!({"json": true, "charset": charset})).await;
        let delivery = inbox.next().await;
        assert_eq!(delivery.content_encoding(), Some(charset));
        assert_eq!(delivery.to_json::<Order>().unwrap(), order(1));
    }
    peers.spring_sends(("Order[]", [order(1), order(2)]), json!({"json": true})).await;
    assert_eq!(inbox.next().await.to_json::<Vec<Order>>().unwrap(), [order(1), order(2)]);
}

#[tokio::test]
async fn our_json_reaches_a_typed_spring_listener_without_a_type_id() {
    let peers = Peers::new().await;
    peers.spring("listen", json!("Typed")).await;
    let reply = peers.ask_spring(Message::json(&order(1)).unwrap()).await;
    assert_eq!(reply.to_json::<Order>().unwrap(), order(2));
}

#[tokio::test]
async fn a_java_serialized_body_is_parked_with_its_reason_and_spring_can_still_read_it() {
    let peers = Peers::new().await;
    let _container = peers.builder().handler(async |_: Json<i64>| {}).start().await.unwrap();
    peers.rabbit.declare_classic("rust.dlq").await;
    peers.spring_sends(("Long", 42), json!({})).await;

    let parked = peers.spring("receive", json!({"from": "rust.dlq"})).await;
    let reason = parked["headers"]["x-exception-message"].as_str().unwrap();
    assert!(reason.contains("Java-serialized"), "{reason}");
    assert_eq!(parked["payload"], json!(["Long", "42"]));
}

#[tokio::test]
async fn a_java_serialized_body_is_bytes() {
    let peers = Peers::new().await;
    peers.spring_sends(("Long", 42), json!({})).await;
    let delivery = peers.inbox("rust").await.next().await;
    assert!(delivery.body().starts_with(b"\xac\xed"), "Java's stream magic");
}
