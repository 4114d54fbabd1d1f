//! Field tables, with the type tags that RabbitMQ uses.

use bytes::{BufMut, Bytes};

use super::{Cursor, put_short};
use crate::{
    Error,
    error::ensure,
    message::{HeaderValue, Headers, OpaqueValue, Text},
};

/// Bounds the recursion of reading, writing, cloning and dropping a value.
pub(super) const MAX_DEPTH: usize = 32;

impl Headers {
    /// Reads the entries of a table, without the length in front of them.
    pub(crate) fn decode(entries: &[u8]) -> Option<Self> {
        read_table(Cursor(entries), 0)
    }

    /// Writes the table behind its length.
    pub(crate) fn encode(&self, out: &mut Vec<u8>) -> Result<(), Error> {
        write_table(self, out, 0)
    }
}

fn read_table(mut input: Cursor<'_>, depth: usize) -> Option<Headers> {
    let mut entries = Vec::new();
    while !input.0.is_empty() {
        entries.push((Text::from_bytes(input.short()?), read_value(&mut input, depth)?));
    }
    Some(Headers::from_entries(entries))
}

fn read_value(input: &mut Cursor<'_>, depth: usize) -> Option<HeaderValue> {
    use HeaderValue as V;
    Some(match input.u8()? {
        b'V' => V::Void,
        b't' => V::Bool(input.u8()? != 0),
        b'b' => V::I8(i8::from_be_bytes(input.array()?)),
        b'B' => V::U8(input.u8()?),
        b's' | b'U' => V::I16(i16::from_be_bytes(input.array()?)),
        b'u' => V::U16(input.u16()?),
        b'I' => V::I32(i32::from_be_bytes(input.array()?)),
        b'i' => V::U32(input.u32()?),
        b'l' | b'L' => V::I64(i64::from_be_bytes(input.array()?)),
        b'f' => match f32::from_be_bytes(input.array()?) {
            n if n.is_finite() => V::F32(n),
            n => opaque(b'f', &n.to_be_bytes()),
        },
        b'd' => match f64::from_be_bytes(input.array()?) {
            n if n.is_finite() => V::F64(n),
            n => opaque(b'd', &n.to_be_bytes()),
        },
        b'D' => V::Decimal { scale: input.u8()?, value: i32::from_be_bytes(input.array()?) },
        b'S' => V::string(input.long()?),
        b'x' => V::Bytes(Bytes::copy_from_slice(input.long()?)),
        b'T' => V::Timestamp(input.u64()?),
        tag @ (b'A' | b'F') if depth == MAX_DEPTH => {
            let whole = input.0;
            let length = input.long()?.len();
            opaque(tag, &whole[..4 + length])
        }
        b'A' => {
            let (mut rest, mut items) = (Cursor(input.long()?), Vec::new());
            while !rest.0.is_empty() {
                items.push(read_value(&mut rest, depth + 1)?);
            }
            V::Array(items)
        }
        b'F' => V::Table(read_table(Cursor(input.long()?), depth + 1)?),
        _ => return None,
    })
}

fn opaque(tag: u8, bytes: &[u8]) -> HeaderValue {
    HeaderValue::Opaque(OpaqueValue { tag, bytes: Bytes::copy_from_slice(bytes) })
}

fn write_table(table: &Headers, out: &mut Vec<u8>, depth: usize) -> Result<(), Error> {
    with_length(out, |out| {
        table.entries().iter().try_for_each(|(name, value)| {
            name.check("header name")?;
            put_short(out, name.as_bytes());
            write_value(value, out, depth)
        })
    })
}

fn write_value(value: &HeaderValue, out: &mut Vec<u8>, depth: usize) -> Result<(), Error> {
    use HeaderValue as V;
    fn fixed(out: &mut Vec<u8>, tag: u8, bytes: &[u8]) -> Result<(), Error> {
        out.put_u8(tag);
        out.put_slice(bytes);
        Ok(())
    }
    fn long(out: &mut Vec<u8>, tag: u8, bytes: &[u8]) -> Result<(), Error> {
        out.put_u8(tag);
        with_length(out, |out| {
            out.put_slice(bytes);
            Ok(())
        })
    }
    ensure!(
        depth < MAX_DEPTH || !matches!(value, V::Array(_) | V::Table(_)),
        InvalidInput,
        "a header is nested more than {MAX_DEPTH} deep"
    );
    // RabbitMQ closes the whole connection over one.
    ensure!(
        value.as_f64().is_none_or(f64::is_finite),
        InvalidInput,
        "a header cannot be NaN or infinite"
    );
    match value {
        V::Void => fixed(out, b'V', &[]),
        V::Bool(value) => fixed(out, b't', &[u8::from(*value)]),
        V::I8(n) => fixed(out, b'b', &n.to_be_bytes()),
        V::U8(n) => fixed(out, b'B', &n.to_be_bytes()),
        V::I16(n) => fixed(out, b's', &n.to_be_bytes()),
        V::U16(n) => fixed(out, b'u', &n.to_be_bytes()),
        V::I32(n) => fixed(out, b'I', &n.to_be_bytes()),
        V::U32(n) => fixed(out, b'i', &n.to_be_bytes()),
        V::I64(n) => fixed(out, b'l', &n.to_be_bytes()),
        V::F32(n) => fixed(out, b'f', &n.to_be_bytes()),
        V::F64(n) => fixed(out, b'd', &n.to_be_bytes()),
        V::Decimal { scale, value } => {
            fixed(out, b'D', &[&[*scale][..], &value.to_be_bytes()].concat())
        }
        V::Timestamp(seconds) => fixed(out, b'T', &seconds.to_be_bytes()),
        V::String(text) => long(out, b'S', text.as_bytes()),
        V::BinaryString(bytes) => long(out, b'S', bytes),
        V::Bytes(bytes) => long(out, b'x', bytes),
        V::Opaque(OpaqueValue { tag, bytes }) => fixed(out, *tag, bytes),
        V::Array(items) => {
            out.put_u8(b'A');
            with_length(out, |out| {
                items.iter().try_for_each(|item| write_value(item, out, depth + 1))
            })
        }
        V::Table(table) => {
            out.put_u8(b'F');
            write_table(table, out, depth + 1)
        }
    }
}

fn with_length(
    out: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>) -> Result<(), Error>,
) -> Result<(), Error> {
    out.put_u32(0);
    let start = out.len();
    write(out)?;
    let length = out.len() - start;
    ensure!(
        length <= u32::MAX as usize,
        TooLarge,
        "a header of {length} bytes is too large for AMQP"
    );
    out[start - 4..start].copy_from_slice(&(length as u32).to_be_bytes());
    Ok(())
}
