//! AMQP's primitive types.

use bytes::BufMut;

/// Reads from the front of a slice. Every method gives `None` when too few bytes are left.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cursor<'a>(pub(crate) &'a [u8]);

impl<'a> Cursor<'a> {
    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (front, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*front)
    }

    pub(crate) fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub(crate) fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    pub(crate) fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub(crate) fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// Bytes behind a one-byte length.
    pub(crate) fn short(&mut self) -> Option<&'a [u8]> {
        let length = self.u8()?;
        self.0.split_off(..length.into())
    }

    /// Bytes behind a four-byte length.
    pub(crate) fn long(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()?;
        self.0.split_off(..length as usize)
    }
}

/// Writes a short string, whose length the caller has checked.
pub(crate) fn put_short(out: &mut impl BufMut, bytes: &[u8]) {
    debug_assert!(bytes.len() <= crate::message::MAX_NAME);
    out.put_u8(bytes.len() as u8);
    out.put_slice(bytes);
}
