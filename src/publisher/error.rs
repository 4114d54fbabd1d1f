//! A send that failed.

use std::fmt;

use crate::{Error, ErrorKind, message::Message};

/// Why a send failed, and the message that it concerns.
///
/// | [`kind`](Self::kind) | the broker has the message | |
/// |---|---|---|
/// | `InvalidInput`, `TooLarge` | no | change the message |
/// | `Unroutable` | no | no queue is bound to the destination |
/// | `Refused` | no, or in only some of its queues | a full queue, a missing exchange, a missing permission |
/// | `NotSent` | no | safe to send again |
/// | `Unknown` | perhaps | send [`into_message`](Self::into_message) again; its id marks it as a duplicate |
#[derive(Debug)]
pub struct SendError {
    pub(super) error: Error,
    message: Box<Message>,
}

impl SendError {
    pub(super) fn new(error: Error, message: Message) -> Self {
        Self { error, message: Box::new(message) }
    }

    /// The kind of fault.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The message, with the id that it was given.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Takes the message back, with the id that it was given.
    pub fn into_message(self) -> Message {
        *self.message
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for SendError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl From<SendError> for Error {
    fn from(failed: SendError) -> Self {
        failed.error
    }
}
