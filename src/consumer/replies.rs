//! Sends the replies of a queue's listener.

use super::disposition::Disposer;
use crate::{
    ErrorKind,
    listener::Fault,
    message::{Destination, Message},
    publisher::ConfirmChannel,
};

pub(super) struct Replies {
    /// Apart from copies, because the sender of a request chooses where its reply goes.
    channel: ConfirmChannel,
}

impl Replies {
    pub(super) fn new(channel: ConfirmChannel, _queue: &str) -> Self {
        Self { channel }
    }

    /// A reply that the broker refuses fails its request, unless it is going where the container
    /// was told to send it. Then the fault is not the request's, and it waits for a repair.
    ///
    /// Gives `None` if the worker retires first.
    pub(super) async fn send(
        &self,
        disposer: &Disposer,
        _request: &crate::Delivery,
        destination: Destination,
        reply: Message,
    ) -> Option<Result<(), Fault>> {
        let rules = &disposer.status.context.container.rules;
        let configured = rules.reply_to.as_ref() == Some(&destination);
        let attempt = || async {
            match self.channel.send(destination.clone(), reply.clone()).await {
                Err(error) if error.kind() == ErrorKind::TooLarge || !configured => {
                    Ok(Err(Fault::unsendable_reply(error)))
                }
                sent => sent.map(Ok),
            }
        };
        disposer.insist("reply to", &self.channel, attempt).await
    }
}
