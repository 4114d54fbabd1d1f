use std::time::{Duration, SystemTime};

use rabbit_listener::{DeliveryMode, Destination, HeaderValue, Headers, Message, Priority};
use serde_json::{Value, json};

use crate::peer::Peers;

/// What `Samples.java` sets.
fn everything() -> Message {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    let inner = Headers::from_iter([("depth", 2_i64)]);
    Message::text("hello")
        .with_app_id("billing")
        .with_correlation_id("correlation-1")
        .with_delivery_mode(DeliveryMode::Transient)
        .with_ttl(Duration::from_secs(600))
        .with_id("message-1")
        .with_priority(Priority::new(7).unwrap())
        .with_reply_to(Destination::exchange("answers", "eu"))
        .with_timestamp(time)
        .with_message_type("greeting")
        .with_user_id("guest")
        .with_header("string", "grüße")
        .with_header("long string", "x".repeat(2000))
        .with_header("boolean", true)
        .with_header("byte", i8::MIN)
        .with_header("short", i16::MIN)
        .with_header("int", i32::MIN)
        .with_header("long", i64::MIN)
        .with_header("float", 1.5_f32)
        .with_header("double", -2.25_f64)
        .with_header("decimal", HeaderValue::Decimal { scale: 2, value: -1234 })
        .with_header("date", time)
        .with_header("bytes", vec![0_u8, 255])
        .with_header("null", HeaderValue::Void)
        .with_header("list", vec![HeaderValue::I32(1), "two".into(), HeaderValue::Void])
        .with_header("array", vec![HeaderValue::Bool(true)])
        .with_header("map", Headers::from_iter([("inner", inner)]))
}

fn headers_in_java() -> Value {
    json!({
        "string": "grüße",
        "long string": ["ByteArrayLongString", "x".repeat(2000)],
        "boolean": ["Boolean", "true"],
        "byte": ["Byte", "-128"],
        "short": ["Short", "-32768"],
        "int": ["Integer", "-2147483648"],
        "long": ["Long", "-9223372036854775808"],
        "float": ["Float", "1.5"],
        "double": ["Double", "-2.25"],
        "decimal": ["BigDecimal", "-12.34"],
        "date": ["Date", 1_700_000_000_000_i64],
        "bytes": ["byte[]", [0, 255]],
        "null": null,
        "list": ["List", [["Integer", "1"], "two", null]],
        "array": ["List", [["Boolean", "true"]]],
        "map": ["Map", {"inner": ["Map", {"depth": ["Long", "2"]}]}],
    })
}

#[tokio::test]
async fn every_property_and_header_type_from_spring_arrives() {
    let peers = Peers::new().await;
    peers.spring_sends("hello", json!({"everything": true})).await;
    let (mut got, mut expected) =
        (peers.inbox("rust").await.next().await.message().clone(), everything());

    // Java's map has its own order.
    let [got_headers, expected_headers] = [&mut got, &mut expected].map(|message| {
        let headers = std::mem::take(message.headers_mut());
        let entries = headers.iter().map(|(name, value)| (name.to_owned(), value.clone()));
        entries.collect::<std::collections::BTreeMap<_, _>>()
    });
    assert_eq!(got_headers, expected_headers);
    assert_eq!(got, expected);
}

#[tokio::test]
async fn every_property_and_header_type_reaches_spring() {
    let read = Peers::new().await.spring_reads(everything(), json!({})).await;
    assert_eq!(read["headers"], headers_in_java());
    let properties = json!({
        "appId": "billing",
        "contentEncoding": "UTF-8",
        "contentType": "text/plain",
        "correlationId": "correlation-1",
        "deliveryMode": "NON_PERSISTENT",
        "expiration": "600000",
        "messageId": "message-1",
        "priority": 7,
        "replyTo": "answers/eu",
        "retryCount": 0,
        "timestamp": ["Date", 1_700_000_000_000_i64],
        "type": "greeting",
        "userId": "guest",
    });
    assert_eq!(read["properties"], properties);
}

#[tokio::test]
async fn unsigned_headers_reach_spring_as_wider_integers() {
    let message = Message::text("")
        .with_header("8", u8::MAX)
        .with_header("16", u16::MAX)
        .with_header("32", u32::MAX);
    let read = Peers::new().await.spring_reads(message, json!({})).await;
    let widened =
        json!({"8": ["Integer", "255"], "16": ["Integer", "65535"], "32": ["Long", "4294967295"]});
    assert_eq!(read["headers"], widened);
}

#[tokio::test]
async fn every_header_type_from_spring_survives_parking() {
    let peers = Peers::new().await;
    let _container = peers.builder().handler(crate::parking::refuse).start().await.unwrap();
    peers.rabbit.declare_classic("rust.dlq").await;
    peers.spring_sends("hello", json!({"everything": true})).await;

    let parked = peers.spring("receive", json!({"from": "rust.dlq"})).await;
    for (name, value) in headers_in_java().as_object().unwrap() {
        assert_eq!(parked["headers"].get(name), Some(value), "{name}");
    }
}
