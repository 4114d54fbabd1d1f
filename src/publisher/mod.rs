//! Confirmed sends, and request and reply.

mod confirm_channel;
mod connections;
mod error;
mod ledger;
mod outages;
mod outgoing;
mod recorder;
mod unroutable;

use std::{collections::VecDeque, fmt, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{Either, ready},
};
use tokio::sync::oneshot;
use tracing::Span;

pub use self::error::SendError;
pub(crate) use self::{confirm_channel::ConfirmChannel, connections::PublishingConnections};
use self::{confirm_channel::WINDOW_MESSAGES, outgoing::Answer};
use crate::{
    Error, ErrorKind,
    message::{
        DIRECT_REPLY_TO, DeliveryMode, Destination, IntoDestination, Message, Priority,
        TypedMessage, unique_id,
    },
    telemetry,
};

/// Sends messages, and resolves when the broker has taken responsibility for them.
///
/// It is cheap to clone. Sends from any number of tasks are pipelined over one channel, with at
/// most 2,048 messages or 32 MiB unconfirmed. They ride out a reconnect: a message whose confirm
/// was lost goes again with the same id.
///
/// ```no_run
/// # use rabbit_listener::*;
/// # use std::time::Duration;
/// # async fn example(broker: Broker) -> Result<(), Error> {
/// broker.publisher().send("orders", Message::text("one")).await?;
///
/// let prices = broker
///     .publisher()
///     .with_destination(Destination::topic("prices.eur"))
///     .with_ttl(Duration::from_secs(5));
/// prices.send(None, Message::json(&1.08)?).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Publisher {
    publishing: Arc<PublishingConnections>,
    destination: Option<Arc<Destination>>,
    delivery_mode: Option<DeliveryMode>,
    priority: Option<Priority>,
    ttl: Option<Duration>,
    timeout: Duration,
}

/// A message that has its place in a channel's order.
struct Submitted {
    id: String,
    span: Span,
    /// If it is a partition.
    destination: Option<Box<Destination>>,
    answer: oneshot::Receiver<Answer>,
}

impl Publisher {
    pub(crate) fn new(publishing: Arc<PublishingConnections>) -> Self {
        Self {
            timeout: publishing.timeout,
            publishing,
            destination: None,
            delivery_mode: None,
            priority: None,
            ttl: None,
        }
    }

    /// Sets where a message goes when neither it nor its send names a destination.
    #[must_use]
    pub fn with_destination(self, destination: impl Into<Destination>) -> Self {
        Self { destination: Some(Arc::new(destination.into())), ..self }
    }

    /// Sets the delivery mode of the messages that have none.
    #[must_use]
    pub fn with_delivery_mode(self, mode: DeliveryMode) -> Self {
        Self { delivery_mode: Some(mode), ..self }
    }

    /// Sets the priority of the messages that have none, which is otherwise 4.
    ///
    /// Spring AMQP sends 0. Use [`Priority::LOWEST`] where both send to a priority queue, which
    /// from RabbitMQ 4.3 is every quorum queue, or Spring's messages wait until none of ours does.
    #[must_use]
    pub fn with_priority(self, priority: Priority) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// Sets the [time to live](Message::with_ttl) of the messages that have none.
    #[must_use]
    pub fn with_ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Sets the limit on each send and request, in place of the broker's
    /// [`timeout`](crate::BrokerSettings::timeout).
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sends a message, and returns its id once the broker has confirmed it. With `None`, it goes
    /// to its own destination, or else to this publisher's.
    ///
    /// If the future is dropped, the message may or may not be sent.
    ///
    /// # Errors
    /// See [`SendError`].
    pub async fn send(
        &self,
        destination: impl IntoDestination,
        message: Message,
    ) -> Result<String, SendError> {
        let (_call, refusal) = self.begin();
        let submitted = self.start(destination.into_destination(), message, refusal)?.await;
        self.finish(submitted).await.map(|(id, _)| id)
    }

    /// [Sends](Self::send) a typed message to its usual destination.
    ///
    /// # Errors
    /// See [`SendError`].
    pub async fn publish<T: TypedMessage>(&self, value: &T) -> Result<String, SendError> {
        let message =
            Message::typed(value).map_err(|error| SendError::new(error, Message::default()))?;
        self.send(None, message).await
    }

    /// Sends many messages in order, without waiting for each confirm, and returns a result for
    /// each. Once one has gone unconfirmed, those not yet begun fail as [`NotSent`](ErrorKind::NotSent).
    #[must_use = "any of the sends may have failed"]
    pub async fn send_all(
        &self,
        destination: impl IntoDestination,
        messages: impl IntoIterator<Item = Message>,
    ) -> Vec<Result<String, SendError>> {
        let (_call, mut refusal) = self.begin();
        let (destination, mut messages) =
            (destination.into_destination(), messages.into_iter().fuse());
        let mut results = Vec::new();
        let mut pending = VecDeque::<Result<Submitted, SendError>>::new();
        loop {
            let answered = matches!(pending.front(), Some(Ok(first)) if !first.answer.is_empty());
            // Less than the whole window, so that other senders get a turn.
            if !answered
                && pending.len() < WINDOW_MESSAGES / 2
                && let Some(message) = messages.next()
            {
                pending.push_back(match self.start(destination.clone(), message, refusal) {
                    Ok(submitting) => Ok(submitting.await),
                    Err(error) => Err(error),
                });
                continue;
            }
            let result = match pending.pop_front() {
                Some(Ok(submitted)) => self.finish(submitted).await.map(|(id, _)| id),
                Some(Err(error)) => Err(error),
                None => return results,
            };
            let failure = result.as_ref().err().map(SendError::kind);
            if matches!(failure, Some(ErrorKind::NotSent | ErrorKind::Unknown)) {
                refusal.get_or_insert("an earlier message went unconfirmed");
            }
            results.push(result);
        }
    }

    /// Sends a request, and waits for the reply over RabbitMQ's direct reply-to. Any number of
    /// requests can wait at once.
    ///
    /// # Errors
    /// Those of a [send](SendError); [`Timeout`](ErrorKind::Timeout) if the request was delivered
    /// and no reply came; [`Connection`](ErrorKind::Connection) if it was delivered and the
    /// connection was then lost. A request is never sent twice.
    pub async fn request(
        &self,
        destination: impl IntoDestination,
        message: Message,
    ) -> Result<Message, Error> {
        let (_call, refusal) = self.begin();
        let (destination, mut message) =
            self.prepare(destination.into_destination(), message, refusal)?;
        // Callers' correlation ids need not be unique, so ours stands in on the wire.
        let callers_id = message.correlation_id.replace(unique_id().into());
        message.reply_to = Some(DIRECT_REPLY_TO.into());
        // A request that reaches no queue can have no reply.
        let destination = Destination { mandatory: true, ..destination };
        let channel = self.publishing.request_channel(&destination.exchange);
        let (_, reply) = self.finish(self.submit(&channel, destination, message).await).await?;
        let mut reply = *reply.unwrap_or_default();
        reply.correlation_id = callers_id.or(reply.correlation_id);
        reply.decompressed()
    }

    /// Makes closing the broker wait for this call, or gives the reason to refuse it.
    fn begin(&self) -> (impl Sized + use<>, Option<&'static str>) {
        let calls = &self.publishing.calls;
        (calls.token(), calls.is_closed().then_some("the broker handle is closed"))
    }

    fn prepare(
        &self,
        destination: Option<Destination>,
        mut message: Message,
        refusal: Option<&str>,
    ) -> Result<(Destination, Message), SendError> {
        message.delivery_mode = message.delivery_mode.or(self.delivery_mode);
        message.priority.get_or_insert(self.priority.unwrap_or_default());
        message.stamp();
        // Only now, since a forward has just lost the one that it came with.
        message.ttl = message.ttl.or(self.ttl);
        let destination = destination
            .or_else(|| message.destination.as_deref().or(self.destination.as_deref()).cloned());
        let error = match (destination, refusal) {
            (Some(destination), None) => return Ok((destination, message)),
            (Some(_), Some(reason)) => {
                Error::new(ErrorKind::NotSent, format_args!("the message was not sent: {reason}"))
            }
            (None, _) => Error::new(
                ErrorKind::InvalidInput,
                "no destination is set on the send, the message or the publisher",
            ),
        };
        self.publishing.meters().count(Some(error.kind()));
        Err(SendError::new(error, message))
    }

    fn start(
        &self,
        destination: Option<Destination>,
        message: Message,
        refusal: Option<&str>,
    ) -> Result<impl Future<Output = Submitted> + use<'_>, SendError> {
        let (destination, message) = self.prepare(destination, message, refusal)?;
        Ok(self.submit(&self.publishing.sends, destination, message))
    }

    fn submit<'a>(
        &self,
        channel: &'a ConfirmChannel,
        destination: Destination,
        mut message: Message,
    ) -> impl Future<Output = Submitted> + use<'a> {
        let partitioned = destination.partitioning.is_some();
        let destination = destination.for_message(&message);
        let span = telemetry::send_span(&destination, &message);
        telemetry::inject(&span, &mut message.headers);
        let id = message.id().unwrap_or_default().to_owned();
        let partition = partitioned.then(|| Box::new(destination.clone()));
        let answer = match self.publishing.recorder.get() {
            Some(recorder) => Either::Left(ready(recorder.keep(destination, message))),
            None => Either::Right(channel.submit(destination, message, self.timeout)),
        };
        answer.map(move |answer| Submitted { id, span, destination: partition, answer })
    }

    async fn finish(
        &self,
        Submitted { id, span, destination, answer }: Submitted,
    ) -> Result<(String, Option<Box<Message>>), SendError> {
        let mut answer = confirm_channel::receive(answer).await;
        if let (Err(failed), Some(destination)) = (&mut answer, destination) {
            let explain = self.publishing.counts.explain(&destination, failed.error.clone());
            failed.error = explain.boxed().await;
        }
        let failure = answer.as_ref().err().map(SendError::kind);
        self.publishing.meters().count(failure);
        failure.inspect(|kind| telemetry::record_error(&span, tracing::field::debug(kind)));
        answer.map(|reply| (id, reply))
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("destination", &self.destination).finish_non_exhaustive()
    }
}
