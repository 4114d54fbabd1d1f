//! The return value of a function handler.

use bytes::Bytes;
use serde::Serialize;

use super::{Delivery, Failure, Json};
use crate::message::Message;

/// What a [`Handler`](crate::Handler) can return: nothing, a reply, or a `Result` or `Option` of
/// one.
#[diagnostic::on_unimplemented(
    message = "a handler cannot return `{Self}`",
    note = "return `()`, `Json<T>`, `String`, `Bytes` or `Message`, or one of them in a `Result<_, Failure>`"
)]
pub trait IntoReply {
    /// The reply to send, if any.
    fn into_reply(self) -> Result<Option<Message>, Failure>;
}

impl IntoReply for () {
    fn into_reply(self) -> Result<Option<Message>, Failure> {
        Ok(None)
    }
}

impl<T: IntoReply> IntoReply for Option<T> {
    fn into_reply(self) -> Result<Option<Message>, Failure> {
        self.map_or(Ok(None), T::into_reply)
    }
}

impl<T: IntoReply, E: Into<Failure>> IntoReply for Result<T, E> {
    fn into_reply(self) -> Result<Option<Message>, Failure> {
        self.map_err(E::into)?.into_reply()
    }
}

impl<T: Serialize> IntoReply for Json<T> {
    fn into_reply(self) -> Result<Option<Message>, Failure> {
        Message::json(&self.0).map(Some).map_err(Failure::permanent)
    }
}

macro_rules! replies {
    ($($type:ty => $build:path),*) => {$(
        impl IntoReply for $type {
            fn into_reply(self) -> Result<Option<Message>, Failure> {
                Ok(Some($build(self)))
            }
        }
    )*};
}
replies!(
    Message => std::convert::identity,
    String => Message::text,
    &str => Message::text,
    Bytes => Message::bytes,
    Vec<u8> => Message::bytes
);

pub(super) fn respond(delivery: &Delivery, output: impl IntoReply) -> Result<(), Failure> {
    if let Some(reply) = output.into_reply()? {
        delivery.reply(reply);
    }
    Ok(())
}
