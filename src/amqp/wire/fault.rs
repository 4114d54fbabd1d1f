//! What the broker and the socket say when something fails, as our errors.

use super::limit::Limit;
use crate::{Error, ErrorKind};

/// The error for a `channel.close` or `connection.close` from the broker.
pub(in crate::amqp) fn closed_by_broker(code: u16, text: &[u8]) -> Error {
    let text = String::from_utf8_lossy(text).replace(char::is_control, " ");
    match classify(code, &text) {
        (kind, Some(advice)) => {
            Error::new(kind, format_args!("{advice} (the broker says {code} {text})"))
        }
        (kind, None) => Error::new(kind, format_args!("the broker says {code} {text}")),
    }
}

/// Reply codes are coarse, so the text decides between the causes that share one.
fn classify(code: u16, text: &str) -> (ErrorKind, Option<&'static str>) {
    if let Some(advice) = Limit::advice(text) {
        return (ErrorKind::Refused, Some(advice));
    }
    let has = |phrase| text.contains(phrase);
    let kind = match code {
        200 | 320 => ErrorKind::Connection,
        403 if has("in exclusive use") => ErrorKind::InUse,
        405 => ErrorKind::InUse,
        404 => ErrorKind::NotFound,
        530 if has("not found") => ErrorKind::NotFound,
        403 | 530 => ErrorKind::AccessRefused,
        406 if has("message size") => ErrorKind::TooLarge,
        406 if has("inequivalent arg") || has("rabbit_stream_queue") => ErrorKind::Mismatch,
        406 | 503 | 540 => ErrorKind::Refused,
        _ => ErrorKind::Unknown,
    };
    let advice = match kind {
        _ if has("rabbit_stream_queue") => Some(
            "it is a stream, on which a restarted consumer would skip messages; use a quorum queue",
        ),
        ErrorKind::TooLarge => Some("send a smaller body, or raise the broker's max_message_size"),
        ErrorKind::AccessRefused if has("access to queue '") || has("access to exchange '") => {
            Some(
                "the user's permissions do not cover that name; use one that matches their patterns, \
             or widen them",
            )
        }
        _ => None,
    };
    (kind, advice)
}

/// Fails unless a read from the socket gave bytes.
pub(super) fn check_read(read: std::io::Result<usize>) -> Result<(), Error> {
    match read {
        Ok(0) => Err(Error::new(ErrorKind::Connection, "the broker closed the socket")),
        Ok(_) => Ok(()),
        Err(error) => Err(from_io("the connection was lost", error)),
    }
}

pub(in crate::amqp) fn from_io(what: impl std::fmt::Display, error: std::io::Error) -> Error {
    let is_tls = error.get_ref().is_some_and(|cause| cause.is::<tokio_rustls::rustls::Error>());
    Error::caused(if is_tls { ErrorKind::Tls } else { ErrorKind::Connection }, what, error)
}
