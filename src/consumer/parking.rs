//! Finds, at the start, the permissions without which no message could ever be parked.

use std::time::Duration;

use tokio::time::timeout;

use super::QueueContext;
use crate::{
    Error, ErrorKind,
    message::{Destination, Message, unique_id},
    retry::{OTHER_PLACES, queues},
};

/// The name by which permissions know the exchange that routes to any queue.
const DEFAULT_EXCHANGE: &str = "amq.default";
/// A resource alarm blocks sends, and must not block a start.
const SEND_LIMIT: Duration = Duration::from_secs(5);

impl QueueContext {
    pub(super) async fn check_parking(&self) -> Result<(), Error> {
        let place = self.container.rules.retry.parking_place(&self.queue);
        // Nothing can be asked about an exchange without sending through it.
        let Some(name) = place.as_ref().and_then(Destination::queue_name) else { return Ok(()) };
        let refused = |cause: Error, needed: &str| {
            let text = format!(
                "the failed messages of {:?} could never be parked in {name:?}: {cause}; let the \
                 user {needed}, or {OTHER_PLACES}",
                self.queue.name()
            );
            Error::new(ErrorKind::AccessRefused, text)
        };
        let sendable = self.may_send().await;
        sendable.map_err(|cause| refused(cause, "write to \"amq.default\""))?;
        let present = self.link.may_have(&queues::parking_queue(name)).await;
        present.map_err(|cause| refused(cause, "configure that queue, or declare it beforehand"))
    }

    /// A send is the proof, but it takes a connection that a healthy listener never needs.
    async fn may_send(&self) -> Result<(), Error> {
        if self.link.may_write(DEFAULT_EXCHANGE, self.queue.name()).await {
            return Ok(());
        }
        let nowhere = Destination::queue(unique_id()).allow_unroutable();
        match timeout(SEND_LIMIT, self.copies.send(nowhere, Message::default())).await {
            Ok(Err(error))
                if matches!(error.kind(), ErrorKind::AccessRefused | ErrorKind::Refused) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}
