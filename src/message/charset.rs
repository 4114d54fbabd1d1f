//! Reads bytes as text, by whatever their sender put in the content encoding and the content type.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use serde::de::IgnoredAny;

use crate::{Error, ErrorKind};

const LATIN_1: [&str; 6] = ["iso-8859-1", "iso8859-1", "iso8859_1", "iso_8859-1", "latin1", "l1"];
/// Content encodings that name no charset, and leave the bytes as they are.
const SILENT: [&str; 10] =
    ["", "identity", "binary", "7bit", "8bit", "none", "raw", "plain", "text", "string"];

#[derive(Clone, Copy)]
enum Charset {
    /// `encoding_rs` has no `Encoding` for it.
    Latin1,
    Other(&'static Encoding),
}

pub(super) fn decode<'a>(
    body: &'a [u8],
    encoding: Option<&str>,
    content_type: Option<&str>,
) -> Result<Cow<'a, str>, Error> {
    let of_type = || content_type.and_then(parameter);
    let Some(label) = encoding.and_then(label).or_else(|| of_type().map(Cow::Owned)) else {
        return Charset::Other(UTF_8).decode(body);
    };
    if let Some(charset) = Charset::named(&label) {
        return charset.decode(body);
    }
    // The label may stand for a cipher or for base64, so the body must prove that it is readable.
    let guess = of_type().and_then(|label| Charset::named(&label)).unwrap_or(Charset::Other(UTF_8));
    let is_readable =
        |text: &Cow<'_, str>| is_json(text) || (code_page(&label).is_some() && is_ascii(text));
    guess.decode(body).ok().filter(is_readable).ok_or_else(|| {
        Error::new(
            ErrorKind::Decode,
            format_args!("the body's charset or encoding {label:?} is unknown"),
        )
    })
}

impl Charset {
    fn named(label: &str) -> Option<Self> {
        let standard =
            |label: &str| Encoding::for_label_no_replacement(label.as_bytes()).map(Self::Other);
        // Browsers, and so `encoding_rs`, read some labels differently from IANA and Java.
        match label {
            "UTF-8" => Some(Self::Other(UTF_8)),
            _ if label.eq_ignore_ascii_case("utf-16") => Some(Self::Other(UTF_16BE)),
            _ if is_any(label, &LATIN_1) => Some(Self::Latin1),
            _ => standard(label).or_else(|| match code_page(label)? {
                65001 => Some(Self::Other(UTF_8)),
                1200 => Some(Self::Other(UTF_16LE)),
                1201 => Some(Self::Other(UTF_16BE)),
                28591 => Some(Self::Latin1),
                page => standard(&format!("windows-{page}")),
            }),
        }
    }

    fn decode(self, body: &[u8]) -> Result<Cow<'_, str>, Error> {
        let Self::Other(declared) = self else { return Ok(encoding_rs::mem::decode_latin1(body)) };
        // In a single-byte charset, the bytes of a mark are ordinary letters.
        let marked =
            Encoding::for_bom(body).filter(|_| [UTF_8, UTF_16BE, UTF_16LE].contains(&declared));
        let (charset, mark) = marked.unwrap_or((declared, 0));
        let text = charset.decode_without_bom_handling_and_without_replacement(&body[mark..]);
        text.ok_or_else(|| {
            Error::new(ErrorKind::Decode, format_args!("the body is not valid {}", charset.name()))
        })
    }
}

/// The charset in a content encoding. Some senders put the content type there.
fn label(encoding: &str) -> Option<Cow<'_, str>> {
    match encoding.trim() {
        "UTF-8" => Some("UTF-8".into()),
        silent if is_any(silent, &SILENT) => None,
        content_type if content_type.contains('/') => parameter(content_type).map(Cow::Owned),
        label => Some(label.into()),
    }
}

/// The charset in a content type.
fn parameter(content_type: &str) -> Option<String> {
    let with_parameters = Some(content_type).filter(|name| name.contains(';'))?;
    // The parser allows no spaces round the separators, and senders do write them.
    let mime: mime::Mime = with_parameters.replace([' ', '\t'], "").parse().ok()?;
    Some(mime.get_param(mime::CHARSET)?.as_str().to_owned())
}

/// The number in `1252`, `cp437` or `IBM850`. Windows programs often send just the number.
fn code_page(label: &str) -> Option<u16> {
    let (vendor, number) = label.split_at(label.find(|c: char| c.is_ascii_digit())?);
    let vendor = vendor.trim_end_matches(['-', '_']);
    number.parse().ok().filter(|_| is_any(vendor, &["", "cp", "ibm", "ms", "windows"]))
}

fn is_any(label: &str, names: &[&str]) -> bool {
    names.iter().any(|name| label.eq_ignore_ascii_case(name))
}

/// A bare number does not count, since hex and base64 can look like one.
fn is_json(text: &str) -> bool {
    text.trim_start().starts_with(['{', '[', '"'])
        && serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// Code pages agree on these bytes, except for EBCDIC, in which they hold no letter or digit.
fn is_ascii(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn json_is_read_under_any_label_that_names_no_charset(
            label in "x-[g-k]{0,5}|[a-z]{1,5}/[a-z]{1,5}|[2-9][0-9]{3}|é.{0,5}",
            words in vec(".{0,6}", 0..4),
        ) {
            let json = serde_json::to_string(&words).unwrap();
            prop_assert_eq!(decode(json.as_bytes(), Some(&label), None).unwrap(), &*json);
        }

        #[test]
        fn an_encoded_body_is_never_taken_for_its_text(
            label in "base64|hex|aes256|UTF-7|br",
            body in "[A-Za-z0-9+/=]{0,12}|[0-9]{1,8}",
        ) {
            prop_assert!(decode(body.as_bytes(), Some(&label), Some("text/plain")).is_err());
        }

        #[test]
        fn no_label_causes_a_panic(label in "(cp|[-;=/é ]|[0-9]|charset){0,8}", body: Vec<u8>) {
            let _ = decode(&body, Some(&label), Some(&label));
        }
    }
}
