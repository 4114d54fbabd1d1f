//! The container as its user sees it.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, future::OptionFuture, stream};
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Consumers, ContainerBuilder, ContainerSettings, Health, QueueHealth, StopReport,
    builder::Blueprint,
    partitions::ONLY_PARTITIONS,
    supervisor::{Plan, Pool, Run, Seat, Supervisor},
};
use crate::{
    Error, ErrorKind,
    amqp::Budget,
    broker::Broker,
    connection::Link,
    consumer::{Common, ConsumerOptions, ContainerContext, QueueContext},
    error::ensure,
    protocol::SharedSlots,
    topology::{Partitions, Queue},
    util::{after, lock, persist},
};

/// Runs a listener on one or more queues, with a pool of workers for each, and keeps them running
/// through any fault. Queues are independent: one that is missing never stalls another.
///
/// The handle is cheap to clone. Dropping the last one begins a graceful stop, which nobody waits
/// for.
///
/// ```no_run
/// # use rabbit_listener::*;
/// # async fn example(broker: Broker) -> Result<(), Error> {
/// let container = ListenerContainer::builder(&broker)
///     .queue(Queue::quorum("greetings"))
///     .handler(async |name: String| println!("hello, {name}"))
///     .start()
///     .await?;
/// container.run_until(shutdown_signal()).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "dropping the container stops it"]
pub struct ListenerContainer {
    pub(super) supervisor: Arc<Supervisor>,
    _orphan: Arc<DropGuard>,
}

/// A connection on which the queues have been found.
pub(super) struct Prepared {
    link: Arc<Link>,
    /// They remember what the queues were found to be.
    found: Vec<Arc<QueueContext>>,
    seat: Option<Seat>,
    patience: Instant,
    stops: u64,
}

impl ListenerContainer {
    /// Begins to build a container, which will have its own connection to `broker`.
    pub fn builder(broker: &Broker) -> ContainerBuilder {
        ContainerBuilder::new(broker)
    }

    pub(super) fn new(blueprint: Blueprint) -> Self {
        let Blueprint { broker, settings, rules, pipeline, queues, partitions, topology } =
            blueprint;
        let name = settings
            .name
            .as_deref()
            .or(partitions.as_ref().map(Partitions::name))
            .or(queues.first().map(Queue::name))
            .unwrap_or("container")
            .to_owned();
        let plan = Plan {
            queues,
            consumers: settings.consumers.clone(),
            paused: false,
            run: None,
            last_report: StopReport::default(),
            stops: 0,
        };
        let container = Arc::new(ContainerContext {
            name,
            broker,
            rules: Arc::new(rules),
            consumer: ConsumerOptions {
                tag: settings.consumer_tag.clone(),
                priority: settings.consumer_priority,
                finish_buffered: settings.finish_buffered,
            },
            pipeline,
            topology,
            budget: Budget::new(settings.byte_budget),
            changed: Notify::new(),
        });
        let orphaned = CancellationToken::new();
        let _orphan = Arc::new(orphaned.clone().drop_guard());
        Self {
            supervisor: Arc::new(Supervisor {
                container,
                settings: Arc::new(settings),
                partitions: partitions.map(Arc::new),
                plan: Mutex::new(plan),
                orphaned,
            }),
            _orphan,
        }
    }

    /// Starts a stopped container again, with the queues, the workers and the pause that it had.
    ///
    /// # Errors
    /// As [`ContainerBuilder::start`]. The container is then stopped.
    pub async fn start(&self) -> Result<(), Error> {
        let running = self.supervisor.wait_for(|plan| match &plan.run {
            Some(run) => (!run.stopping).then_some(true),
            None => Some(false),
        });
        if running.await { Ok(()) } else { self.launch(self.prepare().await?).await }
    }

    pub(super) async fn prepare(&self) -> Result<Prepared, Error> {
        let container = &self.supervisor.container;
        ensure!(!container.broker.0.closing.is_cancelled(), Closed, "the broker handle is closed");
        let link = Arc::new(Link::new(
            &container.broker.0.admin.connector,
            format!("listener/{}", container.name),
        ));
        let (queues, wait) =
            (lock(&self.supervisor.plan).queues.clone(), container.broker.settings().startup_wait);
        let patience = after(Instant::now(), wait);
        let partitions = self.supervisor.partitions.as_ref();
        let common = partitions.map(|partitions| {
            let slots = SharedSlots::new(self.settings().in_flight);
            Common::new(&partitions.queues[0], &container.rules, Some(slots))
        });
        let found: Vec<_> = queues
            .into_iter()
            .map(|queue| QueueContext::new(container, &link, queue, common.as_ref()))
            .collect();
        let prepare_all = || async {
            link.connection().await?;
            if let Some(partitions) = partitions {
                link.prepare_partitions(partitions).await?;
            }
            stream::iter(
                found.iter().map(|queue| queue.declare().map_ok(drop)).collect::<Vec<_>>(),
            )
            .buffered(16)
            .try_collect::<()>()
            .await?;
            let seat = partitions.map(|partitions| Seat::prepare(container, &link, partitions));
            OptionFuture::from(seat).await.transpose()
        };
        let stops = lock(&self.supervisor.plan).stops;
        let prepared = tokio::select! {
            prepared = persist(wait, prepare_all).boxed() => prepared,
            () = self.supervisor.wait_for(|plan| (plan.stops != stops).then_some(())) => Err(stopped()),
            () = container.broker.0.closing.cancelled() => Err(stopped()),
        };
        if prepared.is_err() {
            link.close().await;
        }
        Ok(Prepared { link, found, seat: prepared?, patience, stops })
    }

    pub(super) async fn launch(
        &self,
        Prepared { link, found, seat, patience, stops }: Prepared,
    ) -> Result<(), Error> {
        let shutdown = &self.supervisor.container.broker.0.shutdown;
        let launched = self.supervisor.change(|plan| {
            let pool = |queue: &Queue| {
                let known = found.iter().find(|known| known.queue == *queue).cloned();
                let new =
                    || QueueContext::new(&self.supervisor.container, &link, queue.clone(), None);
                Pool::new(known.unwrap_or_else(new), &self.supervisor.settings)
            };
            let run = (plan.run.is_none() && plan.stops == stops).then(|| {
                let participant = shutdown.join(self.settings().stop_timeout);
                Run::new(Arc::clone(&link), plan.queues.iter().map(pool).collect(), participant)
            });
            run.map(|run| plan.run = Some(run)).is_some()
        });
        if launched {
            self.supervisor.spawn(link, seat);
        }
        let started = self.until_started(None, patience).await;
        if started.is_err() {
            self.stop().await;
        }
        started
    }

    /// Waits until the workers of one queue, or of all, are subscribed. A worker's error ends the
    /// wait once it is past `patience`.
    async fn until_started(&self, queue: Option<&str>, patience: Instant) -> Result<(), Error> {
        let check = |plan: &mut Plan, patient: bool| {
            let Some(run) = plan.run.as_ref().filter(|run| !run.stopping) else {
                return Some(Err(stopped()));
            };
            if run.joining && !plan.paused {
                return None;
            }
            let pools = run
                .pools
                .iter()
                .filter(|pool| queue.is_none_or(|name| pool.context.queue.name() == name));
            match pools
                .map(|pool| pool.started(&plan.consumers, plan.paused))
                .try_fold(true, |all, one| one.map(|one| all && one))
            {
                Ok(all) => all.then_some(Ok(())),
                Err(error) => (!patient).then_some(Err(error)),
            }
        };
        match tokio::time::timeout_at(patience, self.supervisor.wait_for(|plan| check(plan, true)))
            .await
        {
            Ok(result) => result,
            // Each step of a subscription has a deadline, so this ends too.
            Err(_) => self.supervisor.wait_for(|plan| check(plan, false)).await,
        }
    }

    /// Stops gracefully: running calls finish, their acks reach the broker, and the buffered
    /// messages go back to their queues. Calls that are still running after the
    /// [`stop_timeout`](ContainerSettings::stop_timeout), or a shorter
    /// [`shutdown_timeout`](crate::BrokerSettings::shutdown_timeout), are aborted. Stops that
    /// follow one another share the `shutdown_timeout`.
    ///
    /// The stop goes on if this future is dropped. A listener that awaits its own container's stop
    /// waits for itself until the deadline, so it should spawn the call.
    pub async fn stop(&self) -> StopReport {
        self.stop_within(self.supervisor.stop_timeout()).await
    }

    /// [Stops](Self::stop) with another limit. Of two limits, the earlier holds. It can be longer
    /// than the [`shutdown_timeout`](crate::BrokerSettings::shutdown_timeout) only if that is unset.
    pub async fn stop_within(&self, limit: Duration) -> StopReport {
        self.supervisor.change(|plan| {
            plan.stops += 1;
            plan.run.as_mut().map(|run| run.stop_within(limit))
        });
        self.supervisor
            .wait_for(|plan| {
                plan.run.as_ref().is_none_or(|run| !run.stopping).then_some(plan.last_report)
            })
            .await
    }

    /// Runs until `signal` resolves or another handle stops the container, and returns when it has
    /// [stopped](Self::stop).
    ///
    /// # Errors
    /// If the container ended because its [`Broker`] was closed. No fault of the broker's ends it.
    pub async fn run_until(&self, signal: impl Future) -> Result<StopReport, Error> {
        tokio::select! {
            _ = signal => {}
            cause = self.supervisor.until(|run| run.is_none()) => cause?,
        }
        Ok(self.stop().await)
    }

    /// Stops taking messages until [`resume`](Self::resume), through any reconnect. Running calls
    /// finish, and buffered messages go back to their queues for other consumers. An auto-delete
    /// queue is deleted, since it has no consumer.
    ///
    /// It resolves when that is done. As at a stop, a call that outlasts the
    /// [`stop_timeout`](ContainerSettings::stop_timeout) is aborted.
    pub async fn pause(&self) {
        self.supervisor.change(|plan| plan.paused = true);
        let done = |plan: &mut Plan| {
            !plan.paused || plan.run.iter().flat_map(|run| &run.pools).all(|pool| pool.len() == 0)
        };
        self.supervisor.wait_for(|plan| done(plan).then_some(())).await;
    }

    /// Ends a pause. It resolves when the workers are subscribed, or have failed once and are
    /// recovering.
    pub async fn resume(&self) {
        self.supervisor.change(|plan| plan.paused = false);
        let _ = self.until_started(None, Instant::now()).await;
    }

    /// Changes the number of workers for each queue. A worker that has to go finishes its calls
    /// first.
    ///
    /// # Errors
    /// If the builder would have refused that number.
    pub fn set_consumers(&self, workers: impl Into<Consumers>) -> Result<(), Error> {
        let (Consumers(range), rules) = (workers.into(), &self.supervisor.container.rules);
        self.settings().check_consumers(&range, rules)?;
        rules.pooled.store(*range.end() > 1, Relaxed);
        self.supervisor.change(|plan| plan.consumers = range);
        Ok(())
    }

    /// Consumes one more queue, without disturbing the others.
    ///
    /// # Errors
    /// As [`ContainerBuilder::start`], or if the queue is already consumed. It is then not added.
    pub async fn add_queue(&self, queue: impl Into<Queue>) -> Result<(), Error> {
        let (queue, container) = (queue.into(), &self.supervisor.container);
        ensure!(self.supervisor.partitions.is_none(), InvalidSettings, "{ONLY_PARTITIONS}");
        let name = queue.name().to_owned();
        // A pool that is still finishing must not overlap the new one.
        let winding_down = |plan: &mut Plan| {
            plan.run
                .iter()
                .flat_map(|run| &run.removals)
                .any(|(context, _)| context.queue.name() == name)
        };
        self.supervisor.wait_for(|plan| (!winding_down(plan)).then_some(())).await;
        let context = self.supervisor.change(|plan| {
            self.settings().check_queue(&queue, &plan.queues)?;
            plan.queues.push(queue.clone());
            let Some(run) = plan.run.as_mut().filter(|run| !run.stopping) else { return Ok(None) };
            let context = QueueContext::new(container, &run.link, queue, None);
            run.pools.push(Pool::new(Arc::clone(&context), &self.supervisor.settings));
            Ok::<_, Error>(Some((context, plan.paused)))
        })?;
        let wait = container.broker.settings().startup_wait;
        let started = match context {
            // No worker will look for the queue until the pause ends.
            Some((context, true)) => persist(wait, || context.declare()).boxed().await.map(drop),
            Some((_, false)) => self.until_started(Some(&name), after(Instant::now(), wait)).await,
            None => Ok(()),
        };
        if started.is_err() {
            let _ = self.remove_queue(&name).await;
        }
        started
    }

    /// Stops consuming a queue, as a [stop](Self::stop) would, without disturbing the others. A
    /// temporary queue is deleted.
    ///
    /// # Errors
    /// If the container does not consume that queue.
    pub async fn remove_queue(&self, queue: &str) -> Result<StopReport, Error> {
        ensure!(
            self.supervisor.partitions.is_none(),
            InvalidSettings,
            "a replica has all of its group's partitions or none"
        );
        let (sender, report) = oneshot::channel();
        let disposable = self.supervisor.change(|plan| {
            let removed = plan.queues.extract_if(.., |known| known.name() == queue).next();
            ensure!(removed.is_some(), NotFound, "the container does not consume queue {queue:?}");
            if let Some(run) = &mut plan.run
                && let Some(pool) =
                    run.pools.iter_mut().find(|pool| pool.context.queue.name() == queue)
            {
                pool.stop_by(after(Instant::now(), self.settings().stop_timeout));
                run.removals.push((Arc::clone(&pool.context), sender));
            }
            let temporary = removed.is_some_and(|queue| queue.is_temporary());
            Ok::<_, Error>(plan.run.as_ref().filter(|_| temporary).map(|run| Arc::clone(&run.link)))
        })?;
        let report = report.await.unwrap_or_default();
        if let Some(link) = disposable {
            // If this fails, the connection is gone and has taken the queue with it.
            let _ = link.with_channel(async |channel| channel.delete_queue(queue).await).await;
        }
        Ok(report)
    }

    /// The current state. It asks the broker nothing, so it is cheap enough for any probe.
    pub fn health(&self) -> Health {
        let (container, plan) = (&self.supervisor.container, lock(&self.supervisor.plan));
        let pools = plan.run.iter().flat_map(|run| &run.pools);
        let pools: HashMap<_, _> = pools.map(|pool| (pool.context.queue.name(), pool)).collect();
        let of_queue = |queue: &Queue| match pools.get(queue.name()) {
            Some(pool) => pool.health(&plan.consumers, plan.paused),
            None => QueueHealth::stopped(queue.name()),
        };
        Health {
            name: container.name.clone(),
            running: plan.run.is_some(),
            publishing_blocked: container.broker.0.publishing.blocked(),
            queues: plan.queues.iter().map(of_queue).collect(),
        }
    }

    fn settings(&self) -> &ContainerSettings {
        &self.supervisor.settings
    }
}

fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the container was stopped, or its broker handle closed")
}

impl fmt::Debug for ListenerContainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ListenerContainer").field(&self.health()).finish()
    }
}
