//! Compressed bodies, marked in the content encoding as Spring AMQP marks them.

use std::io::{self, Read, Write};

use flate2::{
    Compression,
    bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder},
    write::GzEncoder,
};

use super::Message;
use crate::{Error, ErrorKind, error::ensure};

pub(crate) const DEFAULT_INFLATE_LIMIT: usize = 64 << 20;

/// Spring's single-format decompressors act only on a message that has this header.
const AUTO_DECOMPRESS: &str = "springAutoDecompress";

impl Message {
    /// Compresses the body, and says so in the content encoding. A container undoes this before it
    /// calls the listener.
    #[must_use]
    pub fn gzip(self) -> Self {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        let body = encoder.write_all(&self.body).and_then(|()| encoder.finish());
        let encoding =
            self.content_encoding().map_or("gzip".to_owned(), |inner| format!("gzip, {inner}"));
        self.with_body(body.expect("writing to memory cannot fail"))
            .with_content_encoding(encoding)
            .with_header(AUTO_DECOMPRESS, true)
    }

    /// Undoes `gzip` and `deflate`. A listener's deliveries and a request's reply have had this
    /// done.
    ///
    /// # Errors
    /// If the body is corrupt, or decompresses to more than 64 MiB.
    pub fn decompressed(self) -> Result<Self, Error> {
        Ok(self.inflated(DEFAULT_INFLATE_LIMIT)?.unwrap_or(self))
    }

    /// The message without its compression, or `None` if it has none. All layers together may
    /// inflate to `limit` bytes.
    pub(crate) fn inflated(&self, limit: usize) -> Result<Option<Self>, Error> {
        let mut inflated: Option<Self> = None;
        let mut room = limit;
        loop {
            let current = inflated.as_ref().unwrap_or(self);
            let encoding = current.content_encoding().unwrap_or_default();
            let (format, rest) = encoding.split_once([',', ':']).unwrap_or((encoding, ""));
            let decoder: Box<dyn Read> = match format.trim() {
                name if ["gzip", "x-gzip"].iter().any(|gzip| name.eq_ignore_ascii_case(gzip)) => {
                    Box::new(MultiGzDecoder::new(current.body()))
                }
                name if name.eq_ignore_ascii_case("deflate") => inflater(current.body()),
                _ => return Ok(inflated),
            };
            let mut body = Vec::new();
            decoder.take((room as u64).saturating_add(1)).read_to_end(&mut body).map_err(
                |error| {
                    Error::caused(
                        ErrorKind::Decode,
                        format_args!("the body is not valid {}", format.trim()),
                        error,
                    )
                },
            )?;
            ensure!(
                body.len() <= room,
                TooLarge,
                "the body decompresses to more than the limit of {limit} bytes"
            );
            room -= body.len();

            let mut next = current.clone().with_body(body);
            next.content_encoding =
                Some(rest.trim()).filter(|rest| !rest.is_empty()).map(Into::into);
            next.headers.remove(AUTO_DECOMPRESS);
            inflated = Some(next);
        }
    }
}

/// `deflate` should have zlib's wrapper, but .NET's `DeflateStream` and others leave it out.
fn inflater(body: &[u8]) -> Box<dyn Read + '_> {
    match *body {
        // Zlib's header: the method 8, a window of at most 32 KiB, and a check value.
        [method, flags, ..]
            if method & 0x8F == 8 && u16::from_be_bytes([method, flags]).is_multiple_of(31) =>
        {
            Box::new(ZlibDecoder::new(body))
        }
        _ => Box::new(Unwrapped(DeflateDecoder::new(body))),
    }
}

/// A bare stream has no checksum. Other bytes often start like one, and seldom end with it too.
struct Unwrapped<'a>(DeflateDecoder<&'a [u8]>);

impl Read for Unwrapped<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() && !self.0.get_ref().is_empty() => {
                Err(io::Error::new(io::ErrorKind::InvalidData, "bytes follow the stream's end"))
            }
            read => Ok(read),
        }
    }
}

#[cfg(test)]
mod tests {
    use flate2::write::{DeflateEncoder, ZlibEncoder};
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn deflate_is_read_whole_with_or_without_its_wrapper(
            body in vec(prop_oneof![any::<u8>(), Just(0)], 0..200),
            level in (0..10_u32).prop_map(Compression::new),
        ) {
            let read = |bytes: &[u8]| {
                Message::bytes(bytes.to_vec()).with_content_encoding("deflate").decompressed()
            };
            let (mut bare, mut wrapped) =
                (DeflateEncoder::new(Vec::new(), level), ZlibEncoder::new(Vec::new(), level));
            bare.write_all(&body).and(wrapped.write_all(&body)).unwrap();
            let (bare, wrapped) = (bare.finish().unwrap(), wrapped.finish().unwrap());
            for stream in [&bare, &wrapped] {
                prop_assert_eq!(read(stream).unwrap().into_body(), &body);
                prop_assert!(read(&stream[..stream.len() - 1]).is_err());
            }
            prop_assert!(read(&[&bare[..], b"more"].concat()).is_err());
        }
    }
}
