//! The task that keeps a running container's pools as its plan says.

mod balancing;
mod counting;
mod pool;
mod scaling;
mod seat;

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{
    StreamExt,
    future::{Either, select},
    stream::FuturesUnordered,
};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

pub(super) use self::{pool::Pool, seat::Seat};
use super::{ContainerSettings, StopReport};
use crate::{
    Error, ErrorKind,
    broker::Participant,
    connection::Link,
    consumer::{ContainerContext, QueueContext},
    error::ensure,
    topology::{Partitions, Queue},
    util::lock,
};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// What a replica whose workers have stopped gets to tell the others of its group.
const LEAVING: Duration = Duration::from_millis(250);

/// What the user wants, and the run that carries it out.
pub(super) struct Plan {
    pub(super) queues: Vec<Queue>,
    pub(super) consumers: RangeInclusive<usize>,
    pub(super) paused: bool,
    pub(super) run: Option<Run>,
    pub(super) last_report: StopReport,
    /// Counts the calls to stop, which also end a start that is still looking for its queues.
    pub(super) stops: u64,
}

/// From a start to the end of its stop.
pub(super) struct Run {
    pub(super) link: Arc<Link>,
    pub(super) pools: Vec<Pool>,
    /// Who waits for the pool of a removed queue to end.
    pub(super) removals: Vec<(Arc<QueueContext>, oneshot::Sender<StopReport>)>,
    pub(super) stopping: bool,
    /// A replica has yet to ask for a seat, so its pools do not know which partitions are theirs.
    pub(super) joining: bool,
    report: StopReport,
    participant: Participant,
}

impl Run {
    pub(super) fn new(link: Arc<Link>, pools: Vec<Pool>, participant: Participant) -> Self {
        let (removals, report) = Default::default();
        Self { link, pools, removals, stopping: false, joining: false, report, participant }
    }

    pub(super) fn stop_within(&mut self, limit: Duration) {
        self.stopping = true;
        let deadline = self.participant.stop_within(limit);
        self.pools.iter_mut().for_each(|pool| pool.stop_by(deadline));
    }
}

pub(super) struct Supervisor {
    pub(super) container: Arc<ContainerContext>,
    pub(super) settings: Arc<ContainerSettings>,
    pub(super) partitions: Option<Arc<Partitions>>,
    pub(super) plan: Mutex<Plan>,
    /// Cancelled when the user's last handle is dropped.
    pub(super) orphaned: CancellationToken,
}

impl Supervisor {
    /// Changes the plan, and has the task look at it.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Plan) -> T) -> T {
        let result = change(&mut lock(&self.plan));
        self.container.changed.notify_waiters();
        result
    }

    pub(super) async fn wait_for<T>(&self, mut condition: impl FnMut(&mut Plan) -> Option<T>) -> T {
        loop {
            let changed = self.container.changed.notified();
            if let Some(result) = condition(&mut lock(&self.plan)) {
                return result;
            }
            changed.await;
        }
    }

    /// Waits until the run is as far as `ended` asks. It fails if the broker handle is closed.
    pub(super) async fn until(&self, ended: fn(Option<&Run>) -> bool) -> Result<(), Error> {
        self.wait_for(|plan| ended(plan.run.as_ref()).then_some(())).await;
        ensure!(
            !self.container.broker.0.closing.is_cancelled(),
            Closed,
            "container {:?} stopped, because its broker handle was closed",
            self.container.name
        );
        Ok(())
    }

    /// What a stop gets unless it is given a limit of its own.
    pub(super) fn stop_timeout(&self) -> Duration {
        self.container.broker.0.shutdown.cap(self.settings.stop_timeout)
    }

    /// Starts the task for a run that is in the plan.
    pub(super) fn spawn(self: &Arc<Self>, link: Arc<Link>, seat: Option<Seat>) {
        let (end, share) = (EndOfRun(Arc::clone(self)), seat.map(|seat| self.begin_joining(seat)));
        self.container.broker.0.containers.spawn(async move {
            let supervising = Box::pin(async {
                tokio::select! {
                    () = end.0.supervise() => {}
                    () = end.0.keep_counts(&link) => {}
                }
            });
            match share.map(|share| Box::pin(end.0.keep_seat(share))) {
                Some(balancing) => match select(supervising, balancing).await {
                    Either::Left(((), leaving)) => _ = timeout(LEAVING, leaving).await,
                    Either::Right((_, supervising)) => supervising.await,
                },
                None => supervising.await,
            }
            link.close().await;
            drop(end);
        });
    }

    async fn supervise(&self) {
        let (mut probes, mut backlogged) = (FuturesUnordered::new(), HashMap::new());
        let mut next_look = Instant::now() + LOOK_EVERY;
        let mut told_to_stop = false;
        loop {
            let (changed, now) = (self.container.changed.notified(), Instant::now());
            if now >= next_look {
                next_look = now + LOOK_EVERY;
                let saturated = self.look(&mut backlogged, now);
                if probes.is_empty() {
                    probes.extend(saturated.into_iter().map(probe));
                }
            }
            let Some(wake_at) = self.reconcile(now, next_look) else { return };
            let unwanted = async {
                tokio::select! {
                    () = self.orphaned.cancelled() => {}
                    () = self.container.broker.0.closing.cancelled() => {}
                }
            };
            tokio::select! {
                () = changed => {}
                () = sleep_until(wake_at) => {}
                Some((queue, backlog)) = probes.next() => drop(backlogged.insert(queue, backlog)),
                () = unwanted, if !told_to_stop => {
                    told_to_stop = true;
                    let limit = self.stop_timeout();
                    self.change(|plan| plan.run.as_mut().map(|run| run.stop_within(limit)));
                }
            }
        }
    }

    /// Returns the queues that would grow if they had a backlog. `backlogged` holds the latest
    /// probes of those.
    fn look(&self, backlogged: &mut HashMap<String, bool>, now: Instant) -> Vec<Arc<QueueContext>> {
        let Plan { run: Some(run), consumers, .. } = &mut *lock(&self.plan) else {
            return Vec::new();
        };
        for pool in &mut run.pools {
            let name = pool.context.queue.name();
            if !pool.is_saturated(consumers) {
                backlogged.remove(name);
            }
            pool.observe(backlogged.get(name) == Some(&true), consumers, now);
        }
        run.pools
            .iter()
            .filter(|pool| pool.is_saturated(consumers))
            .map(|pool| Arc::clone(&pool.context))
            .collect()
    }

    /// Returns when to do this again at the latest, or `None` when the run has stopped.
    fn reconcile(&self, now: Instant, next_look: Instant) -> Option<Instant> {
        let Plan { run: Some(run), consumers, paused, .. } = &mut *lock(&self.plan) else {
            return None;
        };
        let workers = |run: &Run| run.pools.iter().map(Pool::len).sum::<usize>();
        let before = workers(run);
        run.pools.iter_mut().for_each(|pool| pool.reconcile(consumers, *paused, now));
        if workers(run) < before {
            self.container.changed.notify_waiters();
        }
        for pool in run.pools.extract_if(.., |pool| pool.is_stopped()) {
            match run.removals.iter().position(|(context, _)| Arc::ptr_eq(context, &pool.context)) {
                Some(index) => {
                    let _ = run.removals.swap_remove(index).1.send(pool.report);
                    self.container.changed.notify_waiters();
                }
                None => run.report = run.report.plus(pool.report),
            }
        }
        let wake_at = run.pools.iter().filter_map(Pool::deadline).fold(next_look, Instant::min);
        (!run.stopping || !run.pools.is_empty()).then_some(wake_at)
    }
}

/// Gives the queue's name, and whether messages wait in it.
async fn probe(context: Arc<QueueContext>) -> (String, bool) {
    let name = context.queue.name();
    let counts = context.link.with_channel(async |channel| channel.inspect_queue(name).await).await;
    // A user who may not inspect the queue has only the busy workers to go by.
    let backlog = counts
        .map_or_else(|error| error.kind() == ErrorKind::AccessRefused, |(waiting, _)| waiting > 0);
    (name.to_owned(), backlog)
}

/// Takes the run out of the plan however its task ends, so that nobody waits for it in vain.
struct EndOfRun(Arc<Supervisor>);

impl Drop for EndOfRun {
    fn drop(&mut self) {
        let name = &self.0.container.name;
        let report = self.0.change(|plan| {
            plan.last_report = plan.run.take().map(|run| run.report).unwrap_or_default();
            plan.last_report
        });
        if !report.is_clean() {
            tracing::warn!(
                container = name,
                ?report,
                "the container did not stop cleanly; some messages will come again"
            );
        }
    }
}
