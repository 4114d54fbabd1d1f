//! A worker: it carries out what its state machine decides, and tells it what comes of that.

use std::{
    future::pending,
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::CancellationToken;

use super::{
    Phase, QueueContext, Status, blocking_queue_consumer::BlockingQueueConsumer, calls::Calls,
    disposition::Disposer, log::Fate, marks::MarkKeeper,
};
use crate::{
    Error, ErrorKind,
    protocol::{Action, Bell, Event, Notice, Settlement, Worker},
    util::Backoff,
};

/// A subscription that lasted this long was a success, and the backoff starts again.
const STABLE: Duration = Duration::from_secs(1);

enum Channel {
    Closed,
    Opening(BoxFuture<'static, Result<BlockingQueueConsumer, Error>>),
    Open(Box<BlockingQueueConsumer>),
    /// The machine has yet to hear that it could not be opened.
    Failed(Error),
}

/// Owns one [`BlockingQueueConsumer`] at a time, and makes no decision of its own. Dropping it
/// aborts its calls.
pub(crate) struct AsyncProcessingConsumer {
    context: Arc<QueueContext>,
    status: Arc<Status>,
    /// Asks the worker to finish what it has begun, and end.
    retiring: CancellationToken,
    stopping: bool,
    worker: Worker,
    /// Rings when it is this partition's turn for a call.
    bell: Arc<Bell>,
    calls: Calls,
    disposer: Arc<Disposer>,
    dispositions: FuturesUnordered<BoxFuture<'static, Event>>,
    marks: MarkKeeper,
    channel: Channel,
    /// Set once a channel has failed.
    backoff: Option<Backoff>,
}

impl AsyncProcessingConsumer {
    pub(crate) fn new(status: Arc<Status>, retiring: CancellationToken) -> Self {
        let (context, bell) = (Arc::clone(&status.context), Arc::default());
        Self {
            stopping: false,
            worker: context.worker(status.stalls.clone(), &bell),
            bell,
            calls: Calls::new(&context),
            disposer: Arc::new(Disposer {
                status: Arc::clone(&status),
                retiring: retiring.clone(),
            }),
            dispositions: FuturesUnordered::new(),
            marks: MarkKeeper::new(&context),
            channel: Channel::Closed,
            backoff: None,
            context,
            status,
            retiring,
        }
    }

    /// The life of a message: it is received, called, perhaps answered or parked, and settled.
    /// It waits only for the next event, so the broker never holds up a call.
    pub(crate) async fn main_loop(mut self) {
        let mut alarm = pin!(sleep(Duration::ZERO));
        let mut event = None;
        loop {
            let now = Instant::now();
            if let Err(error) = self.receive(now) {
                self.lose_channel(error, now);
            }
            if let Some(event) = event {
                self.worker.handle(event, now);
            }
            self.heed_stop(now);

            let wake_at = self.worker.advance(now);
            while let Some(action) = self.worker.next_action() {
                self.carry_out(action, now);
            }
            self.status.show(self.worker.workload());
            if self.worker.is_done() {
                return self.finish().await;
            }

            // After a quick call, the other events can wait for a few more.
            event = self.calls.next_if_quick().await;
            if event.is_none() {
                event = self.next_event(alarm.as_mut(), wake_at).await;
            }
            self.calls.cooperate().await;
        }
    }

    /// `None` means only that there is something to look at.
    async fn next_event(
        &mut self,
        alarm: Pin<&mut Sleep>,
        wake_at: Option<Instant>,
    ) -> Option<Event> {
        tokio::select! {
            biased;
            event = self.marks.next() => Some(event),
            Some(event) = self.dispositions.next(), if !self.dispositions.is_empty() => Some(event),
            event = self.channel.answer() => event,
            event = self.calls.next() => Some(event),
            () = self.bell.0.notified(), if self.context.container.rules.partitioned => None,
            () = ring(alarm, wake_at) => None,
            () = self.retiring.cancelled(), if !self.stopping => None,
        }
    }

    /// Hands in what has arrived. It comes before any other event, so that the machine has every
    /// delivery that the broker sent ahead of a reply.
    fn receive(&mut self, now: Instant) -> Result<(), Error> {
        let consumer = match &mut self.channel {
            Channel::Open(consumer) => consumer,
            Channel::Failed(error) => return Err(error.clone()),
            Channel::Closed | Channel::Opening(_) => return Ok(()),
        };
        if let Some(facts) = consumer.take_facts() {
            self.worker.handle(Event::Opened(facts), now);
        }
        while let Some(inbound) = consumer.next_message()? {
            self.worker.deliver(inbound, now);
        }
        Ok(())
    }

    fn heed_stop(&mut self, now: Instant) {
        if !self.stopping && self.retiring.is_cancelled() {
            self.stopping = true;
            let finish_buffered = self.context.container.consumer.finish_buffered
                && self.context.stopping.is_cancelled();
            self.worker.handle(Event::Stop { finish_buffered }, now);
        }
    }

    fn carry_out(&mut self, action: Action, now: Instant) {
        match (action, &mut self.channel) {
            (Action::Call(call), _) => self.calls.start(call, now),
            (Action::Settle(frames), Channel::Open(consumer)) => consumer.settle(&frames),
            (Action::Request(request), Channel::Open(consumer)) => consumer.request(request),
            (Action::Load(body), Channel::Open(consumer)) => consumer.load(body),
            (Action::Settle(_) | Action::Request(_) | Action::Load(_), _) => {}
            (Action::Dispose(unsettled, disposition), _) => {
                self.dispositions
                    .push(Arc::clone(&self.disposer).run(unsettled, disposition).boxed());
            }
            (Action::Mark(request), _) => self.marks.request(request),
            (Action::Report(notice), _) => self.report(notice, now),
            (Action::Open, _) => {
                let pause = self.backoff.as_mut().map(Backoff::next_pause);
                let open = open(Arc::clone(&self.status), self.worker.capacity(), pause);
                self.channel = Channel::Opening(open.boxed());
            }
        }
    }

    fn report(&self, notice: Notice, now: Instant) {
        let log = &self.context.log;
        match notice {
            Notice::Subscribed => {
                self.status.unconfirmed.store(true, Relaxed);
                self.status.enter(Phase::Consuming);
            }
            Notice::Closed => self.status.unconfirmed.store(false, Relaxed),
            Notice::Stalled { cause, continuing } => _ = log.stalled(&cause, continuing),
            Notice::Slowed(cause) => log.slowed(&cause),
            Notice::Waiting { what, wait, error } => log.waiting(what, wait, &error),
            Notice::Failing(cause) => log.failing(&cause, self.context.common.gate.has_outage(now)),
            Notice::Dropped { delivery, attempts, error, settlement } => {
                let discarded = settlement == Settlement::Ack;
                let fate = if discarded { Fate::Discarded } else { Fate::Rejected };
                log.failed(&delivery, attempts, &error, fate);
            }
        }
    }

    fn lose_channel(&mut self, error: Error, now: Instant) {
        let mut timed_out = false;
        if let Channel::Open(consumer) = std::mem::replace(&mut self.channel, Channel::Closed) {
            timed_out = consumer.may_have_timed_out(&error);
            self.backoff.take_if(|_| now - consumer.opened >= STABLE);
        }
        self.backoff.get_or_insert_default();
        self.worker.handle(Event::Lost { timed_out }, now);
        if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Connection) {
            self.context.forget_facts();
        }
        if !self.retiring.is_cancelled() {
            self.status.unconfirmed.store(false, Relaxed);
            let standby =
                error.kind() == ErrorKind::InUse && self.context.container.rules.exclusive;
            self.status.enter(if standby { Phase::StandingBy } else { Phase::Failed(error) });
        }
    }

    async fn finish(&mut self) {
        self.channel = Channel::Closed;
        self.marks.finish().await;
    }
}

impl Drop for AsyncProcessingConsumer {
    fn drop(&mut self) {
        self.worker.abort(Instant::now());
        while let Some(action) = self.worker.next_action() {
            if let (Action::Settle(frames), Channel::Open(consumer)) = (action, &self.channel) {
                consumer.settle(&frames);
            }
        }
    }
}

impl Channel {
    /// Waits for the broker. `None` means that there is something to receive.
    async fn answer(&mut self) -> Option<Event> {
        match self {
            Self::Open(consumer) => return consumer.wait().await,
            Self::Opening(opening) => {
                *self = opening.await.map(Box::new).map_or_else(Self::Failed, Self::Open);
            }
            Self::Closed | Self::Failed(_) => pending().await,
        }
        None
    }
}

/// After a `pause`, which follows a failure, it also waits until the listener is ready.
async fn open(
    status: Arc<Status>,
    capacity: usize,
    pause: Option<Duration>,
) -> Result<BlockingQueueConsumer, Error> {
    if let Some(pause) = pause {
        sleep(pause).await;
        let (mut backoff, mut stall) = (Backoff::default(), None);
        while let Err(fault) = status.context.container.pipeline.ready().await {
            status.stall(&mut stall, &format!("the listener is not ready: {}", fault.text));
            backoff.pause().await;
        }
    }
    BlockingQueueConsumer::open(Arc::clone(&status.context), &status.cancelled, capacity).await
}

/// Waking early does no harm, so a timer that is set for sooner is left as it is.
async fn ring(mut alarm: Pin<&mut Sleep>, at: Option<Instant>) {
    let Some(at) = at else { return pending().await };
    if alarm.is_elapsed() || at < alarm.deadline() {
        alarm.as_mut().reset(at);
    }
    // A busy call can use up the task's budget at every poll, and acks must still go out.
    tokio::task::coop::unconstrained(alarm).await;
}
