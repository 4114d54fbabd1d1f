//! The property list of a content header: a word of flags, then each property that is present.

use std::time::Duration;

use bytes::{BufMut, Bytes};

use super::{Cursor, put_short};
use crate::{
    Error,
    error::ensure,
    message::{DeliveryMode, Headers, MAX_TTL, Message, Priority, Text, millis},
};

struct Reader<'a> {
    input: Cursor<'a>,
    flags: u16,
}

impl<'a> Reader<'a> {
    /// The outer `None` is truncated input; the inner one is an absent property.
    fn next<T>(&mut self, read: impl FnOnce(&mut Cursor<'a>) -> Option<T>) -> Option<Option<T>> {
        let present = self.flags & 0x8000 != 0;
        self.flags <<= 1;
        if present { read(&mut self.input).map(Some) } else { Some(None) }
    }

    #[inline]
    fn text(&mut self, property: &mut Option<Text>) -> Option<()> {
        if let Some(bytes) = self.next(Cursor::short)? {
            *property = Some(Text::from_bytes(bytes));
        }
        Some(())
    }
}

struct Writer {
    out: Vec<u8>,
    next_flag: u16,
    flags: u16,
}

impl Writer {
    fn next<T>(&mut self, value: Option<T>) -> Option<(T, &mut Vec<u8>)> {
        self.flags |= if value.is_some() { self.next_flag } else { 0 };
        self.next_flag >>= 1;
        value.map(|value| (value, &mut self.out))
    }

    fn fixed<const N: usize>(&mut self, bytes: Option<[u8; N]>) {
        if let Some((bytes, out)) = self.next(bytes) {
            out.put_slice(&bytes);
        }
    }

    fn text(&mut self, text: &Option<Text>, what: &str) -> Result<(), Error> {
        if let Some((text, out)) = self.next(text.as_ref()) {
            text.check(what)?;
            put_short(out, text.as_bytes());
        }
        Ok(())
    }
}

impl Message {
    /// Reads a property list into a received message with no body. `None` means that it is truncated.
    pub(crate) fn decode_properties(input: &mut Cursor<'_>) -> Option<Self> {
        let mut message = Self::default();
        message.read_properties(input, Bytes::copy_from_slice).map(|()| message)
    }

    /// The same in place, since a message is large to move. `keep` copies the header table.
    pub(crate) fn read_properties(
        &mut self,
        input: &mut Cursor<'_>,
        keep: impl FnOnce(&[u8]) -> Bytes,
    ) -> Option<()> {
        let flags = input.u16()?;
        let mut reader = Reader { input: *input, flags };
        reader.text(&mut self.content_type)?;
        reader.text(&mut self.content_encoding)?;
        if let Some(table) = reader.next(Cursor::long)? {
            self.headers = Headers::received(keep(table));
        }
        self.delivery_mode = (reader.next(Cursor::u8)?)
            .map(|mode| if mode == 2 { DeliveryMode::Persistent } else { DeliveryMode::Transient });
        self.priority = reader.next(Cursor::u8)?.map(Priority);
        reader.text(&mut self.correlation_id)?;
        reader.text(&mut self.reply_to)?;
        self.ttl = (reader.next(Cursor::short)?)
            .and_then(|digits| str::from_utf8(digits).ok()?.parse().ok())
            .map(Duration::from_millis);
        reader.text(&mut self.id)?;
        self.timestamp = reader.next(Cursor::u64)?;
        reader.text(&mut self.message_type)?;
        reader.text(&mut self.user_id)?;
        reader.text(&mut self.app_id)?;
        self.mark_received();
        *input = reader.input;
        Some(())
    }

    /// Writes the property list, or says which property AMQP cannot carry.
    pub(crate) fn encode_properties(&self) -> Result<Vec<u8>, Error> {
        ensure!(
            self.ttl.unwrap_or_default() <= MAX_TTL,
            InvalidInput,
            "a time to live can be at most ten years"
        );
        let mut writer = Writer { out: Vec::with_capacity(128), next_flag: 0x8000, flags: 0 };
        writer.out.put_u16(0);
        writer.text(&self.content_type, "content type")?;
        writer.text(&self.content_encoding, "content encoding")?;
        if let Some((headers, out)) =
            writer.next(Some(&self.headers).filter(|headers| !headers.is_empty()))
        {
            headers.encode(out)?;
        }
        writer.fixed(
            self.delivery_mode.map(|mode| [if mode == DeliveryMode::Persistent { 2 } else { 1 }]),
        );
        writer.fixed(self.priority.map(|priority| [priority.0]));
        writer.text(&self.correlation_id, "correlation id")?;
        writer.text(&self.reply_to, "reply address")?;
        // The broker drops a message whose expiration is "0", so "never" is no expiration at all.
        writer.text(&self.ttl().map(|ttl| millis(ttl).to_string().into()), "expiration")?;
        writer.text(&self.id, "message id")?;
        writer.fixed(self.timestamp.map(u64::to_be_bytes));
        writer.text(&self.message_type, "message type")?;
        writer.text(&self.user_id, "user id")?;
        writer.text(&self.app_id, "app id")?;
        writer.out[..2].copy_from_slice(&writer.flags.to_be_bytes());
        Ok(writer.out)
    }
}
