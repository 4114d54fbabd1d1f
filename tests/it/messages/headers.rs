//! User headers.

use harness::RawTable;
use rabbit_listener::{Bytes, Destination, ErrorKind, HeaderValue, Headers, Message};

use super::round_trip;
use crate::support::setup;

/// A header of each field type, and the bytes that RabbitMQ's grammar gives for them.
pub(super) fn every_type() -> (Headers, RawTable) {
    use HeaderValue as V;
    let fields: [(&str, V, u8, &[u8]); 18] = [
        ("array", V::Array(vec![V::U8(1), V::Void]), b'A', b"\0\0\0\x03B\x01V"),
        ("binary", V::BinaryString(Bytes::from_static(b"\xFF\0")), b'S', b"\0\0\0\x02\xFF\0"),
        ("bool", true.into(), b't', &[1]),
        ("bytes", vec![1_u8, 2].into(), b'x', &[0, 0, 0, 2, 1, 2]),
        ("decimal", V::Decimal { scale: 2, value: -2 }, b'D', &[2, 255, 255, 255, 254]),
        ("f32", 1.5_f32.into(), b'f', &1.5_f32.to_be_bytes()),
        ("f64", 2.5_f64.into(), b'd', &2.5_f64.to_be_bytes()),
        ("i16", i16::MIN.into(), b's', &[128, 0]),
        ("i32", i32::MIN.into(), b'I', &[128, 0, 0, 0]),
        ("i64", i64::MIN.into(), b'l', &i64::MIN.to_be_bytes()),
        ("i8", i8::MIN.into(), b'b', &[128]),
        ("string", "é".into(), b'S', b"\0\0\0\x02\xC3\xA9"),
        ("table", Headers::from_iter([("k", true)]).into(), b'F', b"\0\0\0\x04\x01kt\x01"),
        ("time", V::Timestamp(9), b'T', &9_u64.to_be_bytes()),
        ("u16", u16::MAX.into(), b'u', &[255; 2]),
        ("u32", u32::MAX.into(), b'i', &[255; 4]),
        ("u8", u8::MAX.into(), b'B', &[255]),
        ("void", V::Void, b'V', &[]),
    ];
    let raw = (fields.iter())
        .fold(RawTable::new(), |table, (name, _, tag, bytes)| table.field(name, *tag, bytes));
    (fields.into_iter().map(|(name, value, ..)| (name, value)).collect(), raw)
}

fn with_every_type() -> Message {
    let mut message = Message::text("");
    *message.headers_mut() = every_type().0;
    message
}

#[tokio::test]
async fn every_field_type_is_sent_as_its_own_wire_type_and_no_header_is_added() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q").await;
    broker.publisher().send(Destination::queue("q"), with_every_type()).await.unwrap();
    assert_eq!(rabbit.raw().await.get("q").await.unwrap().properties.headers(), every_type().1);
}

#[tokio::test]
async fn the_integer_getter_accepts_any_width_and_refuses_what_does_not_fit() {
    let (_rabbit, broker) = setup().await;
    let delivery = round_trip(&broker, with_every_type()).await;
    let headers = delivery.headers();

    let values = ["i8", "u8", "i16", "u16", "i32", "u32", "i64"].map(|name| headers.get_int(name));
    let expected = [-128, 255, -32_768, 65_535, -(1 << 31), (1 << 32) - 1, i64::MIN];
    assert_eq!(values, expected.map(Some));
    assert_eq!(headers.get_int::<u8>("u16"), None);
    assert_eq!(headers.get_int::<u64>("i8"), None);
    assert_eq!(headers.get_int::<i64>("string"), None);
}

/// RabbitMQ cannot parse such a float, and drops the connection over it.
#[tokio::test]
async fn a_float_that_is_not_finite_is_refused_before_it_can_cost_the_connection() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q").await;
    let publisher = broker.publisher().with_destination(Destination::queue("q"));
    let values: [HeaderValue; 4] = [
        f64::NAN.into(),
        f32::NAN.into(),
        f64::INFINITY.into(),
        vec![HeaderValue::F32(f32::NEG_INFINITY)].into(),
    ];
    for value in values {
        let odd = Message::text("odd").with_header("ratio", value.clone());
        let results = publisher.send_all(None, [Message::text("1"), odd, Message::text("2")]).await;
        let kinds: Vec<_> = results.iter().map(crate::publisher::failure).collect();
        assert_eq!(kinds, [None, Some(ErrorKind::InvalidInput), None], "{value:?}: {results:?}");
        assert_eq!(rabbit.drain_text("q").await, ["1", "2"]);
    }
}
