//! The workers of one queue.

mod partition;
mod worker_task;

use std::{
    ops::RangeInclusive,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;

use self::{partition::PartitionState, worker_task::WorkerTask};
use super::scaling::{Load, Scaler};
use crate::{
    ContainerSettings, Error, QueueHealth, QueueState, StopReport,
    consumer::{Phase, QueueContext, Status},
    telemetry::Event,
    util::{after, lock},
};

/// An idle queue's health shows the age of its last message for this long.
const AGE_SHOWN: Duration = Duration::from_secs(10);

/// Dropping it aborts the workers.
pub(in crate::container) struct Pool {
    pub(in crate::container) context: Arc<QueueContext>,
    settings: Arc<ContainerSettings>,
    workers: Vec<WorkerTask>,
    scaler: Scaler,
    /// The size that was last announced.
    size: Option<usize>,
    idle_since: Instant,
    next_idle_event: Instant,
    /// Its workers' finished deliveries, at the latest look.
    finished: usize,
    stalled: bool,
    partition: Option<PartitionState>,
    /// The parts of the gauges that are ours, since other containers can consume the same queue.
    shown: [f64; 2],
    stop_by: Option<Instant>,
    pub(in crate::container) report: StopReport,
}

impl Pool {
    pub(in crate::container) fn new(
        context: Arc<QueueContext>,
        settings: &Arc<ContainerSettings>,
    ) -> Self {
        let now = Instant::now();
        Self {
            workers: Vec::new(),
            scaler: Scaler::new(now),
            size: None,
            idle_since: now,
            next_idle_event: after(now, settings.idle_time),
            finished: 0,
            stalled: false,
            partition: context.container.rules.partitioned.then(|| PartitionState::new(&context)),
            settings: Arc::clone(settings),
            shown: [0.0; 2],
            stop_by: None,
            report: StopReport::default(),
            context,
        }
    }

    /// A second call can only bring the deadline forward.
    pub(in crate::container) fn stop_by(&mut self, deadline: Instant) {
        if self.stop_by.is_none() {
            self.workers
                .iter_mut()
                .for_each(|worker| worker.finished_before = worker.status.finished.load(Relaxed));
            self.context.stopping.cancel();
        }
        self.stop_by = Some(self.stop_by.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    pub(in crate::container) fn deadline(&self) -> Option<Instant> {
        self.stop_by
    }

    /// The workers, with those that are retiring.
    pub(in crate::container) fn len(&self) -> usize {
        self.workers.len()
    }

    pub(in crate::container) fn is_stopped(&self) -> bool {
        self.stop_by.is_some() && self.workers.is_empty()
    }

    /// Starts and retires workers until there are as many as are wanted.
    pub(in crate::container) fn reconcile(
        &mut self,
        range: &RangeInclusive<usize>,
        paused: bool,
        now: Instant,
    ) {
        let overdue = self.stop_by.is_some_and(|deadline| deadline <= now);
        for worker in self.workers.extract_if(.., |worker| {
            overdue || worker.is_gone() || worker.pause_by.is_some_and(|deadline| deadline <= now)
        }) {
            if self.stop_by.is_some() {
                self.report = self.report.plus(worker.report());
            }
        }
        let size = self.scaler.wanted(range);
        if let Some(from) = self.size.replace(size).filter(|&from| from != size) {
            self.context.emit(|container, queue| Event::Scaled {
                container,
                queue,
                from,
                to: size,
            });
        }
        let wanted = self.wanted(range, paused);
        for worker in self.workers.iter_mut().filter(|_| paused) {
            worker.pause_by.get_or_insert(after(now, self.settings.stop_timeout));
            worker.status.cancelled.cancel();
            self.context.forget_facts();
        }
        if self.staying().count() > wanted {
            // The idlest go. They get all the time that their calls need.
            let mut staying: Vec<_> = self.staying().collect();
            staying
                .sort_by_cached_key(|worker| std::cmp::Reverse(worker.status.held.load(Relaxed)));
            staying[wanted..].iter().for_each(|worker| worker.retiring.cancel());
        }
        // Retiring workers count, so that a quick pause and resume breaks no limit and no order.
        while self.workers.len() < wanted {
            self.workers.push(WorkerTask::spawn(&self.context));
        }
    }

    fn wanted(&self, range: &RangeInclusive<usize>, paused: bool) -> usize {
        let elsewhere = self.partition.as_ref().is_some_and(|state| !state.wants_worker());
        if paused || elsewhere || self.stop_by.is_some() { 0 } else { self.scaler.wanted(range) }
    }

    fn staying(&self) -> impl Iterator<Item = &WorkerTask> {
        self.workers.iter().filter(|worker| !worker.retiring.is_cancelled())
    }

    /// `Ok(true)` once every wanted worker is subscribed or standing by, or else a worker's error.
    pub(in crate::container) fn started(
        &self,
        range: &RangeInclusive<usize>,
        paused: bool,
    ) -> Result<bool, Error> {
        let mut started = 0;
        for worker in self.staying() {
            match worker.status.phase() {
                Phase::Failed(error) => return Err(error),
                Phase::Starting => {}
                Phase::Consuming | Phase::StandingBy => started += 1,
            }
        }
        Ok(started >= self.wanted(range, paused))
    }

    fn total(&self, count: impl Fn(&Status) -> usize) -> usize {
        self.workers.iter().map(|worker| count(&worker.status)).sum()
    }

    fn oldest_unacked(&self) -> Option<Duration> {
        self.workers.iter().filter_map(|worker| worker.status.oldest_unacked()).max()
    }

    fn subscribed(&self) -> usize {
        self.total(|status| {
            (matches!(status.phase(), Phase::Consuming) && !status.gone.load(Relaxed)).into()
        })
    }

    /// With no message to probe with, an outage is no longer known to last.
    fn has_outage(&self, now: Instant) -> bool {
        self.context.common.gate.has_outage(now)
            && self.total(|status| status.held.load(Relaxed)) > 0
    }

    fn is_stalled(&self, now: Instant) -> bool {
        self.has_outage(now) || self.workers.iter().any(|worker| worker.status.is_stalled())
    }

    /// Logs the start of an outage, which may come between two probes, and the end of any stall.
    fn watch_stalls(&mut self, now: Instant) {
        // Only a success ends an outage, and not the parking of the last message that failed.
        let stalled =
            self.is_stalled(now) || (self.stalled && self.context.common.gate.circuit_open());
        match (std::mem::replace(&mut self.stalled, stalled), stalled) {
            (false, true) if self.has_outage(now) => self.context.log.still_stalled(),
            (true, false) if self.staying().count() > 0 && self.subscribed() > 0 => {
                self.context.log.recovered();
            }
            _ => {}
        }
    }

    /// Whether more workers could help, if messages are waiting.
    pub(in crate::container) fn is_saturated(&self, range: &RangeInclusive<usize>) -> bool {
        let wanted = self.scaler.wanted(range);
        let slots = wanted * self.settings.in_flight;
        wanted < *range.end()
            && 4 * self.total(|status| status.busy_slots.load(Relaxed)) >= 3 * slots
    }

    /// Takes one look, for scaling, idleness and the gauges.
    pub(in crate::container) fn observe(
        &mut self,
        backlog: bool,
        range: &RangeInclusive<usize>,
        now: Instant,
    ) {
        let settings = Arc::clone(&self.settings);
        self.workers.iter().for_each(|worker| worker.status.watch_calls(now));
        self.watch_stalls(now);
        if self.subscribed() > 0 && self.context.backlog.count().is_missing() {
            self.context.backlog.count().hurry();
        }
        let needed =
            self.total(|status| status.busy_slots.load(Relaxed)).div_ceil(settings.in_flight);
        self.scaler.observe(Load { needed, backlog }, range, settings.idle_time, now);

        let finished = self.total(|status| status.finished.load(Relaxed) as usize);
        let active = std::mem::replace(&mut self.finished, finished) != finished
            || self.total(|status| status.held.load(Relaxed)) > 0;
        self.observe_partition(active, now);
        if active || self.subscribed() == 0 {
            (self.idle_since, self.next_idle_event) = (now, after(now, settings.idle_time));
        } else if now >= self.next_idle_event {
            self.next_idle_event = after(now, settings.idle_time);
            self.context.emit(|container, queue| Event::Idle {
                container,
                queue,
                duration: now - self.idle_since,
            });
        }
        self.show([self.subscribed(), self.total(|status| status.in_flight.load(Relaxed))]);
        let context = &self.context;
        let backlog = context.backlog.count().ready();
        backlog.inspect(|&backlog| context.meters.backlog.set(backlog));
        context.common.copies.show();
    }

    fn message_age(&self) -> Option<Duration> {
        let (sampled, age) = (*lock(&self.context.message_age))?;
        (sampled.elapsed() < AGE_SHOWN || self.oldest_unacked().is_some()).then_some(age)
    }

    fn show(&mut self, values: [usize; 2]) {
        let gauges = [&self.context.meters.workers, &self.context.meters.in_flight];
        for ((gauge, shown), value) in gauges.into_iter().zip(&mut self.shown).zip(values) {
            gauge.increment(value as f64 - std::mem::replace(shown, value as f64));
        }
    }

    pub(in crate::container) fn health(
        &self,
        range: &RangeInclusive<usize>,
        paused: bool,
    ) -> QueueHealth {
        let any =
            |test: fn(&Phase) -> bool| self.staying().any(|worker| test(&worker.status.phase()));
        let state = if self.stop_by.is_some() {
            QueueState::Stopped
        } else if paused {
            QueueState::Paused
        } else if self.is_stalled(Instant::now()) {
            QueueState::Stalled
        } else if any(|phase| matches!(phase, Phase::StandingBy)) {
            QueueState::StandingBy
        } else if any(|phase| matches!(phase, Phase::Failed(_)))
            || !(any(|phase| matches!(phase, Phase::Consuming)) || self.partition.is_some())
        {
            QueueState::Recovering
        } else {
            self.partition.as_ref().map_or(QueueState::Consuming, PartitionState::state)
        };
        let backlog = self.context.backlog.count().ready();
        QueueHealth {
            queue: self.context.queue.name().to_owned(),
            state,
            wanted_workers: self.wanted(range, paused),
            workers: self.subscribed(),
            in_flight: self.total(|status| status.in_flight.load(Relaxed)),
            backlog,
            parked: self.context.common.copies.parked(),
            delayed: self.context.common.copies.delayed(),
            message_age: self.message_age(),
            oldest_unacked: self.oldest_unacked(),
            last_error: self.context.log.trouble(),
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.show([0; 2]);
        self.context.meters.backlog.set(0);
        self.context.common.copies.hide();
    }
}
