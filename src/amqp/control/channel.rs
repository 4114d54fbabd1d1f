//! One AMQP channel. Nothing is written for it once it has ended, so a delivery tag cannot reach a
//! later channel with the same number.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use lapin::{
    options::{BasicCancelOptions, BasicConsumeOptions, BasicQosOptions, ConfirmSelectOptions},
    types::{FieldTable, ShortString},
};

use super::{connection::call, slots::Slot};
use crate::{
    Error, ErrorKind,
    amqp::{
        Budget, Frames, Inbound, Inbox,
        wire::socket::{Liveness, Socket},
    },
    error::ensure,
    message::Text,
    topology::check_name,
    util::lock,
};

/// Dropping it closes the channel, without waiting for the broker.
pub(crate) struct Channel {
    pub(super) lapin: lapin::Channel,
    pub(super) socket: Arc<Socket>,
    pub(super) liveness: Arc<Liveness>,
    pub(super) budget: Arc<OnceLock<Budget>>,
    pub(super) frame_max: usize,
    pub(super) call_limit: Duration,
    /// lapin cancels a consumer whose handle is dropped. Their deliveries come through the inbox.
    pub(super) consumers: Mutex<Vec<lapin::Consumer>>,
    pub(super) _slot: Slot,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ConsumeOptions<'a> {
    pub(crate) queue: &'a str,
    /// The consumer's tag is this, a dash and its number.
    pub(crate) tag: &'a str,
    pub(crate) number: u32,
    /// `None` consumes without acks.
    pub(crate) prefetch: Option<u16>,
    pub(crate) exclusive: bool,
    pub(crate) priority: i32,
    /// How many milliseconds a delivery may stay unacked, in place of the queue's own limit. It is
    /// sent only if `quorum` is set.
    pub(crate) timeout: Option<u32>,
    /// The queue is known to be a quorum queue.
    pub(crate) quorum: bool,
}

impl Channel {
    /// Fails with the cause if the channel has ended.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.liveness.check()
    }

    /// Charges later deliveries to `budget`, and spills the bodies that would take it past half.
    /// A channel keeps the first budget that it is given.
    pub(crate) fn limit_bytes(&self, budget: &Budget) {
        self.budget.get_or_init(|| budget.clone());
    }

    /// Major and minor.
    pub(crate) fn broker_version(&self) -> (u32, u32) {
        self.socket.version.get().copied().unwrap_or_default()
    }

    pub(crate) fn frame_max(&self) -> usize {
        self.frame_max
    }

    /// Why the broker is not reading from this channel's connection, if it is not.
    pub(crate) fn blocked(&self) -> Option<String> {
        self.socket.blocked()
    }

    /// Why it may not have two consumers at once, if the broker is known to forbid that.
    pub(crate) fn single_consumer(&self) -> Option<Error> {
        lock(&self.socket.ceilings).single_consumer.clone()
    }

    pub(crate) fn has_consumer(&self) -> bool {
        !lock(&self.consumers).is_empty()
    }

    /// Whether bytes are waiting for the socket to take them.
    pub(crate) fn is_backlogged(&self) -> bool {
        self.socket.write_buffer.is_backlogged()
    }

    /// Resolves when the socket has taken the bytes that are waiting.
    pub(crate) async fn drained(&self) {
        self.socket.write_buffer.drained().await;
    }

    /// Writes frames in one go, unless the channel has ended.
    pub(crate) fn write(&self, frames: impl FnOnce(&mut Frames<'_>)) {
        self.socket.write_buffer.write(|out| {
            // Checked under the lock that a close and a close-ok also need.
            if self.liveness.check().is_ok() {
                frames(&mut Frames { out, channel: self.lapin.id(), frame_max: self.frame_max });
            }
        });
    }

    pub(crate) async fn select_confirms(&self) -> Result<(), Error> {
        self.call(self.lapin.confirm_select(ConfirmSelectOptions::default())).await
    }

    /// Sets the prefetch of later consumers. The answer also shows that the broker has seen
    /// everything written before.
    pub(crate) async fn qos(&self, prefetch: u16) -> Result<(), Error> {
        self.call(self.lapin.basic_qos(prefetch, BasicQosOptions::default())).await
    }

    pub(crate) async fn consume(&self, options: ConsumeOptions<'_>) -> Result<(), Error> {
        let mut arguments = FieldTable::default();
        if let Some(prefetch) = options.prefetch {
            self.qos(prefetch).await?;
            // Sent even when it is 0, because streams refuse it, and so are never consumed.
            arguments.insert("x-priority".into(), options.priority.into());
        }
        // Before 4.3 the argument does nothing, and from then on a classic queue refuses it.
        let heeded = options.quorum && self.broker_version() >= (4, 3);
        if let Some(timeout) = options.timeout.filter(|_| heeded) {
            arguments.insert("x-consumer-timeout".into(), i64::from(timeout).into());
        }
        let flags = BasicConsumeOptions {
            exclusive: options.exclusive,
            no_ack: options.prefetch.is_none(),
            ..Default::default()
        };
        let (queue, tag) =
            (short("queue name", options.queue)?, consumer_tag(options.tag, options.number)?);
        let consumer = self.call(self.lapin.basic_consume(queue, tag, flags, arguments)).await?;
        lock(&self.consumers).push(consumer);
        Ok(())
    }

    /// Fetches one message, which needs an ack. Other events stay in the inbox, in their order.
    ///
    /// Giving up, at the deadline or by dropping the future, ends the channel: a late answer would
    /// be a message that nobody settles.
    pub(crate) async fn get(
        &self,
        inbox: &mut Inbox,
        queue: &str,
    ) -> Result<Option<Box<Inbound>>, Error> {
        check_name("queue name", queue)?;
        let mut asking = Asking(Some(self));
        self.write(|frames| frames.get(queue));
        let got = self.call(inbox.got().map(Ok)).await?;
        asking.0 = None;
        Ok(got)
    }

    /// Cancels a consumer. What it was given stays ours to settle.
    pub(crate) async fn cancel(&self, tag: &str, number: u32) -> Result<(), Error> {
        let tag = consumer_tag(tag, number)?;
        self.call(self.lapin.basic_cancel(tag.clone(), BasicCancelOptions::default())).await?;
        lock(&self.consumers).retain(|consumer| consumer.tag() != tag);
        Ok(())
    }

    /// Acks get no answer, so a completed close is the only proof that they arrived.
    pub(crate) async fn close(&self) -> Result<(), Error> {
        self.check()?;
        self.end();
        call(&self.socket.liveness, self.call_limit, self.lapin.close(200, "closing".into())).await
    }

    pub(super) fn call<'a, T: Send + 'a>(
        &'a self,
        rpc: impl Future<Output = lapin::Result<T>> + Send + 'a,
    ) -> BoxFuture<'a, Result<T, Error>> {
        // Only a send can have an unknown outcome.
        let known = |error: Error| {
            if error.kind() == ErrorKind::Unknown {
                error.with_kind(ErrorKind::Connection)
            } else {
                error
            }
        };
        call(&self.liveness, self.call_limit, rpc).map_err(known).boxed()
    }

    /// Closes the channel without waiting for the broker.
    fn abandon(&self) {
        self.end();
        // The first poll queues the frame. lapin's own close on drop would wait for a consumer
        // whose `basic.consume` we gave up on.
        let _ = self.lapin.close(200, "closing".into()).now_or_never();
    }

    fn end(&self) {
        self.liveness.end(Error::new(ErrorKind::Connection, "the channel was closed"));
        self.socket.unregister(self.lapin.id(), &self.liveness);
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.abandon();
    }
}

/// Ends the channel, if it still has one when it is dropped.
struct Asking<'a>(Option<&'a Channel>);

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        if let Some(channel) = self.0 {
            channel.abandon();
        }
    }
}

/// A quorum queue on RabbitMQ 3.13 returns what a channel's consumers held in the order of their
/// tags, as text.
fn consumer_tag(prefix: &str, number: u32) -> Result<ShortString, Error> {
    short("consumer tag", &format!("{prefix}-{number:04}"))
}

/// lapin panics over a long name.
pub(super) fn short(what: &str, text: &str) -> Result<ShortString, Error> {
    Text::from(text).check(what)?;
    ensure!(!text.contains('\0'), InvalidInput, "the {what} {text:?} has a NUL");
    Ok(text.into())
}
