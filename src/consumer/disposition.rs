//! Sends, or waits for, what must come before a delivery is settled.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Status;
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
        let context = &self.status.context;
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
                self.set_aside("park", unsettled.copy(&error), &place, queue).await?;
                context.meters.parked.increment(1);
                context.log.failed(&unsettled.delivery, &error, "parked");
                let message_id = unsettled.delivery.id().map(str::to_owned);
                context.emit(|queue| Event::Parked { queue, message_id, error });
            }
            Disposition::Delay { wait, error } => {
                let queue = queues::delay_queue(context.queue.name(), wait);
                let place = Destination::queue(queue.name());
                self.set_aside("delay", unsettled.copy(&error), &place, Some(queue)).await?;
                context.meters.delayed.increment(1);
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

    /// Sends a copy to `place`, and declares `queue` if it turns out to be missing.
    async fn set_aside(
        &self,
        verb: &str,
        copy: Message,
        place: &Destination,
        queue: Option<Queue>,
    ) -> Option<()> {
        let context = &self.status.context;
        let channel = &context.copies;
        let attempt = || async {
            let copy = copy::fit(copy.clone(), channel.frame_max().await?)?;
            match (channel.send(place.clone(), copy.clone()).await, &queue) {
                (Err(error), Some(queue)) if error.kind() == ErrorKind::Unroutable => {
                    Box::pin(context.declare_once(queue)).await?;
                    channel.send(place.clone(), copy).await
                }
                (sent, _) => sent,
            }
        };
        self.insist(verb, channel, attempt).await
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
