//! Compressed bodies, marked in the content encoding as Spring AMQP marks them.

use std::io::{Read, Write};

use flate2::{
    Compression,
    bufread::{MultiGzDecoder, ZlibDecoder},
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
                name if name.eq_ignore_ascii_case("gzip") => {
                    Box::new(MultiGzDecoder::new(current.body()))
                }
                name if name.eq_ignore_ascii_case("deflate") => {
                    Box::new(ZlibDecoder::new(current.body()))
                }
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
