//! A worker's running listener calls.

use std::{
    future::{pending, poll_fn},
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, SystemTime},
};

use futures::{
    StreamExt,
    future::{BoxFuture, poll_immediate},
    stream::FuturesUnordered,
};
use tokio::{sync::oneshot, task::JoinSet, time::Instant};
use tokio_util::sync::ReusableBoxFuture;

use super::QueueContext;
use crate::{
    listener::AckMode,
    protocol::{Call, Event},
    util::lock,
};

/// After a call that kept the thread this long, the runtime's other tasks get a turn.
const LONG_CALL: Duration = Duration::from_millis(1);
/// This many calls that end at once can follow each other before anything else is looked at.
const STREAK: u8 = 16;
/// A busy worker looks at the age of one message in this time.
const SAMPLE_AGE: Duration = Duration::from_millis(10);

/// A call, and how long it took.
type Ended = (Call, Duration);

/// Dropping it aborts the calls.
pub(super) struct Calls {
    context: Arc<QueueContext>,
    next_sample: Instant,
    manual: bool,
    /// With one call at a time, the worker's own task runs it, which costs no spawn and no wake-up.
    inline: Option<ReusableBoxFuture<'static, Ended>>,
    inline_running: bool,
    /// The latest inline call was a long one.
    owes_turn: bool,
    streak: u8,
    /// With manual acks and one slot, a call is spawned only if its first poll does not end it.
    unpolled: Option<(BoxFuture<'static, Ended>, Option<oneshot::Receiver<()>>)>,
    spawned: JoinSet<Ended>,
    /// With manual acks, a slot is free once the listener has returned, while its call goes on.
    returns: FuturesUnordered<oneshot::Receiver<()>>,
}

impl Calls {
    pub(super) fn new(context: &Arc<QueueContext>) -> Self {
        let container = &context.container;
        let manual = container.rules.ack_mode == AckMode::Manual;
        let inline = container.rules.in_flight == 1 && !manual;
        Self {
            context: Arc::clone(context),
            next_sample: Instant::now(),
            manual,
            inline: inline.then(|| ReusableBoxFuture::new(pending())),
            inline_running: false,
            owes_turn: false,
            streak: 0,
            unpolled: None,
            spawned: JoinSet::new(),
            returns: FuturesUnordered::new(),
        }
    }

    pub(super) fn start(&mut self, mut call: Call, now: Instant) {
        let returned = self.manual.then(|| call.batch[0].delivery.watch_return());
        if now >= self.next_sample {
            self.next_sample = now + SAMPLE_AGE;
            if let Some(age) = call.batch[0].delivery.age(SystemTime::now()) {
                self.context.meters.message_age.record(age);
                *lock(&self.context.message_age) = Some((now, age));
            }
        }
        let container = Arc::clone(&self.context.container);
        let running = async move {
            container.pipeline.call(&mut call.batch).await;
            (call, now.elapsed())
        };
        match &mut self.inline {
            Some(inline) => {
                inline.set(running);
                self.inline_running = true;
            }
            None if self.context.container.rules.in_flight == 1 => {
                self.unpolled = Some((Box::pin(running), returned));
            }
            None => self.spawn(running, returned),
        }
    }

    fn spawn(
        &mut self,
        call: impl Future<Output = Ended> + Send + 'static,
        returned: Option<oneshot::Receiver<()>>,
    ) {
        self.returns.extend(returned);
        self.spawned.spawn(call);
    }

    /// As [`next`](Self::next), but it does not wait, and now and then it does not look.
    pub(super) async fn next_if_quick(&mut self) -> Option<Event> {
        self.streak += 1;
        if self.streak >= STREAK {
            self.streak = 0;
            return None;
        }
        poll_immediate(poll_fn(|cx| self.poll_next(cx))).await
    }

    /// Waits for a call to end, or for its slot to be free before that.
    pub(super) async fn next(&mut self) -> Event {
        poll_fn(|cx| self.poll_next(cx)).await
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Event> {
        if let Some(inline) = self.inline.as_mut().filter(|_| self.inline_running) {
            let (call, took) = ready!(inline.poll(cx));
            (self.inline_running, self.owes_turn) = (false, took >= LONG_CALL);
            return Poll::Ready(self.ended(call, took));
        }
        if let Some((mut first, returned)) = self.unpolled.take() {
            match first.as_mut().poll(cx) {
                Poll::Ready((call, took)) => {
                    self.owes_turn = took >= LONG_CALL;
                    return Poll::Ready(self.ended(call, took));
                }
                Poll::Pending => self.spawn(first, returned),
            }
        }
        while let Poll::Ready(Some(returned)) = self.returns.poll_next_unpin(cx) {
            if returned.is_ok() {
                return Poll::Ready(Event::SlotFreed);
            }
        }
        match ready!(self.spawned.poll_join_next(cx)) {
            Some(Ok((call, took))) => Poll::Ready(self.ended(call, took)),
            // Calls catch the user's panics, so this is one of ours. It costs the channel.
            Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            _ => Poll::Pending,
        }
    }

    fn ended(&self, call: Call, took: Duration) -> Event {
        let frees_slot = !self.manual || call.batch[0].delivery.unwatch_return();
        Event::CallEnded { call, took, frees_slot }
    }

    /// Keeps a listener that never waits from starving the runtime's other tasks.
    pub(super) async fn cooperate(&mut self) {
        if std::mem::take(&mut self.owes_turn) {
            self.streak = STREAK;
            tokio::task::yield_now().await;
        } else {
            tokio::task::coop::consume_budget().await;
        }
    }
}
