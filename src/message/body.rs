//! Bodies as bytes, text and JSON.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{Message, Text, amqp10::Content, charset};
use crate::{Error, ErrorKind, error::ensure};

const JAVA_OBJECT: &str = "application/x-java-serialized-object";

impl Message {
    /// A message whose body is `application/octet-stream`.
    pub fn bytes(body: impl Into<Bytes>) -> Self {
        let content_type = Some(Text::new("application/octet-stream"));
        Self { body: body.into(), content_type, ..Self::default() }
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
        let [content_type, content_encoding] = [content_type, "UTF-8"].map(Text::new).map(Some);
        Self { body: body.into(), content_type, content_encoding, ..Self::default() }
    }

    /// The body as text, in the charset that a byte-order mark, the content encoding or the content
    /// type declares, and otherwise in UTF-8. An AMQP 1.0 sender's string is read too.
    ///
    /// # Errors
    /// If the body is not valid in its charset, or if that is unknown and the body is not plainly
    /// JSON.
    pub fn to_text(&self) -> Result<Cow<'_, str>, Error> {
        ensure!(
            !self.content_type().is_some_and(|name| name.starts_with(JAVA_OBJECT)),
            Decode,
            "the body is a Java-serialized object, which is never interpreted; have the sender use JSON"
        );
        match self.content()? {
            Content::String(bytes) => charset::decode(bytes, None, None),
            Content::Bytes(bytes) => {
                charset::decode(bytes, self.content_encoding(), self.content_type())
            }
        }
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
