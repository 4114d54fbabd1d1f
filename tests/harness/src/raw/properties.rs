//! Message properties and tables as bytes, with no check on what they hold.

use std::collections::BTreeMap;

use crate::wire::{FRAME_OVERHEAD, Reader, put_long, put_short};

// Each property's place in the content header.
const CONTENT_TYPE: u8 = 0;
const CONTENT_ENCODING: u8 = 1;
const HEADERS: u8 = 2;
const DELIVERY_MODE: u8 = 3;
const PRIORITY: u8 = 4;
const CORRELATION_ID: u8 = 5;
const REPLY_TO: u8 = 6;
const EXPIRATION: u8 = 7;
const MESSAGE_ID: u8 = 8;
const TIMESTAMP: u8 = 9;
const TYPE: u8 = 10;
const USER_ID: u8 = 11;
const APP_ID: u8 = 12;
const CLUSTER_ID: u8 = 13;

/// A field table. Names may be any bytes and may repeat.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RawTable(Vec<u8>);

impl RawTable {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// A table that holds a table, and so on, `depth` times over.
    pub fn nested(depth: usize) -> Self {
        (0..depth).fold(Self::new(), |inner, _| Self::new().table("inner", inner))
    }

    /// Adds a field from its type tag, such as `b'I'`, and its encoded value.
    pub fn field(mut self, name: impl AsRef<[u8]>, tag: u8, encoded: &[u8]) -> Self {
        put_short(&mut self.0, name.as_ref());
        self.0.push(tag);
        self.0.extend(encoded);
        self
    }

    /// Adds a long string.
    pub fn string(self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        let mut table = self.field(name, b'S', &[]);
        put_long(&mut table.0, value.as_ref());
        table
    }

    /// Adds a table.
    pub fn table(self, name: impl AsRef<[u8]>, value: Self) -> Self {
        let mut table = self.field(name, b'F', &[]);
        put_long(&mut table.0, &value.0);
        table
    }

    /// The encoded fields, without the length before them.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// The properties of a message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RawProperties(BTreeMap<u8, Vec<u8>>);

macro_rules! short_strings {
    ($($set:ident $get:ident $place:ident,)*) => {$(
        #[doc = concat!("Sets `", stringify!($get), "`.")]
        pub fn $set(self, value: impl AsRef<[u8]>) -> Self {
            self.with($place, value.as_ref())
        }

        #[doc = concat!("The bytes of `", stringify!($get), "`.")]
        pub fn $get(&self) -> Option<&[u8]> {
            self.0.get(&$place).map(Vec::as_slice)
        }
    )*};
}

impl RawProperties {
    /// No properties.
    pub fn new() -> Self {
        Self::default()
    }

    short_strings! {
        with_content_type content_type CONTENT_TYPE,
        with_content_encoding content_encoding CONTENT_ENCODING,
        with_correlation_id correlation_id CORRELATION_ID,
        with_reply_to reply_to REPLY_TO,
        with_expiration expiration EXPIRATION,
        with_message_id message_id MESSAGE_ID,
        with_kind kind TYPE,
        with_user_id user_id USER_ID,
        with_app_id app_id APP_ID,
        with_cluster_id cluster_id CLUSTER_ID,
    }

    /// Sets delivery mode 2.
    pub fn persistent(self) -> Self {
        self.with(DELIVERY_MODE, &[2])
    }

    /// Sets the headers.
    pub fn with_headers(self, headers: RawTable) -> Self {
        self.with(HEADERS, &headers.0)
    }

    /// The headers, or an empty table.
    pub fn headers(&self) -> RawTable {
        RawTable(self.0.get(&HEADERS).cloned().unwrap_or_default())
    }

    /// Adds a header named `padding`, so that the whole header frame is `frame_size` bytes.
    pub fn padded_to(self, frame_size: usize) -> Self {
        // The class, the weight and the body size come before the properties.
        const BEFORE: usize = 12;
        let pad = |length| {
            self.clone().with_headers(self.headers().string("padding", vec![b'x'; length]))
        };
        let least = FRAME_OVERHEAD + BEFORE + pad(0).encode().len();
        pad(frame_size.checked_sub(least).expect("room for the padding"))
    }

    /// The property flags and list, as they go on the wire.
    pub fn encode(&self) -> Vec<u8> {
        let flags = self.0.keys().fold(0_u16, |flags, place| flags | (0x8000 >> place));
        let mut out = flags.to_be_bytes().to_vec();
        for (&place, value) in &self.0 {
            match place {
                HEADERS => put_long(&mut out, value),
                DELIVERY_MODE | PRIORITY | TIMESTAMP => out.extend(value),
                _ => put_short(&mut out, value),
            }
        }
        out
    }

    /// The reverse of [`encode`](Self::encode), or `None` if the bytes end early.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let flags = reader.u16()?;
        let mut properties = Self::new();
        for place in (0..=CLUSTER_ID).filter(|place| flags & (0x8000 >> place) != 0) {
            let value = match place {
                HEADERS => reader.long(),
                DELIVERY_MODE | PRIORITY => reader.take(1),
                TIMESTAMP => reader.take(8),
                _ => reader.short(),
            };
            properties = properties.with(place, value?);
        }
        Some(properties)
    }

    fn with(mut self, place: u8, value: &[u8]) -> Self {
        self.0.insert(place, value.to_vec());
        self
    }
}
