//! Sends, or waits for, what must come before a delivery is settled.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Status, log::Fate};
use crate::{
    Error, ErrorKind,
    message::{Destination, Message},
    protocol::{self, Disposed, Disposition, Settlement, Unsettled},
    publisher::ConfirmChannel,
    retry::{copy, queues},
    telemetry::Event,
    topology::Queue,
    util::Backoff,
};

/// A send that takes this long is reported, and a stopping worker gives up on it.
const SLOW_SEND: Duration = Duration::from_secs(3);

pub(super) struct Disposer {
    pub(super) status: Arc<Status>,
    pub(super) retiring: CancellationToken,
}

impl Disposer {
    pub(super) async fn run(
        self: Arc<Self>,
        unsettled: Box<Unsettled>,
        disposition: Disposition,
    ) -> protocol::Event {
        let disposed = self.dispose(&unsettled, disposition).await;
        protocol::Event::Disposed(unsettled, disposed.unwrap_or(Disposed::Interrupted))
    }

    /// Gives `None` if the worker retires first.
    async fn dispose(&self, unsettled: &Unsettled, disposition: Disposition) -> Option<Disposed> {
        let (context, attempts) = (&self.status.context, unsettled.progress.attempts);
        match disposition {
            Disposition::Reply(destination, reply) => {
                if let Err(fault) =
                    context.replies.send(self, &unsettled.delivery, destination, *reply).await?
                {
                    return Some(Disposed::Failed(fault));
                }
                context.meters.acked.increment(1);
            }
            Disposition::Park { place, error } => {
                let queue = place.queue_name().map(queues::parking_queue);
                let mut parked = unsettled.copy(&error);
                let group = context.queue.group.as_deref();
                parked.headers.extend(group.map(|group| (copy::FAILED_GROUP, group)));
                self.set_aside("park", parked, &place, queue).await?;
                context.meters.parked.increment(1);
                context.common.copies.note_parked();
                context.log.failed(&unsettled.delivery, attempts, &error, Fate::Parked(&place));
                let message_id = unsettled.delivery.id().map(str::to_owned);
                context.emit(|container, queue| Event::Parked {
                    container,
                    queue,
                    message_id,
                    error,
                });
            }
            Disposition::Delay { wait, error, asked } => {
                let queue = queues::delay_queue(context.queue.name(), wait);
                let (copy, place) = (unsettled.copy(&error), Destination::queue(queue.name()));
                let attempt = || async {
                    match self.send_copy(&copy, &place, Some(&queue)).await {
                        Err(error) if asked => Ok(Err(error)),
                        sent => sent.map(Ok),
                    }
                };
                if let Err(error) = self.insist("delay", &context.copies, attempt).await? {
                    let what = "a message waits for its retry in this process, not on the broker";
                    context.log.waiting(what, wait, &error.to_string());
                    return Some(Disposed::Hold(wait));
                }
                context.meters.delayed.increment(1);
                context.common.copies.note_delayed(queue.name());
                context.log.failed(&unsettled.delivery, attempts, &error, Fate::Delayed(wait));
            }
            Disposition::Renew => {
                let place = Destination::queue(context.queue.name());
                self.set_aside("renew", unsettled.renewal(), &place, None).await?;
            }
            Disposition::Requeue { pause } => {
                self.retiring.run_until_cancelled(sleep(pause)).await?;
                return Some(Disposed::Settle(Settlement::Requeue));
            }
        }
        Some(Disposed::Settle(Settlement::Ack))
    }

    async fn set_aside(
        &self,
        verb: &str,
        copy: Message,
        place: &Destination,
        queue: Option<Queue>,
    ) -> Option<()> {
        let attempt = || self.send_copy(&copy, place, queue.as_ref());
        self.insist(verb, &self.status.context.copies, attempt).await
    }

    /// Sends a copy to `place`, and declares `queue` if it turns out to be missing.
    async fn send_copy(
        &self,
        copy: &Message,
        place: &Destination,
        queue: Option<&Queue>,
    ) -> Result<(), Error> {
        let context = &self.status.context;
        let channel = &context.copies;
        let copy = copy::fit(copy.clone(), channel.frame_max().await?)?;
        match (channel.send(place.clone(), copy.clone()).await, queue) {
            (Err(error), Some(queue)) if error.kind() == ErrorKind::Unroutable => {
                Box::pin(context.declare_once(queue)).await?;
                channel.send(place.clone(), copy).await
            }
            (sent, _) => sent,
        }
    }

    /// Repeats a send until it works, with the worker stalled meanwhile. Gives `None` if the worker
    /// retires first.
    pub(super) async fn insist<T, F>(
        &self,
        verb: &str,
        channel: &ConfirmChannel,
        attempt: impl Fn() -> F,
    ) -> Option<T>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (mut backoff, mut stall) = (None::<Backoff>, None);
        let mut report = |error: Error| {
            self.status.stall(&mut stall, &format!("cannot {verb} a message: {error}"))
        };
        loop {
            let mut sending = pin!(attempt());
            let result = loop {
                match timeout(SLOW_SEND, &mut sending).await {
                    Ok(result) => break result,
                    Err(_) if self.retiring.is_cancelled() => return None,
                    Err(_) => report(channel.delay()),
                }
            };
            match result {
                Ok(value) => return Some(value),
                Err(error) => report(error),
            }
            self.retiring.run_until_cancelled(backoff.get_or_insert_default().pause()).await?;
        }
    }
}
