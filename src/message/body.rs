//! Bodies as bytes, text and JSON.

use std::borrow::Cow;

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use serde::{Serialize, de::DeserializeOwned};

use super::Message;
use crate::{Error, ErrorKind, error::ensure};

const LATIN_1: [&str; 6] = ["iso-8859-1", "iso8859-1", "iso8859_1", "iso_8859-1", "latin1", "l1"];
const JAVA_OBJECT: &str = "application/x-java-serialized-object";

impl Message {
    /// A message whose body is `application/octet-stream`.
    pub fn bytes(body: impl Into<Bytes>) -> Self {
        Self::default().with_body(body).with_content_type("application/octet-stream")
    }

    /// A message whose body is `text/plain` in UTF-8.
    pub fn text(text: impl Into<String>) -> Self {
        Self::utf8(text.into().into_bytes(), "text/plain")
    }

    /// A message whose body is `value` as `application/json`.
    ///
    /// # Errors
    /// If `value` has no JSON form, such as a map whose keys are not strings.
    pub fn json<T: Serialize + ?Sized>(value: &T) -> Result<Self, Error> {
        let body = serde_json::to_vec(value).map_err(|error| {
            Error::caused(ErrorKind::InvalidInput, "cannot write the body as JSON", error)
        })?;
        Ok(Self::utf8(body, "application/json"))
    }

    // Spring AMQP reads the charset from the content encoding.
    fn utf8(body: Vec<u8>, content_type: &str) -> Self {
        Self::default()
            .with_body(body)
            .with_content_type(content_type)
            .with_content_encoding("UTF-8")
    }

    /// The body as text, in the charset that a byte-order mark, the content encoding or the content
    /// type declares, and otherwise in UTF-8.
    ///
    /// # Errors
    /// If the charset is unknown or the body is not valid in it.
    pub fn to_text(&self) -> Result<Cow<'_, str>, Error> {
        ensure!(
            !self.content_type().is_some_and(|name| name.starts_with(JAVA_OBJECT)),
            Decode,
            "the body is a Java-serialized object, which is never interpreted; have the sender use JSON"
        );
        let declared = self.charset()?;
        // In a single-byte charset, the bytes of a mark are ordinary letters.
        let marked = Encoding::for_bom(&self.body)
            .filter(|_| [UTF_8, UTF_16BE, UTF_16LE].map(Some).contains(&declared));
        let Some((charset, mark)) = marked.or(declared.map(|declared| (declared, 0))) else {
            return Ok(encoding_rs::mem::decode_latin1(&self.body));
        };
        let text = charset.decode_without_bom_handling_and_without_replacement(&self.body[mark..]);
        text.ok_or_else(|| {
            Error::new(ErrorKind::Decode, format_args!("the body is not valid {}", charset.name()))
        })
    }

    /// The body as JSON. The content type need not say so.
    ///
    /// # Errors
    /// If the body is not JSON of that shape. The error names the field, and quotes no value.
    pub fn to_json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let text = self.to_text()?;
        serde_json::from_str(&text).map_err(|error| {
            // Tracking the path doubles the cost of parsing, so only a failure pays for it.
            let tracked = serde_path_to_error::deserialize::<_, T>(
                &mut serde_json::Deserializer::from_str(&text),
            );
            let path = tracked.err().map(|error| error.path().to_string());
            let place = path
                .filter(|path| !matches!(path.as_str(), "." | "?"))
                .map(|path| format!(" at `{path}`"));
            let reason = without_values(&error.to_string());
            Error::new(
                ErrorKind::Decode,
                format_args!(
                    "the body is not the expected JSON{}: {reason}",
                    place.unwrap_or_default()
                ),
            )
        })
    }

    /// `None` is ISO-8859-1, which `encoding_rs` has no `Encoding` for.
    fn charset(&self) -> Result<Option<&'static Encoding>, Error> {
        // Browsers, and so `encoding_rs`, read these labels differently from IANA and Java.
        let known = |label: &str| match label.trim() {
            "UTF-8" => Ok(Some(UTF_8)),
            label if label.eq_ignore_ascii_case("utf-16") => Ok(Some(UTF_16BE)),
            label if LATIN_1.iter().any(|name| label.eq_ignore_ascii_case(name)) => Ok(None),
            label => {
                Encoding::for_label_no_replacement(label.as_bytes()).map(Some).ok_or_else(|| {
                    Error::new(
                        ErrorKind::Decode,
                        format_args!("the body's charset or encoding {label:?} is unknown"),
                    )
                })
            }
        };
        let says_nothing = |label: &str| {
            ["", "identity", "binary", "7bit", "8bit"]
                .iter()
                .any(|none| label.trim().eq_ignore_ascii_case(none))
        };
        if let Some(label) = self.content_encoding().filter(|label| !says_nothing(label)) {
            return known(label);
        }
        let with_parameters = self.content_type().filter(|name| name.contains(';'));
        // The parser allows no spaces round the separators, and senders do write them.
        let mime = with_parameters
            .and_then(|name| name.replace([' ', '\t'], "").parse::<mime::Mime>().ok());
        match mime.as_ref().and_then(|mime| mime.get_param(mime::CHARSET)) {
            Some(label) => known(label.as_str()),
            None => Ok(Some(UTF_8)),
        }
    }
}

/// serde quotes the value that it refuses. The error is logged, and bodies must not be.
fn without_values(error: &str) -> String {
    let complaint = ["invalid type", "invalid value", "unknown variant", "unknown field"]
        .into_iter()
        .find(|c| error.starts_with(c));
    match (complaint, error.rsplit_once(", expected")) {
        (Some(complaint), Some((_, expected))) => format!("{complaint}, expected{expected}"),
        _ => error.to_owned(),
    }
}
