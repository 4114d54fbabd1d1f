use std::time::Duration;

use proptest::{collection::vec, option, prelude::*};

use super::{Cursor, table::MAX_DEPTH};
use crate::{
    ErrorKind,
    message::{DeliveryMode, HeaderValue as V, Headers, Message, Priority, Text},
};

fn text() -> impl Strategy<Value = Text> {
    prop_oneof![
        ".{0,12}".prop_map(Text::from),
        vec(any::<u8>(), 0..12).prop_map(|raw| Text::from_bytes(&raw))
    ]
}

fn table(values: impl Strategy<Value = V>) -> impl Strategy<Value = Headers> {
    vec((text(), values), 0..4).prop_map(Headers::from_entries)
}

fn value() -> impl Strategy<Value = V> {
    let leaf = prop_oneof![
        Just(V::Void),
        any::<bool>().prop_map(V::Bool),
        any::<i8>().prop_map(V::I8),
        any::<u8>().prop_map(V::U8),
        any::<i16>().prop_map(V::I16),
        any::<u16>().prop_map(V::U16),
        any::<i32>().prop_map(V::I32),
        any::<u32>().prop_map(V::U32),
        any::<i64>().prop_map(V::I64),
        prop::num::f32::NORMAL.prop_map(V::F32),
        prop::num::f64::NORMAL.prop_map(V::F64),
        any::<(u8, i32)>().prop_map(|(scale, value)| V::Decimal { scale, value }),
        any::<u64>().prop_map(V::Timestamp),
        text().prop_map(|text| V::string(text.as_bytes())),
        vec(any::<u8>(), 0..8).prop_map(V::from),
    ];
    leaf.prop_recursive(3, 16, 4, |inner| {
        prop_oneof![vec(inner.clone(), 0..4).prop_map(V::Array), table(inner).prop_map(V::Table)]
    })
}

prop_compose! {
    fn message()(
        headers in table(value()),
        mut texts in vec(option::of(text()), 8),
        delivery_mode in option::of(prop_oneof![Just(DeliveryMode::Persistent), Just(DeliveryMode::Transient)]),
        priority in option::of(any::<u8>().prop_map(Priority)),
        ttl in option::of((1..1_u64 << 32).prop_map(Duration::from_millis)),
        timestamp in any::<Option<u64>>(),
    ) -> Message {
        let mut text = || texts.pop().flatten();
        Message {
            headers, delivery_mode, priority, ttl, timestamp,
            id: text(), correlation_id: text(), reply_to: text(), message_type: text(), user_id: text(),
            app_id: text(), content_type: text(), content_encoding: text(),
            ..Message::default()
        }
    }
}

fn decode(bytes: &[u8]) -> Option<Message> {
    Message::decode_properties(&mut Cursor(bytes))
}

proptest! {
    #![proptest_config(crate::util::seeded())]

    #[test]
    fn properties_read_back_as_they_were_written(message in message()) {
        prop_assert_eq!(decode(&message.encode_properties().unwrap()), Some(message));
    }

    #[test]
    fn a_truncated_property_list_is_refused(message in message(), missing in 1_usize..20) {
        let bytes = message.encode_properties().unwrap();
        prop_assert_eq!(decode(&bytes[..bytes.len().saturating_sub(missing)]), None);
    }

    #[test]
    fn whatever_is_read_can_be_written_again(
        message in message(),
        at in any::<prop::sample::Index>(),
        byte in any::<u8>(),
    ) {
        let mut bytes = message.encode_properties().unwrap();
        *at.get_mut(&mut bytes) = byte;
        if let Some(read) = decode(&bytes) {
            let written = Message { ttl: None, ..read }.encode_properties().unwrap();
            prop_assert_eq!(decode(&written).unwrap().encode_properties().unwrap(), written);
        }
    }
}

#[test]
fn nesting_of_any_depth_is_kept_byte_for_byte() {
    let depth = 20_000_u32;
    let mut entries = vec![1, b'k'];
    for level in (0..depth).rev() {
        entries.push(b'A');
        entries.extend((level * 5).to_be_bytes());
    }
    let mut written = Vec::new();
    Headers::decode(&entries).unwrap().encode(&mut written).unwrap();
    assert_eq!(written[4..], entries);
}

#[test]
fn a_header_built_too_deep_is_refused() {
    let nested = |depth| (0..depth).fold(V::Void, |inner, _| V::Array(vec![inner]));
    let encode = |depth| Message::default().with_header("k", nested(depth)).encode_properties();
    assert!(encode(MAX_DEPTH).is_ok());
    assert_eq!(encode(MAX_DEPTH + 1).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_time_to_live_rounds_up_and_zero_is_none() {
    let on_the_wire =
        |ttl| decode(&Message::default().with_ttl(ttl).encode_properties().unwrap()).unwrap().ttl;
    assert_eq!(on_the_wire(Duration::from_nanos(1)), Some(Duration::from_millis(1)));
    assert_eq!(on_the_wire(Duration::from_micros(1001)), Some(Duration::from_millis(2)));
    assert_eq!(on_the_wire(Duration::ZERO), None);
}
