//! What the supervisor does for a replica's partitions: it gives each a role and a worker, counts
//! them, and replaces the workers that are to give way.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};

use super::{
    driver::{WorkerId, WorkerStep},
    group::Group,
    seats::Term,
    world::{Step, Verdict, World},
};
use crate::protocol::{Bell, Claims, Holding, Partition, Seating, Share, SharedSlots, UsualCall};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// The most that a task takes to run once it is woken.
const WAKING: Duration = Duration::from_micros(50);

/// What a process has as one of a group.
pub(super) struct Member {
    pub(super) term: Term,
    pub(super) seating: Seating,
    pub(super) seated: bool,
    /// What the pools' roles follow from. There is no worker before that.
    assigned: Option<Seating>,
    claims: Claims,
    slots: SharedSlots,
    usual: UsualCall,
    pub(super) pools: Vec<Pool>,
}

#[derive(Default)]
pub(super) struct Pool {
    pub(super) partition: Partition,
    /// Unless it is retiring.
    pub(super) worker: Option<WorkerId>,
    /// What its worker had finished at the latest look.
    finished: u64,
}

#[derive(Debug)]
pub(super) enum PoolStep {
    Look,
    /// Finds the next partition to count, from this one on.
    Ask(usize),
    /// The question reaches the broker, and then its answer reaches the replica.
    Count(usize),
    Counted(usize, u32),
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
            assigned: None,
            claims: Claims::new(group.partitions),
            slots: SharedSlots::new(group.in_flight),
            usual: UsualCall::default(),
            pools: (0..group.partitions).map(|_| Pool::default()).collect(),
        }
    }
}

impl World {
    /// A new process takes its seat first. One that resumes subscribes at once, as a standby.
    pub(super) fn join_group(&mut self, replica: usize) -> Verdict {
        let Member { seating, assigned, pools, .. } = self.member(replica);
        (*seating, *assigned) = (Seating::default(), assigned.take().map(|_| Seating::default()));
        pools.iter_mut().for_each(|pool| pool.partition.assign(Default::default()));
        self.begin_term(replica);
        if self.member(replica).assigned.is_some() { self.add_workers(replica) } else { Ok(()) }
    }

    fn add_workers(&mut self, replica: usize) -> Verdict {
        (0..self.scenario.queues()).try_for_each(|queue| self.add_worker(replica, queue))
    }

    /// What a new worker shares with those of the other partitions, and its priority.
    pub(super) fn enrol(&mut self, id: WorkerId) -> Option<(Option<Share>, UsualCall, i32)> {
        let member = self.replicas[id.replica].member.as_mut()?;
        let (pool, bell) = (&mut member.pools[id.queue], Arc::default());
        (pool.worker, pool.finished) = (Some(id), 0);
        let share = member.slots.share(&bell);
        self.bells.listen(id, bell);
        Some((Some(share), member.usual.clone(), pool.partition.role().priority))
    }

    pub(super) fn hear_bells(&mut self) {
        while !self.bells.0.is_empty()
            && let Some(Some((id, bell))) = self.bells.0.next().now_or_never()
        {
            self.bells.listen(id, bell);
            self.within(WAKING, Step::Worker(id, WorkerStep::Rung));
        }
    }

    /// Gives the pools the roles that follow from the seats.
    pub(super) fn assign(&mut self, replica: usize) -> Verdict {
        let Member { seating, assigned, claims, .. } = self.member(replica);
        if assigned.as_ref() == Some(seating) || !seating.is_seated() {
            return Ok(());
        }
        let (first, seating) = (assigned.replace(seating.clone()).is_none(), seating.clone());
        let roles: Vec<_> = claims.roles(&seating).collect();
        self.log(format_args!("replica {replica} goes by {seating:?}"));
        for (queue, role) in roles.into_iter().enumerate() {
            let partition = &mut self.member(replica).pools[queue].partition;
            let former = partition.role();
            partition.assign(role);
            if former.priority != role.priority {
                self.replace_worker(replica, queue);
            }
        }
        if first { self.add_workers(replica) } else { Ok(()) }
    }

    /// The next one starts when it has ended.
    fn replace_worker(&mut self, replica: usize, queue: usize) {
        if let Some(id) = self.member(replica).pools[queue].worker.take() {
            self.log(format_args!("{id:?} retires"));
            self.within(WAKING, Step::Worker(id, WorkerStep::Retire));
        }
    }

    pub(super) fn watch_pools(&mut self, replica: usize) {
        let term = self.member(replica).term;
        self.within(LOOK_EVERY, Step::Pools(replica, term, PoolStep::Look));
        self.within(LOOK_EVERY, Step::Pools(replica, term, PoolStep::Ask(0)));
    }

    pub(super) fn step_pools(&mut self, replica: usize, term: Term, step: PoolStep) {
        if self.member(replica).term != term {
            return;
        }
        let (now, queues) = (self.instant(), self.scenario.queues());
        let (after, next) = match step {
            PoolStep::Look => {
                (0..queues).for_each(|queue| self.look(replica, queue));
                (LOOK_EVERY, PoolStep::Look)
            }
            PoolStep::Ask(first) => {
                let online = self.now >= self.replicas[replica].offline_until;
                // While it is offline, each question fails at once.
                let asked = (first..queues).find(|&queue| {
                    let holding = self.holding(replica, queue);
                    self.member(replica).pools[queue].partition.asks(holding, now) && online
                });
                match asked {
                    Some(queue) => (self.latency(), PoolStep::Count(queue)),
                    None => (LOOK_EVERY, PoolStep::Ask(0)),
                }
            }
            PoolStep::Count(queue) => {
                (self.latency(), PoolStep::Counted(queue, self.broker.queues[queue].model.ready()))
            }
            PoolStep::Counted(queue, ready) => {
                let holding = self.holding(replica, queue);
                if holding.oldest.is_some() {
                    self.log(format_args!(
                        "replica {replica} counts {ready} in {queue}: {holding:?}"
                    ));
                }
                if self.member(replica).pools[queue].partition.counted(ready, holding, now) {
                    self.balance.figures.ways_given += 1;
                    self.replace_worker(replica, queue);
                }
                (Duration::ZERO, PoolStep::Ask(queue + 1))
            }
        };
        self.at(self.now + after, Step::Pools(replica, term, next));
    }

    fn look(&mut self, replica: usize, queue: usize) {
        let Some(id) = self.member(replica).pools[queue].worker else { return };
        let Some(workload) = self.driver(id).map(|driver| driver.workload) else { return };
        let (now, pool) = (self.instant(), &mut self.member(replica).pools[queue]);
        let former = std::mem::replace(&mut pool.finished, workload.finished);
        if former != workload.finished || workload.held > 0 {
            pool.partition.note_work(now);
        }
    }

    fn holding(&mut self, replica: usize, queue: usize) -> Holding {
        let worker = self.member(replica).pools[queue].worker;
        let Some(driver) = worker.and_then(|id| self.driver(id)) else { return Holding::default() };
        let (workload, prefetch) = (driver.workload, self.replicas[replica].rules.prefetch);
        Holding {
            oldest: workload.oldest.map(|arrived| self.instant() - arrived),
            received: workload.held as u64 + workload.finished,
            has_room: prefetch.is_some_and(|prefetch| workload.held < prefetch.into()),
        }
    }
}
