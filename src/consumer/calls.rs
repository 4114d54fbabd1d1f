//! A worker's running listener calls.

use std::{
    future::{pending, poll_fn},
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use smallvec::SmallVec;
use tokio::{sync::oneshot, task::JoinSet, time::Instant};
use tokio_util::sync::ReusableBoxFuture;

use super::{context::ContainerContext, unsettled::Task};
use crate::listener::AckMode;

/// The tasks of one call.
pub(crate) type Job = SmallVec<[Task; 1]>;

pub(crate) struct Called {
    pub(crate) job: Job,
    pub(crate) took: Duration,
}

/// Dropping it aborts the calls.
pub(crate) struct Calls {
    core: Arc<ContainerContext>,
    /// With one call at a time, the worker's own task runs it, which costs no spawn and no wake-up.
    inline: Option<ReusableBoxFuture<'static, Called>>,
    spawned: JoinSet<Called>,
    /// With manual acks, a slot is free once the listener has returned, while its call goes on.
    returns: FuturesUnordered<oneshot::Receiver<()>>,
    busy_slots: usize,
    tasks: usize,
}

impl Calls {
    pub(crate) fn new(core: &Arc<ContainerContext>) -> Self {
        let settings = &core.pipeline.settings;
        let inline = (settings.in_flight == 1 && settings.ack_mode != AckMode::Manual)
            .then(|| ReusableBoxFuture::new(pending()));
        Self {
            core: Arc::clone(core),
            inline,
            spawned: JoinSet::new(),
            returns: FuturesUnordered::new(),
            busy_slots: 0,
            tasks: 0,
        }
    }

    pub(crate) fn has_free_slot(&self) -> bool {
        self.busy_slots < self.core.pipeline.settings.in_flight
    }

    pub(crate) fn busy_slots(&self) -> usize {
        self.busy_slots
    }

    /// The tasks in calls.
    pub(crate) fn len(&self) -> usize {
        self.tasks
    }

    pub(crate) fn start(&mut self, mut job: Job, now: Instant) {
        self.busy_slots += 1;
        self.tasks += job.len();
        if self.is_manual() {
            self.returns.push(job[0].item.delivery.watch_return());
        }
        let core = Arc::clone(&self.core);
        let call = async move {
            core.pipeline.call(&mut job).await;
            Called { job, took: now.elapsed() }
        };
        match &mut self.inline {
            Some(inline) => inline.set(call),
            None => drop(self.spawned.spawn(call)),
        }
    }

    /// Waits for a call to end, or gives `None` when a slot is free before that.
    pub(crate) async fn next(&mut self) -> Option<Called> {
        let called = poll_fn(|cx| match &mut self.inline {
            Some(inline) if self.tasks > 0 => inline.poll(cx).map(Some),
            _ => {
                while let Poll::Ready(Some(returned)) = self.returns.poll_next_unpin(cx) {
                    if returned.is_ok() {
                        return Poll::Ready(None);
                    }
                }
                match ready!(self.spawned.poll_join_next(cx)) {
                    Some(Ok(called)) => Poll::Ready(Some(called)),
                    // Calls catch the user's panics, so this is one of ours. It costs the channel.
                    Some(Err(error)) if error.is_panic() => {
                        std::panic::resume_unwind(error.into_panic())
                    }
                    _ => Poll::Pending,
                }
            }
        })
        .await;
        let freed_before =
            |called: &Called| self.is_manual() && !called.job[0].item.delivery.unwatch_return();
        self.busy_slots -= usize::from(!called.as_ref().is_some_and(freed_before));
        self.tasks -= called.as_ref().map_or(0, |called| called.job.len());
        called
    }

    pub(crate) fn is_inline(&self) -> bool {
        self.inline.is_some()
    }

    fn is_manual(&self) -> bool {
        self.core.pipeline.settings.ack_mode == AckMode::Manual
    }
}
