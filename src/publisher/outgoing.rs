//! One message on its way out, and the caller who waits for it.

use tokio::{
    sync::{OwnedSemaphorePermit, oneshot},
    time::Instant,
};

use super::SendError;
use crate::{
    Error, ErrorKind,
    message::{Destination, Message},
};

/// A confirm, or for a request its reply.
pub(crate) type Answer = Result<Option<Box<Message>>, SendError>;

/// Its caller always gets an answer, at the latest when it is dropped.
#[derive(Debug)]
pub(super) struct Outgoing {
    pub(super) destination: Destination,
    pub(super) message: Message,
    pub(super) properties: Vec<u8>,
    pub(super) deadline: Instant,
    /// When it last went to the socket.
    pub(super) written: Option<Instant>,
    /// It was unconfirmed when the broker closed a channel, so it may be the cause.
    pub(super) suspect: bool,
    /// It was unconfirmed when a connection was lost, so the broker may have it already.
    pub(super) interrupted: bool,
    pub(super) returned: bool,
    /// Its place in the window, which it keeps until the broker is done with it.
    pub(super) permit: Option<OwnedSemaphorePermit>,
    caller: Option<oneshot::Sender<Answer>>,
}

impl Outgoing {
    /// A message that AMQP cannot carry is answered at once.
    pub(super) fn new(
        destination: Destination,
        message: Message,
        deadline: Instant,
    ) -> (Box<Self>, oneshot::Receiver<Answer>) {
        let (caller, answer) = oneshot::channel();
        let mut outgoing = Box::new(Self {
            destination: destination.for_message(&message),
            message,
            properties: Vec::new(),
            deadline,
            written: None,
            suspect: false,
            interrupted: false,
            returned: false,
            permit: None,
            caller: Some(caller),
        });
        match outgoing.destination.check().and_then(|()| outgoing.message.encode_properties()) {
            Ok(properties) => outgoing.properties = properties,
            Err(error) => outgoing.fail(error),
        }
        (outgoing, answer)
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.caller.as_ref().is_some_and(|caller| !caller.is_closed())
    }

    pub(super) fn succeed(&mut self, reply: Option<Box<Message>>) {
        if let Some(caller) = self.caller.take() {
            let _ = caller.send(Ok(reply));
        }
    }

    pub(super) fn fail(&mut self, error: Error) {
        if let Some(caller) = self.caller.take() {
            let what = match self.destination.check() {
                Ok(()) => format!("sending to {} failed", self.destination),
                Err(_) => "sending failed".to_owned(),
            };
            let _ = caller.send(Err(SendError::new(error.context(what), self.message.clone())));
        }
    }

    /// Fails for a `cause` that says nothing about this message.
    pub(super) fn give_up(&mut self, cause: Error) {
        self.fail(match self.written {
            Some(_) => cause
                .context("the broker may or may not have the message")
                .with_kind(ErrorKind::Unknown),
            None => cause.context("the message was not sent").with_kind(ErrorKind::NotSent),
        });
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        if self.is_awaited() {
            self.give_up(Error::new(ErrorKind::Closed, "the broker handle is closed"));
        }
    }
}
