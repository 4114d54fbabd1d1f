//! AMQP's short strings, which are bytes that are nearly always text.

use std::fmt;

use compact_str::CompactString;

use crate::{Error, error::ensure, util::cut};

/// The longest short string, in bytes.
pub(crate) const MAX_NAME: usize = 255;

/// Reads as text, and keeps its exact bytes for the way back to the broker.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Text {
    /// Most names are short enough to need no allocation.
    Utf8(CompactString),
    /// The lossy reading and the bytes.
    Binary(Box<(String, Vec<u8>)>),
}

impl Text {
    pub(crate) fn new(text: &str) -> Self {
        Self::Utf8(text.into())
    }

    #[inline]
    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::new(text),
            Err(_) => Self::Binary(Box::new((String::from_utf8_lossy(bytes).into(), bytes.into()))),
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        match self {
            Self::Utf8(text) => text,
            Self::Binary(both) => &both.0,
        }
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Utf8(text) => text.as_bytes(),
            Self::Binary(both) => &both.1,
        }
    }

    /// Refuses what does not fit in a short string. `what` names the field in the error.
    pub(crate) fn check(&self, what: &str) -> Result<(), Error> {
        let length = self.as_bytes().len();
        ensure!(
            length <= MAX_NAME,
            InvalidInput,
            "the {what} {:?}… is {length} bytes long, and AMQP allows {MAX_NAME}",
            cut(self.as_str(), 40)
        );
        Ok(())
    }
}

impl<T: Into<String>> From<T> for Text {
    fn from(text: T) -> Self {
        Self::Utf8(text.into().into())
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}
