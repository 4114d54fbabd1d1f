//! What a pool does besides, if its queue is a partition.

use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::Pool;
use crate::{
    QueueState,
    consumer::{Phase, QueueContext},
    protocol::{Partition, Role},
    telemetry::PartitionMeters,
};

pub(super) struct PartitionState {
    partition: Partition,
    starved: bool,
    meters: PartitionMeters,
}

impl PartitionState {
    pub(super) fn new(context: &QueueContext) -> Self {
        let meters = PartitionMeters::new(context.queue.name());
        Self { partition: Partition::default(), starved: false, meters }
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

    pub(super) fn wants_worker(&self) -> bool {
        self.partition.role != Role::None
    }
}

impl Drop for PartitionState {
    fn drop(&mut self) {
        self.meters.serving.set(0);
    }
}

impl Pool {
    pub(in crate::container) fn is_working(&self) -> bool {
        self.subscribed() > 0 && !self.stalled
    }

    /// With a call still running, another replica could overlap it.
    pub(in crate::container) fn is_unserved(&self) -> bool {
        self.partition.as_ref().is_some_and(|state| state.partition.role == Role::Assigned)
            && self.staying().any(|worker| matches!(worker.status.phase(), Phase::Failed(_)))
            && self.total(|status| status.in_flight.load(Relaxed)) == 0
    }

    /// Returns whether that is news. A worker that is no longer wanted ends its calls, and closing
    /// its channel returns the rest in order.
    pub(in crate::container) fn assign(&mut self, role: Role) -> bool {
        let state = self.partition.as_mut();
        state.is_some_and(|state| std::mem::replace(&mut state.partition.role, role) != role)
    }

    /// `active` says that it holds a delivery, or has finished one since the latest look.
    pub(super) fn observe_partition(&mut self, active: bool, now: Instant) {
        let subscribed = self.subscribed() > 0;
        let Some(state) = &mut self.partition else { return };
        let mut count = self.context.backlog.count();
        if active {
            state.partition.note_work(now);
        } else if subscribed {
            state.partition.counted(count.ready().unwrap_or(0), now);
        } else {
            state.partition.note_absence();
        }
        if state.partition.may_starve() {
            count.hurry();
        }
        drop(count);
        state.meters.serving.set(u8::from(subscribed && state.partition.is_serving(now)));
        let starved = subscribed && state.partition.is_starved(now);
        if starved && !state.starved {
            self.context.log.slowed(
                "the partition has a backlog, but this replica gets no deliveries; another consumer \
                 holds it, with a long call, a dead connection or a subscription of its own",
            );
        }
        state.starved = starved;
    }
}
