//! A message, and the context of the call that handles it.

use std::{
    borrow::Borrow,
    fmt,
    ops::Deref,
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{Failure, Threads, batch::Seat};
use crate::{
    amqp::{Envelope, Inbound},
    message::{DELIVERY_COUNT, Destination, Message},
    publisher::Publisher,
    util::lock,
};

/// What the deliveries of one channel share.
pub(crate) struct Source {
    pub(crate) queue: String,
    /// The container is stopping, or the channel is gone.
    pub(crate) cancelled: CancellationToken,
    /// The channel is gone.
    pub(crate) lost: CancellationToken,
    pub(crate) manual_ack: bool,
    /// To prove that a user's future is `Send`, the compiler would otherwise walk a whole connection,
    /// which takes it past its recursion limit.
    pub(crate) publisher: Box<dyn Borrow<Publisher> + Send + Sync>,
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.queue).finish()
    }
}

/// What passes between the container and the listener during one attempt.
#[derive(Default)]
pub(super) struct Call {
    attempt: u32,
    reply: Option<Box<Message>>,
    /// The call is waiting for something that the message is not to blame for.
    excused: bool,
    /// The outcome that an ack handle will give.
    pub(super) manual: Option<oneshot::Receiver<Result<(), Failure>>>,
    /// Set once a `blocking` function has been called.
    pub(super) threads: Option<Threads>,
    pub(super) seat: Option<Seat>,
    /// Told when the listener has returned, and only its ack handle is still out.
    pub(super) returned: Option<oneshot::Sender<()>>,
}

/// A received [`Message`], which it dereferences to, and the context of its call. It is cheap to
/// clone.
#[derive(Clone)]
pub struct Delivery {
    inner: Arc<Inner>,
    /// Set by middleware, in place of the message that came.
    replaced: Option<Arc<Message>>,
}

struct Inner {
    inbound: Box<Inbound>,
    source: Arc<Source>,
    call: Mutex<Call>,
}

impl Delivery {
    pub(crate) fn new(inbound: Box<Inbound>, source: Arc<Source>) -> Self {
        Self { inner: Arc::new(Inner { inbound, source, call: Mutex::default() }), replaced: None }
    }

    /// The message. A compressed body has been decompressed.
    pub fn message(&self) -> &Message {
        self.replaced.as_deref().unwrap_or(&self.inner.inbound.message)
    }

    /// This delivery with another message in it, for middleware that decrypts or upgrades bodies.
    /// If it fails, the message is parked as it came.
    #[must_use]
    pub fn with_message(&self, message: Message) -> Self {
        Self { inner: Arc::clone(&self.inner), replaced: Some(Arc::new(message)) }
    }

    /// The queue that it came from.
    pub fn queue(&self) -> &str {
        &self.inner.source.queue
    }

    /// Where its sender sent it, also after a delayed retry or a replay.
    pub fn destination(&self) -> &Destination {
        &self.inner.inbound.envelope.destination
    }

    /// The routing key that its sender gave it.
    pub fn routing_key(&self) -> &str {
        self.destination().routing_key()
    }

    /// Whether the broker has delivered it before, to any consumer. No listener need have seen it.
    pub fn redelivered(&self) -> bool {
        self.inner.inbound.envelope.redelivered
    }

    /// How often a quorum queue has had it returned. A classic queue does not count, so there it is
    /// 0.
    pub fn delivery_count(&self) -> u32 {
        delivery_count(&self.inner.inbound.envelope, &self.inner.inbound.message)
    }

    /// Which attempt this is, from 1. Delayed retries carry the count on; a redelivery starts again
    /// from the count in the message.
    pub fn attempt(&self) -> u32 {
        self.call().attempt
    }

    /// Whether the container is stopping or pausing, or the delivery's channel is gone. The call
    /// then has the [stop timeout](crate::ContainerSettings::stop_timeout) left before it is
    /// aborted. For a [`blocking`](crate::blocking) function, which cannot be aborted, it is also
    /// true once the call has timed out.
    pub fn is_cancelled(&self) -> bool {
        self.inner.source.cancelled.is_cancelled()
            || self.call().threads.as_ref().is_some_and(Threads::is_cancelled)
    }

    /// Resolves when [`is_cancelled`](Self::is_cancelled) becomes true. A call that then returns an
    /// error which would be retried leaves its message in the queue.
    pub async fn cancelled(&self) {
        let (stopping, threads) = (self.inner.source.cancelled.cancelled(), self.running_threads());
        match threads {
            Some(threads) => tokio::select! { () = stopping => {}, () = threads.cancelled() => {} },
            None => stopping.await,
        }
    }

    /// A publisher of the container's broker. A [`Handler`](crate::Handler) can take one as an
    /// argument. What it has sent stays sent if the call then fails, and a retry sends it again.
    pub fn publisher(&self) -> &Publisher {
        (*self.inner.source.publisher).borrow()
    }

    /// Sets the reply. If the call succeeds, it is sent to the message's `reply_to`, or else to the
    /// container's, before the ack. A [`Handler`](crate::Handler) just returns it.
    pub fn reply(&self, reply: Message) {
        self.call().reply = Some(Box::new(reply));
    }

    /// Takes the reply that is set, so that middleware can read or change it.
    pub fn take_reply(&self) -> Option<Message> {
        self.call().reply.take().map(|reply| *reply)
    }

    /// Awaits `wait`. If the call's time runs out meanwhile, that is an outage and uses up no
    /// retry.
    pub(crate) async fn excused<T>(&self, wait: impl Future<Output = T>) -> T {
        self.call().excused = true;
        let output = wait.await;
        self.call().excused = false;
        output
    }

    pub(crate) fn is_excused(&self) -> bool {
        self.call().excused
    }

    /// The threads of this attempt's `blocking` functions, unless they have all ended.
    pub(crate) fn running_threads(&self) -> Option<Threads> {
        self.call().threads.clone().filter(Threads::are_running)
    }

    pub(crate) fn begin_attempt(&self, attempt: u32) {
        let mut call = self.call();
        (call.attempt, call.excused) = (attempt, false);
    }

    /// Clears what the attempt left, and returns its reply.
    pub(crate) fn end_attempt(&self) -> Option<Box<Message>> {
        let mut call = self.call();
        call.threads = None;
        let left = (call.manual.take(), call.seat.take(), call.reply.take());
        // An unread outcome holds the user's error, which must not be dropped under the lock.
        drop(call);
        left.2
    }

    /// Resolves if the listener returns while its ack handle is still out.
    pub(crate) fn watch_return(&self) -> oneshot::Receiver<()> {
        let (returned, watch) = oneshot::channel();
        self.call().returned = Some(returned);
        watch
    }

    /// Returns whether the watch had not resolved.
    pub(crate) fn unwatch_return(&self) -> bool {
        self.call().returned.take().is_some()
    }

    pub(crate) fn envelope(&self) -> &Envelope {
        &self.inner.inbound.envelope
    }

    /// Only for a worker that has not yet shared the delivery with anyone.
    pub(crate) fn inbound_mut(&mut self) -> &mut Inbound {
        &mut Arc::get_mut(&mut self.inner).expect("no listener has seen the delivery").inbound
    }

    pub(crate) fn source(&self) -> &Arc<Source> {
        &self.inner.source
    }

    pub(super) fn call(&self) -> MutexGuard<'_, Call> {
        lock(&self.inner.call)
    }
}

/// On a first delivery, the header can only be left over from another queue.
pub(crate) fn delivery_count(envelope: &Envelope, message: &Message) -> u32 {
    if envelope.redelivered { message.headers.get_int(DELIVERY_COUNT).unwrap_or(0) } else { 0 }
}

impl Deref for Delivery {
    type Target = Message;

    fn deref(&self) -> &Message {
        self.message()
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("queue", &self.queue())
            .field("routing_key", &self.routing_key())
            .field("redelivered", &self.redelivered())
            .field("message", self.message())
            .finish_non_exhaustive()
    }
}
