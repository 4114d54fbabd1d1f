//! What the supervisor does for a replica's partitions: it gives a worker to each that is its own.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};

use super::{
    driver::{WorkerId, WorkerStep},
    group::Group,
    seats::Term,
    world::{Step, Verdict, World},
};
use crate::protocol::{Bell, Claims, Seating, Share, SharedSlots, UsualCall};

/// The most that a task takes to run once it is woken.
const WAKING: Duration = Duration::from_micros(50);

/// What a process has as one of a group.
pub(super) struct Member {
    pub(super) term: Term,
    pub(super) seating: Seating,
    pub(super) seated: bool,
    claims: Claims,
    slots: SharedSlots,
    usual: UsualCall,
    pub(super) pools: Vec<Pool>,
}

#[derive(Default)]
pub(super) struct Pool {
    pub(super) assigned: bool,
    /// Unless it is retiring.
    pub(super) worker: Option<WorkerId>,
}

/// Each gives its worker and its bell, once that has rung.
#[derive(Default)]
pub(super) struct Bells(FuturesUnordered<BoxFuture<'static, (WorkerId, Arc<Bell>)>>);

impl Bells {
    fn listen(&mut self, id: WorkerId, bell: Arc<Bell>) {
        let rung = async move {
            bell.0.notified().await;
            (id, bell)
        };
        self.0.push(rung.boxed());
    }
}

impl Member {
    pub(super) fn new(group: &Group) -> Self {
        Self {
            term: 0,
            seating: Seating::default(),
            seated: false,
            claims: Claims::new(group.partitions),
            slots: SharedSlots::new(group.in_flight),
            usual: UsualCall::default(),
            pools: (0..group.partitions).map(|_| Pool::default()).collect(),
        }
    }
}

impl World {
    /// One that resumes comes as a newcomer.
    pub(super) fn join_group(&mut self, replica: usize) {
        let Member { seating, pools, .. } = self.member(replica);
        *seating = Seating::default();
        pools.fill_with(Pool::default);
        self.begin_term(replica);
    }

    /// What a new worker shares with those of the other partitions.
    pub(super) fn enrol(&mut self, id: WorkerId) -> Option<(Option<Share>, UsualCall)> {
        let (member, bell) = (self.replicas[id.replica].member.as_mut()?, Arc::default());
        member.pools[id.queue].worker = Some(id);
        let share = member.slots.share(&bell);
        self.bells.listen(id, bell);
        Some((Some(share), member.usual.clone()))
    }

    pub(super) fn hear_bells(&mut self) {
        while !self.bells.0.is_empty()
            && let Some(Some((id, bell))) = self.bells.0.next().now_or_never()
        {
            self.bells.listen(id, bell);
            self.within(WAKING, Step::Worker(id, WorkerStep::Rung));
        }
    }

    /// Gives the pools the share that follows from the seats.
    pub(super) fn assign(&mut self, replica: usize) -> Verdict {
        let Member { seating, claims, .. } = self.member(replica);
        for (queue, own) in Vec::from_iter(claims.share(seating)).into_iter().enumerate() {
            if std::mem::replace(&mut self.member(replica).pools[queue].assigned, own) != own {
                self.reconcile(replica, queue)?;
            }
        }
        Ok(())
    }

    /// A new worker starts only when the one before it has ended.
    pub(super) fn reconcile(&mut self, replica: usize, queue: usize) -> Verdict {
        let vacant = self.replicas[replica].workers.iter().all(|driver| driver.id.queue != queue);
        let Pool { assigned, worker } = &mut self.member(replica).pools[queue];
        if *assigned && vacant {
            return self.add_worker(replica, queue);
        }
        if let Some(id) = worker.take_if(|_| !*assigned) {
            self.log(format_args!("{id:?} retires"));
            self.within(WAKING, Step::Worker(id, WorkerStep::Retire));
        }
        Ok(())
    }
}
