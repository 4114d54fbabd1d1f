//! Stands in for the broker in a user's tests.

use std::sync::Mutex;

use tokio::{sync::oneshot, time::Instant};

use super::outgoing::{Answer, Outgoing};
use crate::{
    Error, ErrorKind,
    message::{DIRECT_REPLY_TO, Destination, Message},
    util::lock,
};

#[derive(Default)]
pub(super) struct Recorder(Mutex<Vec<(Destination, Message)>>);

impl Recorder {
    pub(super) fn keep(
        &self,
        destination: Destination,
        message: Message,
    ) -> oneshot::Receiver<Answer> {
        let (mut outgoing, answer) = Outgoing::new(destination, message, Instant::now());
        if outgoing.is_awaited() {
            let mut message = outgoing.message.clone();
            message.destination = None;
            if message.reply_to.as_ref().is_some_and(|address| address.as_str() == DIRECT_REPLY_TO)
            {
                outgoing.fail(Error::new(ErrorKind::Timeout, "a test broker gives no reply"));
            }
            outgoing.succeed(None);
            lock(&self.0).push((outgoing.destination.clone(), message));
        }
        answer
    }

    pub(super) fn take(&self) -> Vec<(Destination, Message)> {
        std::mem::take(&mut lock(&self.0))
    }
}
