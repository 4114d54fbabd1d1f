//! The messages of a job.
//!
//! Each has a *stamp* at the start of its body: its number or, where latency is measured, the time
//! of sending. Stamps and keys have a fixed width, so the scripted peer can overwrite them in
//! place.

use std::time::{SystemTime, UNIX_EPOCH};

use amq_protocol::protocol::BasicProperties;
use amq_protocol::types::{AMQPValue, FieldTable};
use serde::{Deserialize, Serialize};

use crate::Job;

pub const STAMP_DIGITS: usize = 16;
pub const KEY_DIGITS: usize = 3;
pub const KEYS: u64 = 10_u64.pow(KEY_DIGITS as u32);
/// The header that holds a message's key, in jobs with `properties`.
pub const KEY_HEADER: &str = "key";
/// What precedes the digits of a key.
pub const KEY_PREFIX: &str = "account-";
pub const PERSISTENT: u8 = 2;
const JSON_OPENING: &[u8] = br#"{"id":""#;

/// The body in jobs with `json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    /// The stamp.
    pub id: String,
    pub customer: String,
    pub quantity: u32,
    pub price: f64,
    /// Padding, up to the body size.
    pub note: String,
}

/// A body of the job's size, or of the least size that holds the stamp.
pub fn body(job: &Job, stamp: u64) -> Vec<u8> {
    let id = format!("{stamp:0STAMP_DIGITS$}");
    if !job.json {
        let mut body = id.into_bytes();
        if job.work.is_outbox() {
            // PostgreSQL would compress a large body of one letter to almost nothing.
            body.extend((STAMP_DIGITS..job.body_size).map(|place| key_of(place as u64) as u8));
        }
        body.resize(job.body_size.max(STAMP_DIGITS), b'x');
        return body;
    }
    let encode = |order: &Order| serde_json::to_vec(order).expect("an order is plain data");
    let mut order = Order {
        id,
        customer: "Ada Lovelace".into(),
        quantity: 3,
        price: 19.99,
        note: String::new(),
    };
    order.note = "x".repeat(job.body_size.saturating_sub(encode(&order).len()));
    encode(&order)
}

pub fn properties(job: &Job, stamp: u64) -> BasicProperties {
    let bare = BasicProperties::default().with_delivery_mode(PERSISTENT);
    if !job.properties {
        return bare;
    }
    let key = format!("{KEY_PREFIX}{:0KEY_DIGITS$}", key_of(stamp));
    let mut headers = FieldTable::default();
    headers.insert(KEY_HEADER.into(), AMQPValue::LongString(key.into()));
    headers.insert("tenant".into(), AMQPValue::LongString("north".into()));
    headers.insert("schema-version".into(), AMQPValue::LongInt(2));
    let content_type = if job.json { "application/json" } else { "text/plain" };
    bare.with_message_id(format!("order-service-sends-{stamp:0STAMP_DIGITS$}").into())
        .with_timestamp(now_us() / 1_000_000)
        .with_content_type(content_type.into())
        .with_type("order.placed".into())
        .with_headers(headers)
}

pub fn stamp_of(body: &[u8]) -> u64 {
    let digits = &body.strip_prefix(JSON_OPENING).unwrap_or(body)[..STAMP_DIGITS];
    let stamp = str::from_utf8(digits).ok().and_then(|text| text.parse().ok());
    stamp.expect("a body starts with its stamp")
}

/// Keys are scattered, since taking them in turn would never put two of a key in flight together.
pub fn key_of(stamp: u64) -> u64 {
    let mix = |x: u64| (x ^ (x >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(stamp)) >> 32) % KEYS
}

/// The wall clock, which unlike `Instant` means the same in every process and language.
pub fn now_us() -> u64 {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH);
    since_epoch.unwrap_or_default().as_micros() as u64
}
