//! The way from a received message to a decision: unpack, call, judge. It needs no broker, so the
//! `testing` module runs the same code.

use std::{panic::AssertUnwindSafe, pin::pin, sync::Arc, time::Duration};

use futures::future::{Either, poll_immediate, select};
use smallvec::{SmallVec, smallvec};
use tokio::task::coop::unconstrained;
use tracing::Instrument;

use super::{ContainerSettings, schedule::Key, settings::Shape};
use crate::{
    Error,
    amqp::Inbound,
    listener::{
        AckMode, Action, AwaitAck, BatchListener, Delivery, Failure, Fault, MessageListener,
        Middleware, Source, batch::Batcher, wrap,
    },
    message::{Destination, Message},
    retry::{Decision, DeliveryLimits, Progress, Situation, copy},
    telemetry,
    topology::Queue,
    util::sleep_if_some,
};

pub(crate) type KeyFn = Box<dyn Fn(&Delivery) -> Option<Key> + Send + Sync>;

pub(crate) enum Endpoint {
    Single(Arc<dyn MessageListener>),
    Batch(Arc<dyn BatchListener>),
}

/// How an attempt ended: perhaps with a reply, or with a fault. Every form of listener ends in
/// this.
pub(crate) type Outcome = Result<Option<Box<Message>>, Box<Fault>>;

/// One message on its way through the pipeline.
#[derive(Debug)]
pub(crate) struct Item {
    pub(crate) delivery: Delivery,
    pub(crate) key: Option<Key>,
    pub(crate) progress: Progress,
    /// Of the latest attempt. A fault before the first one means that there can be no call.
    pub(crate) outcome: Outcome,
    /// The message as it came, if the listener sees it decompressed.
    compressed: Option<Box<Message>>,
    fragment: bool,
}

impl Item {
    fn new(inbound: Box<Inbound>, source: &Arc<Source>, progress: Progress) -> Self {
        let delivery = Delivery::new(inbound, Arc::clone(source));
        Self { delivery, key: None, progress, outcome: Ok(None), compressed: None, fragment: false }
    }

    /// About how much memory it takes that the prefetch does not account for.
    pub(crate) fn unpacked_size(&self) -> usize {
        if !self.fragment && self.compressed.is_none() {
            return 0;
        }
        let properties = self.delivery.encode_properties().map_or(0, |bytes| bytes.len());
        size_of::<Self>() + size_of::<Message>() + properties + self.delivery.body().len()
    }

    /// The copy to park or delay.
    pub(crate) fn copy(&self, error: &str) -> Message {
        let (delivery, progress) = (&self.delivery, self.progress);
        let message = self.compressed.as_deref().unwrap_or(delivery.message()).clone();
        copy::of(
            message,
            &copy::Report {
                queue: delivery.queue(),
                origin: delivery.destination(),
                error,
                progress,
            },
        )
    }
}

pub(crate) struct Pipeline {
    pub(crate) settings: ContainerSettings,
    pub(crate) shape: Shape,
    /// The middleware, round the listener or the batcher.
    chain: Arc<dyn MessageListener>,
    batcher: Option<Batcher>,
    has_middleware: bool,
    key: Option<KeyFn>,
}

impl Pipeline {
    pub(crate) fn new(
        settings: ContainerSettings,
        endpoint: Endpoint,
        middleware: Vec<Box<dyn Middleware>>,
        key: Option<KeyFn>,
    ) -> Result<Self, Error> {
        let (listener, batcher): (Arc<dyn MessageListener>, _) = match endpoint {
            Endpoint::Single(listener) if settings.ack_mode == AckMode::Manual => {
                (Arc::new(AwaitAck(listener)), None)
            }
            Endpoint::Single(listener) => (listener, None),
            Endpoint::Batch(listener) => {
                (Arc::new(Batcher(Arc::clone(&listener))), Some(Batcher(listener)))
            }
        };
        let shape = Shape { batched: batcher.is_some(), keyed: key.is_some() };
        settings.check(shape)?;
        Ok(Self {
            settings,
            shape,
            has_middleware: !middleware.is_empty(),
            chain: wrap(listener, middleware),
            batcher,
            key,
        })
    }

    /// The deliveries in one call.
    pub(crate) fn call_size(&self) -> usize {
        self.settings.call_size(self.shape)
    }

    /// Whether calls must follow the queue's order, in all or for each key.
    pub(crate) fn is_ordered(&self) -> bool {
        self.shape.keyed || self.settings.in_flight == 1
    }

    /// Whether a delivery that waits for a retry holds up all the others.
    pub(crate) fn is_serial(&self) -> bool {
        self.is_ordered() && !self.shape.keyed
    }

    /// Makes an item of a message, without running user code or decoding its body.
    pub(crate) fn receive(mut inbound: Box<Inbound>, source: &Arc<Source>) -> Item {
        let Inbound { envelope, message, .. } = &mut *inbound;
        let unpacked = copy::unpack(message);
        let (progress, origin) = copy::resume(&message.headers, &source.queue).unwrap_or_default();
        if let Some(origin) = origin {
            envelope.destination = origin;
        }
        let mut item = Item::new(inbound, source, progress);
        item.outcome = unpacked.map(|()| None).map_err(|error| Box::new(Fault::permanent(error)));
        item
    }

    /// Decompresses a message, splits it if it is a Spring batch, and finds each item's key.
    pub(crate) fn unpack(
        &self,
        inbound: Box<Inbound>,
        source: &Arc<Source>,
    ) -> SmallVec<[Item; 1]> {
        let mut received = Self::receive(inbound, source);
        let part = |message| {
            Item::new(
                Box::new(Inbound::new(received.delivery.envelope().clone(), message)),
                source,
                received.progress,
            )
        };
        let parts = || {
            let inflated = received.delivery.inflated(self.settings.max_decompressed_size)?;
            let whole = inflated.as_ref().unwrap_or(received.delivery.message());
            Ok::<_, Error>(match (whole.fragments()?, inflated) {
                (Some(fragments), _) => fragments
                    .into_iter()
                    .map(|message| Item { fragment: true, ..part(message) })
                    .collect(),
                (None, Some(message)) => vec![Item {
                    compressed: Some(Box::new(received.delivery.message().clone())),
                    ..part(message)
                }],
                (None, None) => Vec::new(),
            })
        };
        let mut items: SmallVec<[Item; 1]> = match parts() {
            Ok(parts) if !parts.is_empty() && received.outcome.is_ok() => parts.into(),
            Ok(_) => smallvec![received],
            Err(error) => {
                received.outcome = Err(Box::new(Fault::permanent(error)));
                return smallvec![received];
            }
        };
        if let Some(key) = &self.key {
            for item in items.iter_mut().filter(|item| item.outcome.is_ok()) {
                match std::panic::catch_unwind(AssertUnwindSafe(|| key(&item.delivery))) {
                    Ok(key) => item.key = key,
                    Err(panic) => {
                        let text = format!(
                            "the key function {}",
                            Fault::from(Failure::panicked(panic)).text
                        );
                        item.outcome = Err(Box::new(Fault::permanent(text)));
                    }
                }
            }
        }
        items
    }

    /// Makes one attempt at one item, or at a batch, and leaves each one's outcome in it. It
    /// returns whatever user code does, as long as that yields.
    pub(crate) async fn call<T: AsMut<Item>>(&self, items: &mut [T]) {
        for item in items.iter_mut().map(T::as_mut) {
            item.delivery.begin_attempt(item.progress.attempts.saturating_add(1));
        }
        let count = items.len();
        let Item { delivery: first, progress, .. } = items[0].as_mut();
        let span = telemetry::process_span(
            first.queue(),
            first.destination(),
            first,
            progress.attempts.saturating_add(1),
        );
        let record = |item: &mut T, result: Result<(), Failure>| {
            let item = item.as_mut();
            let mut reply = item.delivery.end_attempt();
            reply.iter_mut().for_each(|reply| telemetry::inject(&span, &mut reply.headers));
            item.outcome = result.map(|()| reply).map_err(|failure| Box::new(Fault::from(failure)));
            item.outcome
                .as_ref()
                .err()
                .inspect(|fault| telemetry::record_error(&span, fault.action.name()));
        };
        let Some(batcher) = &self.batcher else {
            let first = &*first;
            let call = async { (*self.chain).on_message(first).await };
            let result = self
                .limited(std::slice::from_ref(first), call)
                .instrument(span.clone())
                .await
                .flatten();
            return record(&mut items[0], result);
        };

        telemetry::record_batch(&span, count);
        let batch: Vec<_> = items.iter_mut().map(|item| item.as_mut().delivery.clone()).collect();
        let call = async {
            if self.has_middleware {
                batcher.call_through(&*self.chain, &batch).await
            } else {
                batcher.call(&batch).await
            }
        };
        // Boxed, so that single calls do not pay for its size.
        let results = Box::pin(self.limited(&batch, call)).instrument(span.clone()).await;
        let results = results.unwrap_or_else(|failure| failure.for_each_of(count));
        items.iter_mut().zip(results).for_each(|(item, result)| record(item, result));
    }

    /// Aborts a call at its time limit, or when its channel has been gone for the stop timeout.
    async fn limited<T>(
        &self,
        deliveries: &[Delivery],
        call: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let ContainerSettings { call_timeout, stop_timeout, .. } = self.settings;

        let timed_out = || {
            let text = format!("the call timed out after {:?}", call_timeout.unwrap_or_default());
            if deliveries.iter().any(Delivery::is_excused) {
                Failure::unavailable(format!("{text}, waiting for the idempotency store"))
            } else {
                Failure::retry(text)
            }
        };
        // Dropping an aborted call runs user code too, so the catch goes round the whole.
        Failure::catching(async {
            let mut call = pin!(call);
            // A call that does not wait needs no timers.
            if let Some(result) = poll_immediate(&mut call).await {
                return Ok(result);
            }
            let abandoned = async {
                deliveries[0].source().lost.cancelled().await;
                tokio::time::sleep(stop_timeout).await;
            };
            let limits = Box::pin(async {
                tokio::select! {
                    () = sleep_if_some(call_timeout) => timed_out(),
                    () = abandoned => Failure::retry("the call was aborted, because its channel is gone"),
                }
            });
            // A busy call can use up the task's budget at every poll, and the limits must still
            // fire.
match select(call, unconstrained(limits)).await {
                Either::Left((result, _)) => Ok(result),
                Either::Right((failure, _)) => Err(failure),
            }
        })
        .await
    }

    pub(crate) async fn ready(&self) -> Result<(), Fault> {
        /// A check that hangs must not keep the worker from ever asking again.
        const LIMIT: Duration = Duration::from_secs(10);
        let answer =
            tokio::time::timeout(LIMIT, Failure::catching(async { self.chain.ready().await }))
                .await;
        answer.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(Fault::from)
    }

    /// Counts a failure of `item`, and says what to do about it.
    pub(crate) fn decide(&self, item: &mut Item, action: Action, queue: &Queue) -> Decision {
        let limits = DeliveryLimits::new(queue, self.settings.assumed_delivery_limit);
        let situation = Situation {
            queue,
            requeues_left: limits
                .park
                .saturating_sub(item.delivery.delivery_count().saturating_add(1)),
            keep_place: self.shape.keyed,
            fragment: item.fragment,
            acked: self.settings.ack_mode == AckMode::OnReceipt,
        };
        self.settings.retry.decide(action, &mut item.progress, &situation)
    }

    /// Finds where a reply goes, and ties it to its request as Spring AMQP does.
    pub(crate) fn address(
        &self,
        request: &Delivery,
        mut reply: Message,
    ) -> Result<(Destination, Message), Fault> {
        // The caller may be gone, and before RabbitMQ 4.2 a mandatory direct reply always comes
        // back.
        let asked = request.reply_to().map(Destination::allow_unroutable);
        let destination = asked
            .or_else(|| reply.destination.take().map(|own| *own))
            .or_else(|| self.settings.reply_to.clone());
        let destination = destination.ok_or_else(|| {
            Fault::permanent(
                "the listener replied, but neither the message nor the container has a `reply_to`",
            )
        })?;
        let correlation_id =
            request.correlation_id.as_ref().filter(|id| !id.as_str().trim().is_empty());
        reply.correlation_id = correlation_id.or(request.id.as_ref()).cloned();
        reply.stamp();
        destination
            .check()
            .and_then(|()| reply.encode_properties())
            .map_err(Fault::unsendable_reply)?;
        Ok((destination, reply))
    }
}

impl AsMut<Item> for Item {
    fn as_mut(&mut self) -> &mut Item {
        self
    }
}
