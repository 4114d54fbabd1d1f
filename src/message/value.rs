//! The value of a header.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::{Headers, Text};

/// A value of any AMQP field type. Each variant goes on the wire as its own type.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum HeaderValue {
    /// No value; `null` in Java.
    Void,
    /// A boolean.
    Bool(bool),
    /// A signed 8-bit integer.
    I8(i8),
    /// An unsigned 8-bit integer.
    U8(u8),
    /// A signed 16-bit integer.
    I16(i16),
    /// An unsigned 16-bit integer.
    U16(u16),
    /// A signed 32-bit integer.
    I32(i32),
    /// An unsigned 32-bit integer.
    U32(u32),
    /// A signed 64-bit integer. RabbitMQ has no unsigned one.
    I64(i64),
    /// A finite 32-bit float.
    F32(f32),
    /// A finite 64-bit float.
    F64(f64),
    /// The number `value / 10^scale`.
    Decimal {
        /// How many digits follow the point.
        scale: u8,
        /// The digits. They are signed, as the Java client writes them.
        value: i32,
    },
    /// Text.
    String(String),
    /// A string field whose bytes are not UTF-8.
    BinaryString(Bytes),
    /// A byte array.
    Bytes(Bytes),
    /// Seconds since the Unix epoch.
    Timestamp(u64),
    /// A list of values.
    Array(Vec<HeaderValue>),
    /// A nested table.
    Table(Headers),
    /// An array or a table that arrived nested more than 32 deep, or a float that arrived as NaN or
    /// infinity. It is not decoded, and is sent on as it came.
    Opaque(OpaqueValue),
}

/// The undecoded content of a [`HeaderValue::Opaque`].
#[derive(Clone, Debug, PartialEq)]
pub struct OpaqueValue {
    pub(super) tag: u8,
    pub(super) bytes: Bytes,
}

impl HeaderValue {
    /// The value, if it is an integer of any width.
    pub fn as_i64(&self) -> Option<i64> {
        Some(match *self {
            Self::I8(n) => n.into(),
            Self::U8(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I64(n) => n,
            _ => return None,
        })
    }

    /// The value, if it is a number of any type.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::F32(n) => Some(n.into()),
            Self::F64(n) => Some(n),
            Self::Decimal { scale, value } => Some(f64::from(value) / 10f64.powi(scale.into())),
            _ => self.as_i64().map(|n| n as f64),
        }
    }

    /// The value, if it is a boolean.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = *self { Some(value) } else { None }
    }

    /// The value, if it is text. Some clients send text as a byte array, which counts too.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => str::from_utf8(self.as_bytes()?).ok(),
        }
    }

    /// The bytes of a string or of a byte array.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::String(text) => Some(text.as_bytes()),
            Self::BinaryString(bytes) | Self::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The value, if it is a timestamp.
    pub fn as_time(&self) -> Option<SystemTime> {
        if let Self::Timestamp(seconds) = *self { from_unix(seconds) } else { None }
    }

    /// The items, if it is an array.
    pub fn as_array(&self) -> Option<&[HeaderValue]> {
        if let Self::Array(items) = self { Some(items) } else { None }
    }

    /// The entries, if it is a table.
    pub fn as_table(&self) -> Option<&Headers> {
        if let Self::Table(table) = self { Some(table) } else { None }
    }

    pub(crate) fn string(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::String(text.to_owned()),
            Err(_) => Self::BinaryString(Bytes::copy_from_slice(bytes)),
        }
    }

    pub(crate) fn to_text(&self) -> Option<Text> {
        self.as_bytes().map(Text::from_bytes)
    }
}

pub(super) fn from_unix(seconds: u64) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

pub(super) fn to_unix(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

macro_rules! conversions {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for HeaderValue {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
conversions!(
    bool => Bool, i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64,
    f32 => F32, f64 => F64, &str => String, &String => String, String => String, Bytes => Bytes,
    Vec<u8> => Bytes, Vec<HeaderValue> => Array, Headers => Table
);

impl From<SystemTime> for HeaderValue {
    fn from(time: SystemTime) -> Self {
        Self::Timestamp(to_unix(time))
    }
}
