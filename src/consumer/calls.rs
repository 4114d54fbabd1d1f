//! A worker's running listener calls.

use std::{
    future::{pending, poll_fn},
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, SystemTime},
};

use futures::{StreamExt, stream::FuturesUnordered};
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
/// A busy worker looks at the age of one message in this time.
const SAMPLE_AGE: Duration = Duration::from_millis(10);

/// Dropping it aborts the calls.
pub(super) struct Calls {
    context: Arc<QueueContext>,
    next_sample: Instant,
    manual: bool,
    /// With one call at a time, the worker's own task runs it, which costs no spawn and no wake-up.
    inline: Option<ReusableBoxFuture<'static, (Call, Duration)>>,
    inline_running: bool,
    /// The latest inline call was a long one.
    owes_turn: bool,
    spawned: JoinSet<(Call, Duration)>,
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
            spawned: JoinSet::new(),
            returns: FuturesUnordered::new(),
        }
    }

    pub(super) fn start(&mut self, mut call: Call, now: Instant) {
        if self.manual {
            self.returns.push(call.batch[0].delivery.watch_return());
        }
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
            None => drop(self.spawned.spawn(running)),
        }
    }

    /// Waits for a call to end, or for its slot to be free before that.
    pub(super) async fn next(&mut self) -> Event {
        poll_fn(|cx| self.poll_next(cx)).await
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Event> {
        if let Some(inline) = self.inline.as_mut().filter(|_| self.inline_running) {
            let (call, took) = ready!(inline.poll(cx));
            (self.inline_running, self.owes_turn) = (false, took >= LONG_CALL);
            return Poll::Ready(Event::CallEnded { call, took, frees_slot: true });
        }
        while let Poll::Ready(Some(returned)) = self.returns.poll_next_unpin(cx) {
            if returned.is_ok() {
                return Poll::Ready(Event::SlotFreed);
            }
        }
        match ready!(self.spawned.poll_join_next(cx)) {
            Some(Ok((call, took))) => {
                let frees_slot = !self.manual || call.batch[0].delivery.unwatch_return();
                Poll::Ready(Event::CallEnded { call, took, frees_slot })
            }
            // Calls catch the user's panics, so this is one of ours. It costs the channel.
            Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            _ => Poll::Pending,
        }
    }

    /// Keeps a listener that never waits from starving the runtime's other tasks.
    pub(super) async fn cooperate(&mut self) {
        if std::mem::take(&mut self.owes_turn) {
            tokio::task::yield_now().await;
        } else {
            tokio::task::coop::consume_budget().await;
        }
    }
}
