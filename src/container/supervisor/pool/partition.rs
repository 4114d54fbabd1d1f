//! What a pool does besides, if its queue is a partition.

use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::Pool;
use crate::{
    QueueState,
    consumer::{Phase, QueueContext},
    protocol::{Holding, Partition, Role},
    telemetry::PartitionMeters,
};

pub(super) struct PartitionState {
    partition: Partition,
    /// Its worker is being replaced on purpose, which is no fault.
    moving: bool,
    starved: bool,
    meters: PartitionMeters,
}

impl PartitionState {
    pub(super) fn new(context: &QueueContext) -> Self {
        let meters = PartitionMeters::new(context.queue.name());
        Self { partition: Partition::default(), moving: false, starved: false, meters }
    }

    /// While nothing else is wrong.
    pub(super) fn state(&self) -> QueueState {
        let now = Instant::now();
        if self.partition.is_starved(now) {
            QueueState::Starved
        } else if self.partition.is_serving(now) {
            QueueState::Consuming
        } else {
            QueueState::StandingBy
        }
    }

    pub(super) fn backlog(&self) -> Option<u32> {
        self.partition.backlog()
    }
}

impl Drop for PartitionState {
    fn drop(&mut self) {
        self.meters.serving.set(0);
    }
}

impl Pool {
    pub(super) fn priority(&self) -> i32 {
        let set = self.context.container.consumer.priority;
        self.partition.as_ref().map_or(set, |state| state.partition.role().priority)
    }

    pub(super) fn is_moving(&self) -> bool {
        self.partition.as_ref().is_some_and(|state| state.moving)
    }

    pub(in crate::container) fn is_working(&self) -> bool {
        self.subscribed() > 0 && !self.stalled
    }

    /// Returns whether that is news.
    pub(in crate::container) fn assign(&mut self, role: Role) -> bool {
        let Some(state) = &mut self.partition else { return false };
        let former = state.partition.role();
        state.partition.assign(role);
        if former.priority != role.priority {
            self.replace_worker();
        }
        former.assigned != role.assigned
    }

    /// Its calls end, and closing its channel returns the rest in order. Only then comes the next.
    fn replace_worker(&mut self) {
        let moving = self.subscribed() > 0;
        self.partition.iter_mut().for_each(|state| state.moving |= moving);
        self.workers.iter().for_each(|worker| worker.retiring.cancel());
    }

    fn holding(&self) -> Holding {
        let Some(worker) = self.staying().next() else { return Holding::default() };
        let (status, prefetch) = (&worker.status, self.context.container.rules.prefetch);
        let held = status.held.load(Relaxed) as u64;
        Holding {
            oldest: status.oldest_unacked(),
            received: held + status.finished.load(Relaxed),
            has_room: prefetch.is_some_and(|prefetch| held < prefetch.into()),
        }
    }

    pub(in crate::container) fn asks_for_counts(&mut self, now: Instant) -> bool {
        let held = self.holding();
        self.partition.as_mut().is_some_and(|state| state.partition.asks(held, now))
    }

    pub(in crate::container) fn counted(&mut self, ready: u32) {
        let held = self.holding();
        let Some(state) = &mut self.partition else { return };
        state.meters.backlog.set(ready);
        if state.partition.counted(ready, held, Instant::now()) {
            self.replace_worker();
        }
    }

    /// `active` says that it holds a delivery, or has finished one since the latest look.
    pub(super) fn observe_partition(&mut self, active: bool, now: Instant) {
        let arrived = self.is_moving()
            && self.staying().any(|worker| !matches!(worker.status.phase(), Phase::Starting));
        let subscribed = self.subscribed() > 0;
        let Some(state) = &mut self.partition else { return };
        state.moving &= !arrived;
        if active {
            state.partition.note_work(now);
        } else if !subscribed {
            state.partition.note_absence();
        }
        state.meters.serving.set(u8::from(subscribed && state.partition.is_serving(now)));
        let starved = subscribed && state.partition.is_starved(now);
        if starved && !state.starved {
            self.context.log.slowed(
                "the partition has a backlog, but this replica gets no deliveries; another consumer \
                 holds it, with a long call, a dead connection or a higher priority",
            );
        }
        state.starved = starved;
    }
}
