//! A worker: it subscribes, calls the listener, settles, and subscribes again after any fault.

mod dispatch;
mod resize;
mod settle;
mod wind_down;

use std::{
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::CancellationToken;

use self::wind_down::Course;
use super::{
    blocking_queue_consumer::BlockingQueueConsumer,
    calls::Calls,
    context::QueueContext,
    disposition::{Ending, Runner},
    prefetch::Window,
    schedule::Schedule,
    status::{Phase, Status},
    unsettled::{Task, Unpacked},
};
use crate::{Error, ErrorKind, util::Backoff};

/// A subscription that lasted this long was a success, and the backoff starts again.
const STABLE: Duration = Duration::from_secs(1);

/// Owns one [`BlockingQueueConsumer`] at a time. What is here outlives a channel, so the limit on
/// calls and the order of keys hold across a reconnect.
pub(crate) struct AsyncProcessingConsumer {
    feed: Arc<QueueContext>,
    status: Arc<Status>,
    /// Asks the worker to finish what it has begun, and end.
    retiring: CancellationToken,
    course: Course,
    window: Window,
    schedule: Schedule<Task>,
    unpacked: Unpacked,
    calls: Calls,
    errands: FuturesUnordered<BoxFuture<'static, (Task, Ending)>>,
    runner: Arc<Runner>,
}

impl AsyncProcessingConsumer {
    pub(crate) fn new(status: Arc<Status>, retiring: CancellationToken) -> Self {
        let feed = Arc::clone(&status.feed);
        let pipeline = &feed.core.pipeline;
        Self {
            course: Course::Running,
            window: Window::new(&pipeline.settings, pipeline.shape),
            schedule: Schedule::new(pipeline.is_serial()),
            unpacked: Unpacked::default(),
            calls: Calls::new(&feed.core),
            errands: FuturesUnordered::new(),
            runner: Arc::new(Runner { status: Arc::clone(&status), retiring: retiring.clone() }),
            feed,
            status,
            retiring,
        }
    }

    pub(crate) async fn run(mut self) {
        let mut backoff = Backoff::default();
        loop {
            let start = BlockingQueueConsumer::start(
                Arc::clone(&self.feed),
                self.status.cancelled.clone(),
                self.window.first(),
                self.window.most(),
            );
            let error = match self.meanwhile(start).await {
                None => break,
                Some(Err(error)) => error,
                Some(Ok(mut consumer)) => {
                    self.status.unconfirmed.store(true, Relaxed);
                    self.status.enter(Phase::Consuming);
                    let began = Instant::now();
                    let Err(error) = self.main_loop(&mut consumer).await else {
                        return self.status.unconfirmed.store(false, Relaxed);
                    };
                    backoff = if began.elapsed() >= STABLE { Backoff::default() } else { backoff };
                    error
                }
            };
            self.schedule.clear();
            self.show_calls();
            if self.retiring.is_cancelled() {
                break;
            }
            self.status.unconfirmed.store(false, Relaxed);
            self.status.show_held(0, None);
            let standby = error.kind() == ErrorKind::InUse && self.feed.settings().exclusive;
            self.status.enter(if standby { Phase::StandingBy } else { Phase::Failed(error) });
            if self.until_able(&mut backoff).await.is_none() {
                break;
            }
        }
        while !self.is_quiet() {
            self.finish_stale().await;
        }
    }

    /// The life of a message, on one channel. It ends with the worker's retirement or the channel's
    /// fault.
    async fn main_loop(&mut self, consumer: &mut BlockingQueueConsumer) -> Result<(), Error> {
        let mut alarm = pin!(sleep(Duration::ZERO));
        loop {
            let now = Instant::now();
            self.receive(consumer, now)?;
            if self.retiring.is_cancelled() && self.wind_down(consumer, now).await? {
                continue;
            }
            let in_transit = self.awaits_deliveries(consumer, now);
            if self.course == Course::CaughtUp && self.is_quiet() && in_transit.is_none() {
                return consumer.close().await;
            }
            let pace = self.resize(consumer, now).await?;
            let next_call =
                if pace.may_call { self.start_calls(consumer, now) } else { pace.look_again };
            let next_flush = consumer.flush_if_due(pace.patient, now);
            self.show(consumer);
            if self.course == Course::Flushing {
                self.course = Course::Finishing;
                continue;
            }
            let wake_at = [next_call, next_flush, in_transit].into_iter().flatten().min();
            tokio::select! {
                biased;
                Some((task, ending)) = self.errands.next(), if !self.errands.is_empty() => {
                    self.end_errand(Some(consumer), task, ending);
                }
                called = self.calls.next() => self.end_call(Some(consumer), called).await,
                () = consumer.wait() => {}
                () = ring(alarm.as_mut(), wake_at) => {}
                () = self.retiring.cancelled(), if self.course == Course::Running => {}
            }
        }
    }

    /// Waits until subscribing again could lead to progress, since each lost channel is charged to
    /// the messages on it.
    async fn until_able(&mut self, backoff: &mut Backoff) -> Option<()> {
        let mut stall = None;
        loop {
            self.meanwhile(backoff.pause()).await?;
            let retiring = self.retiring.clone();
            while !self.calls.has_free_slot()
                || (self.status.is_stalled() && !self.errands.is_empty())
            {
                retiring.run_until_cancelled(self.finish_stale()).await?;
            }
            let core = Arc::clone(&self.feed.core);
            match self.meanwhile(core.pipeline.ready()).await? {
                Ok(()) => return Some(()),
                Err(fault) => self
                    .status
                    .stall(&mut stall, &format!("the listener is not ready: {}", fault.text)),
            }
        }
    }

    /// Awaits `work` while the calls of a lost channel go on. Gives `None` if the worker must
    /// retire.
    async fn meanwhile<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(self.retiring.clone().run_until_cancelled_owned(work));
        loop {
            tokio::select! {
                biased;
                result = &mut work => return result,
                () = self.finish_stale() => {}
            }
        }
    }

    /// Waits for one call or errand of a lost channel.
    async fn finish_stale(&mut self) {
        tokio::select! {
            Some((task, ending)) = self.errands.next() => self.end_errand(None, task, ending),
            called = self.calls.next() => {
                self.show_calls();
                self.end_call(None, called).await;
            }
        }
    }

    fn is_quiet(&self) -> bool {
        self.calls.len() == 0 && self.errands.is_empty()
    }

    fn show(&self, consumer: &BlockingQueueConsumer) {
        if self.course != Course::CaughtUp {
            self.show_held(consumer);
        }
        self.show_calls();
    }

    fn show_held(&self, consumer: &BlockingQueueConsumer) {
        self.status.show_held(consumer.acks().unfinished(), consumer.acks().oldest());
    }

    fn show_calls(&self) {
        self.status.show_calls(self.calls.busy_slots(), self.calls.len());
    }
}

/// Keeps the timer as it is while the time stays the same, which it mostly does.
async fn ring(mut alarm: Pin<&mut Sleep>, at: Option<Instant>) {
    let Some(at) = at else { return std::future::pending().await };
    if alarm.deadline() != at {
        alarm.as_mut().reset(at);
    }
    // A busy call can use up the task's budget at every poll, and acks must still go out.
    tokio::task::coop::unconstrained(alarm).await;
}
