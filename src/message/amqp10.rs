//! The body of an AMQP 1.0 message that is not plain data. RabbitMQ leaves it in that protocol's
//! encoding, and a forward must too, so that it reaches an AMQP 1.0 receiver as it was sent.

use super::{Message, wire::Cursor};
use crate::{Error, ErrorKind};

/// The broker's `type` property for such a message.
const TYPE: &str = "amqp-1.0";
const VALUE_SECTION: u64 = 0x77;

#[derive(Debug, PartialEq)]
pub(super) enum Content<'a> {
    /// UTF-8, whatever the properties say.
    String(&'a [u8]),
    Bytes(&'a [u8]),
}

impl Message {
    /// The body, without AMQP 1.0's encoding if it has that.
    pub(super) fn content(&self) -> Result<Content<'_>, Error> {
        match &self.body[..] {
            // A section starts with a zero and a descriptor. A body that was replaced does not.
            [0, section @ ..] if self.message_type() == Some(TYPE) => value(Cursor(section))
                .ok_or_else(|| {
                    Error::new(
                        ErrorKind::Decode,
                        "the body is an AMQP 1.0 value or sequence that is neither a string nor \
                         binary; have the sender use one of those, or a data section",
                    )
                }),
            body => Ok(Content::Bytes(body)),
        }
    }
}

/// A footer may follow the value.
fn value(mut input: Cursor<'_>) -> Option<Content<'_>> {
    let is_value = match input.u8()? {
        0x53 => u64::from(input.u8()?) == VALUE_SECTION,
        0x80 => input.u64()? == VALUE_SECTION,
        0xA3 => input.short()? == b"amqp:amqp-value:*",
        _ => false,
    };
    match input.u8().filter(|_| is_value)? {
        0xA0 => input.short().map(Content::Bytes),
        0xB0 => input.long().map(Content::Bytes),
        // Strings and symbols.
        0xA1 | 0xA3 => input.short().map(Content::String),
        0xB1 | 0xB3 => input.long().map(Content::String),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;

    const DESCRIPTORS: &[&[u8]] =
        &[b"\0\x53\x77", b"\0\x80\0\0\0\0\0\0\0\x77", b"\0\xA3\x11amqp:amqp-value:*"];
    const FOOTERS: &[&[u8]] = &[b"", b"\0\x53\x78\xC1\x01\0"];

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_string_is_read_whole_or_not_at_all(
            descriptor in select(DESCRIPTORS),
            text in "[a-zé]{0,300}",
            footer in select(FOOTERS),
        ) {
            let head = match u8::try_from(text.len()) {
                Ok(length) => vec![0xA1, length],
                Err(_) => [&[0xB1][..], &(text.len() as u32).to_be_bytes()].concat(),
            };
            let section = [descriptor, &head, text.as_bytes()].concat();
            let message = |body: Vec<u8>| Message::bytes(body).with_message_type(TYPE);
            let whole = message([&section, footer].concat());
            prop_assert_eq!(whole.to_text().unwrap(), text);
            prop_assert!(message(section[..section.len() - 1].to_vec()).to_text().is_err());
        }
    }
}
