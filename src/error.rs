//! The error type of the crate.

use std::{error::Error as StdError, fmt, sync::Arc, time::Duration};

use crate::causes;

pub(crate) type BoxError = Box<dyn StdError + Send + Sync>;

/// What went wrong, in a form that a program can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URL cannot be used.
    InvalidUrl,
    /// A setting, or a combination of settings, cannot work.
    InvalidSettings,
    /// A name or a value is outside what AMQP or RabbitMQ allows.
    InvalidInput,
    /// A message, or its headers, exceed a size limit.
    TooLarge,
    /// A body is not what it was read as.
    Decode,
    /// The broker cannot be reached, or the connection to it was lost.
    Connection,
    /// TLS could not be set up, or a certificate was not accepted.
    Tls,
    /// The broker refused the login, or the user lacks a permission.
    AccessRefused,
    /// A queue, an exchange or the virtual host does not exist.
    NotFound,
    /// A queue or an exchange exists, but not with the type or the arguments that are needed.
    Mismatch,
    /// Another connection or consumer has exclusive use of a queue.
    InUse,
    /// No queue is bound to the destination, so the broker did not keep the message.
    Unroutable,
    /// The broker said no. For a send, the cause is a full queue, a missing exchange or a missing
    /// permission.
    Refused,
    /// The message never left this process. Sending it again cannot duplicate it.
    NotSent,
    /// The message left this process, and the broker may or may not have it.
    Unknown,
    /// No answer came in time.
    Timeout,
    /// The outbox's database failed. [`Error::find`] gives its `sqlx::Error`.
    Database,
    /// The [`Broker`](crate::Broker) is closed, or the container is stopped.
    Closed,
}

/// An error from this crate. Its text names what failed and why, and never holds a password.
///
/// The text includes the causes, so it has no [`source`](StdError::source), and a report of the
/// whole chain prints each cause once. [`find`](Self::find) gives a cause by its type.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    text: Arc<str>,
    cause: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Self { kind, text: text.to_string().into(), cause: None }
    }

    pub(crate) fn caused(
        kind: ErrorKind,
        what: impl fmt::Display,
        cause: impl Into<BoxError>,
    ) -> Self {
        let cause = cause.into();
        let text = format!("{what}: {}", causes::describe(&*cause));
        Self { kind, text: text.into(), cause: Some(cause.into()) }
    }

    pub(crate) fn unanswered(limit: Duration) -> Self {
        Self::new(ErrorKind::Timeout, format_args!("the broker did not answer within {limit:?}"))
    }

    /// Puts what was being done in front of the text.
    pub(crate) fn context(self, what: impl fmt::Display) -> Self {
        Self { text: format!("{what}: {}", self.text).into(), ..self }
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub(crate) fn cause(&self) -> Option<&causes::AnyError> {
        self.cause.as_deref().map(|cause| cause as _)
    }

    /// The kind of fault.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The first of its causes that is an `E`, such as an [`std::io::Error`], or the error of your
    /// own [`CredentialsProvider`](crate::CredentialsProvider).
    pub fn find<E: StdError + 'static>(&self) -> Option<&E> {
        causes::find(self.cause()?)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

// `main` prints this form when it returns an error, so it reads as a sentence.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.text)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        causes::announce(self);
        None
    }
}

/// Returns early with an [`Error`] of the given kind unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($text:tt)+) => {
        if !$condition {
            return Err($crate::Error::new($crate::ErrorKind::$kind, format_args!($($text)+)).into());
        }
    };
}
pub(crate) use ensure;
