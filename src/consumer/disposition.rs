//! What must be sent, or waited for, before a delivery is settled. An errand holds no slot, so the
//! listener goes on meanwhile.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{acks::Settlement, status::Status, unsettled::Task};
use crate::{
    Error, ErrorKind,
    listener::Fault,
    message::{Destination, Message},
    publisher::ConfirmChannel,
    retry::{copy, queues},
    telemetry::Event,
    topology::Queue,
    util::Backoff,
};

/// A send that takes this long is reported, and a stopping worker gives up on it.
const SLOW_SEND: Duration = Duration::from_secs(3);

pub(crate) enum Errand {
    Reply(Destination, Box<Message>),
    Park(Destination, String),
    Delay(Duration, String),
    Requeue(Duration),
}

/// `Ok(None)` means that the worker is retiring, and closing its channel will return the delivery.
pub(crate) type Ending = Result<Option<Settlement>, Fault>;

pub(crate) struct Runner {
    pub(crate) status: Arc<Status>,
    pub(crate) retiring: CancellationToken,
}

impl Runner {
    pub(crate) async fn run(self: Arc<Self>, errand: Errand, task: Task) -> (Task, Ending) {
        let feed = &self.status.feed;
        let ack = |sent: Option<()>| sent.map(|()| Settlement::Ack);
        let result = match errand {
            Errand::Reply(destination, reply) => self
                .reply(destination, *reply)
                .await
                .transpose()
                .map(|sent| ack(sent.inspect(|()| feed.meters.acked.increment(1)))),
            Errand::Park(place, error) => {
                let queue = place.queue_name().map(queues::parking_queue);
                let parked = self.set_aside("park", task.item.copy(&error), &place, queue).await;
                if parked.is_some() {
                    feed.meters.parked.increment(1);
                    feed.log_failure(&task.item.delivery, &error, "parked");
                    let message_id = task.item.delivery.id().map(str::to_owned);
                    feed.emit(|queue| Event::Parked { queue, message_id, error });
                }
                Ok(ack(parked))
            }
            Errand::Delay(delay, error) => {
                let queue = queues::delay_queue(feed.queue.name(), delay);
                let place = Destination::queue(queue.name());
                let delayed =
                    self.set_aside("delay", task.item.copy(&error), &place, Some(queue)).await;
                Ok(ack(delayed.inspect(|()| feed.meters.delayed.increment(1))))
            }
            Errand::Requeue(pause) => Ok(self
                .retiring
                .run_until_cancelled(sleep(pause))
                .await
                .map(|()| Settlement::Requeue)),
        };
        (task, result)
    }

    /// A reply that the broker refuses fails its request, unless it is going where the container
    /// was told to send it. Then the fault is not the request's, and it waits for a repair.
    async fn reply(&self, destination: Destination, reply: Message) -> Option<Result<(), Fault>> {
        let feed = &self.status.feed;
        let channel = &feed.replies;
        let configured = feed.settings().reply_to.as_ref() == Some(&destination);
        let attempt = || async {
            match channel.send(destination.clone(), reply.clone()).await {
                Err(error) if error.kind() == ErrorKind::TooLarge || !configured => {
                    Ok(Err(Fault::unsendable_reply(error)))
                }
                sent => sent.map(Ok),
            }
        };
        self.insist("reply to", channel, attempt).await
    }

    /// Sends a copy to `place`, and declares `queue` if it turns out to be missing.
    async fn set_aside(
        &self,
        verb: &str,
        copy: Message,
        place: &Destination,
        queue: Option<Queue>,
    ) -> Option<()> {
        let feed = &self.status.feed;
        let channel = &feed.copies;
        let attempt = || async {
            let copy = copy::fit(copy.clone(), channel.frame_max().await?)?;
            match (channel.send(place.clone(), copy.clone()).await, &queue) {
                (Err(error), Some(queue)) if error.kind() == ErrorKind::Unroutable => {
                    Box::pin(feed.declare_once(queue)).await?;
                    channel.send(place.clone(), copy).await
                }
                (sent, _) => sent,
            }
        };
        self.insist(verb, channel, attempt).await
    }

    /// Repeats a send until it works, with the worker stalled meanwhile. Gives `None` if the worker
    /// retires first.
    async fn insist<T, F>(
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
