//! One channel, its subscription, and the bounded buffer that the subscription fills.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::QueueContext;
use crate::{
    Error, ErrorKind,
    amqp::{Channel, ChannelEvent, ConsumeOptions, Inbound, Inbox, Spilled},
    listener::{AckMode, Source, delivery_count},
    protocol::{Census, ChannelFacts, Event, Reply, Request, Settlement},
    topology::QueueFacts,
};

/// What a close gives the broker to pass a burst of acks on to the queue.
const LINGER: Duration = Duration::from_millis(100);
/// A queue that gives a new consumer none of its backlog in this time has a single active one.
const PROBE: Duration = Duration::from_secs(1);

type Pending = Option<BoxFuture<'static, Result<Event, Error>>>;

/// Wraps one channel, calls `basic.consume` on it, and keeps the deliveries in a buffer that the
/// prefetch and the byte budget bound. It lives as long as the channel, so a delivery tag cannot
/// reach another one.
pub(super) struct BlockingQueueConsumer {
    context: Arc<QueueContext>,
    channel: Arc<Channel>,
    queue: QueueFacts,
    source: Arc<Source>,
    buffer: Inbox,
    /// Taken from the buffer by `wait`, for `next_message`.
    early: Option<ChannelEvent>,
    request: Pending,
    load: Pending,
    /// Why a request or a load failed.
    failure: Option<Error>,
    announced: bool,
    cancelled: bool,
    closing: bool,
    pub(super) opened: Instant,
}

impl BlockingQueueConsumer {
    /// Declares what the queue needs, and opens a channel with room for `capacity` deliveries.
    pub(super) async fn open(
        context: Arc<QueueContext>,
        cancelled: &CancellationToken,
        capacity: usize,
    ) -> Result<Self, Error> {
        let mut queue = context.declare().await?;
        let (mut channel, mut buffer) = context.link.channel(capacity).await?;
        let mut early = None;
        if queue.quorum && queue.single_active.is_none() {
            // This user may not ask for the arguments, but a single active consumer rules out a get.
            let got = channel.get(&mut buffer, context.queue.name()).await;
            let single_active = matches!(&got, Err(error) if error.kind() == ErrorKind::InUse);
            let got =
                if single_active { None } else { got.map_err(|e| context.cannot_consume(e))? };
            let discard = single_active || got.as_ref().is_some_and(|got| context.must_return(got));
            if discard {
                let _ = channel.close().await;
                (channel, buffer) = context.link.channel(capacity).await?;
            } else {
                early = got.map(ChannelEvent::Delivered);
            }
            queue.single_active = Some(single_active);
            context.remember(queue);
            context.check_type(queue)?;
        }
        if let Some(limit) = channel.single_consumer() {
            context.log.slowed(&format!(
                "the prefetch is constant, and buffered messages are not given back: {limit}"
            ));
        }
        channel.limit_bytes(&context.container.budget);
        let source = Arc::new(Source {
            queue: context.queue.name().to_owned(),
            cancelled: if context.container.consumer.finish_buffered {
                CancellationToken::new()
            } else {
                cancelled.child_token()
            },
            lost: CancellationToken::new(),
            manual_ack: context.container.rules.ack_mode == AckMode::Manual,
            publisher: Box::new(context.container.broker.publisher()),
        });
        Ok(Self {
            context,
            channel: Arc::new(channel),
            queue,
            source,
            buffer,
            early,
            request: None,
            load: None,
            failure: None,
            announced: false,
            cancelled: false,
            closing: false,
            opened: Instant::now(),
        })
    }

    /// Gives them once.
    pub(super) fn take_facts(&mut self) -> Option<ChannelFacts> {
        (!std::mem::replace(&mut self.announced, true)).then(|| {
            // Replacing a consumer takes two at once, and a single active one is never replaced.
            let kept = self.channel.single_consumer().map(|_| true);
            ChannelFacts {
                source: Arc::clone(&self.source),
                queue: QueueFacts {
                    single_active: kept.or(self.queue.single_active),
                    ..self.queue
                },
                version: self.channel.broker_version(),
            }
        })
    }

    /// The next delivery in the buffer. It fails if the subscription is gone, and then nothing that
    /// came on this channel may reach the listener.
    pub(super) fn next_message(&mut self) -> Result<Option<Box<Inbound>>, Error> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        if self.closing {
            return Ok(None);
        }
        loop {
            match self.early.take().or_else(|| self.buffer.try_next()) {
                Some(ChannelEvent::Delivered(inbound)) => return Ok(Some(inbound)),
                Some(ChannelEvent::Cancelled) => {
                    self.cancelled = true;
                    let causes = "its queue was deleted, its node is down, or it timed out";
                    let text = format_args!("the broker cancelled the consumer: {causes}");
                    return Err(Error::new(ErrorKind::NotFound, text));
                }
                Some(_) => {}
                None => return self.channel.check().map(|()| None),
            }
        }
    }

    /// Waits for the answer to a request or a load, or gives `None` when
    /// [`next_message`](Self::next_message) has something.
    pub(super) async fn wait(&mut self) -> Option<Event> {
        poll_fn(|cx| {
            for pending in [&mut self.request, &mut self.load] {
                if let Some(Poll::Ready(answer)) = pending.as_mut().map(|it| it.poll_unpin(cx)) {
                    *pending = None;
                    return Poll::Ready(answer.map_err(|error| self.failure = Some(error)).ok());
                }
            }
            if self.closing {
                return Poll::Pending;
            }
            self.buffer.poll_next(cx).map(|event| self.early = event).map(|()| None)
        })
        .await
    }

    pub(super) fn settle(&self, settlements: &[(u64, Settlement, bool)]) {
        self.channel.write(|frames| {
            for &(tag, settlement, multiple) in settlements {
                match settlement {
                    Settlement::Ack => frames.ack(tag, multiple),
                    Settlement::Reject => frames.reject(tag, false),
                    Settlement::Requeue => frames.reject(tag, true),
                    Settlement::HandBack => frames.hand_back(tag),
                }
            }
        });
    }

    pub(super) fn request(&mut self, request: Request) {
        self.closing = matches!(request, Request::Close { .. });
        let (context, channel) = (Arc::clone(&self.context), Arc::clone(&self.channel));
        let queue = self.queue;
        let answer = async move { ask(&context, &channel, queue, request).await };
        self.request = Some(answer.map(|reply| reply.map(Event::Replied)).boxed());
    }

    pub(super) fn load(&mut self, body: Spilled) {
        self.load = Some(body.read().map(|body| body.map(Event::Loaded)).boxed());
    }

    /// Up to RabbitMQ 4.2 the consumer timeout closes the channel, and from 4.3 on it cancels.
    pub(super) fn may_have_timed_out(&self, cause: &Error) -> bool {
        (self.cancelled && self.queue.quorum)
            || cause.to_string().contains("timed out. Timeout value")
    }
}

impl Drop for BlockingQueueConsumer {
    fn drop(&mut self) {
        self.source.lost.cancel();
        self.source.cancelled.cancel();
    }
}

async fn ask(
    context: &QueueContext,
    channel: &Channel,
    facts: QueueFacts,
    request: Request,
) -> Result<Reply, Error> {
    let (container, queue) = (&context.container, context.queue.name());
    let tag = &container.consumer.tag;
    match request {
        // It would only wait, at a stop, for the queue to take in the last acks.
        Request::Consume { .. }
            if channel.has_consumer() && channel.single_consumer().is_some() =>
        {
            sleep(LINGER).await;
        }
        Request::Consume { consumer, prefetch } => {
            // From RabbitMQ 4.3 on, the timeout returns only some of what the active consumer holds,
            // and starts its standby.
            let in_order = container.rules.is_ordered() && facts.single_active == Some(true);
            let options = ConsumeOptions {
                queue,
                tag,
                number: consumer,
                prefetch: Some(prefetch),
                exclusive: container.rules.exclusive,
                priority: container.consumer.priority,
                timeout: in_order.then_some(i32::MAX as u32),
                quorum: facts.quorum,
            };
            channel.consume(options).await.map_err(|error| context.cannot_consume(error))?;
        }
        Request::Cancel { consumer } => channel.cancel(tag, consumer).await?,
        Request::Census => return Ok(Reply::Census(census(context, facts).await)),
        Request::Close { linger } => {
            if linger {
                sleep(LINGER).await;
            }
            // The answer shows that the channel has taken in the last acks.
            channel.qos(1).await?;
            channel.close().await?;
        }
    }
    Ok(Reply::Done)
}

/// Asks on a channel of its own, which a refusal would close.
async fn census(context: &QueueContext, facts: QueueFacts) -> Option<Census> {
    let queue = context.queue.name();
    let (channel, mut inbox) = context.link.channel(8).await.ok()?;
    let (ready, consumers) = channel.inspect_queue(queue).await.ok()?;
    let mut single_active = facts.single_active;
    // Taking a message from a sole ordered consumer would let the next one overtake it.
    if single_active.is_none()
        && ready > 0
        && (consumers > 1 || !context.container.rules.is_ordered())
    {
        let tag = &context.container.consumer.tag;
        let options = ConsumeOptions { queue, tag, prefetch: Some(1), ..Default::default() };
        channel.consume(options).await.ok()?;
        single_active = match timeout(PROBE, inbox.next()).await {
            Ok(Ok(ChannelEvent::Delivered(_))) => Some(false),
            Err(_) if channel.inspect_queue(queue).await.ok()?.0 > 0 => Some(true),
            _ => None,
        };
    }
    Some(Census { ready, consumers, single_active })
}

impl QueueContext {
    /// A closed channel returns what it got behind what its consumers had. So an ordered worker
    /// puts that message back and gathers it again, unless it can spare no return.
    fn must_return(&self, got: &Inbound) -> bool {
        let rules = &self.container.rules;
        rules.is_ordered()
            && delivery_count(&got.envelope, &got.message) + 1 < rules.assumed_delivery_limit / 2
    }
}
