//! A process: how it starts, stops, dies and loses its connection.

use std::{sync::Arc, time::Duration};

use super::{
    Time,
    broker::BrokerStep,
    dependency::Usage,
    driver::{Driver, WorkerId, WorkerStep},
    pools::Member,
    scenario::{BYTE_BUDGET, Scenario},
    world::{Step, Verdict, World},
};
use crate::{
    amqp::Budget,
    protocol::{Gate, Isolation, Rules, Subject},
};

pub(super) const RESTART: Duration = Duration::from_millis(200);

pub(super) struct Replica {
    pub(super) rules: Arc<Rules>,
    pub(super) gate: Gate,
    pub(super) usage: Usage,
    pub(super) isolation: Arc<Isolation>,
    pub(super) budget: Budget,
    pub(super) unpacked: Budget,
    /// From the oldest.
    pub(super) workers: Vec<Driver>,
    /// The calls that are running.
    pub(super) calls: usize,
    /// What it has besides, if it consumes partitions.
    pub(super) member: Option<Member>,
    /// It has started, and has not ended since.
    pub(super) running: bool,
    pub(super) leaving: Option<Leaving>,
    /// It can open no connection before this.
    pub(super) offline_until: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Leaving {
    ForNewProcess,
    ForNewWorkers,
}

impl Replica {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let rules = Arc::new(scenario.rules());
        Self {
            gate: Gate::new(rules.circuit_breaker),
            usage: Usage::default(),
            rules,
            isolation: Arc::default(),
            budget: Budget::new(BYTE_BUDGET),
            unpacked: Budget::new(usize::MAX),
            workers: Vec::new(),
            calls: 0,
            member: scenario.group.as_ref().map(Member::new),
            running: false,
            leaving: None,
            offline_until: Time::ZERO,
        }
    }

    pub(super) fn is_working(&self) -> bool {
        self.running && self.leaving.is_none()
    }

    /// Where a worker is in `workers`, unless it has ended.
    pub(super) fn place_of(&self, id: WorkerId) -> Option<usize> {
        self.workers.binary_search_by_key(&id.number, |driver| driver.id.number).ok()
    }
}

impl World {
    pub(super) fn start(&mut self, index: usize, process: bool) -> Verdict {
        if self.roster.keeps_away(index, process) {
            return Ok(());
        }
        if process {
            self.replicas[index] = Replica::new(&self.scenario);
        }
        (self.replicas[index].running, self.replicas[index].leaving) = (true, None);
        if self.scenario.group.is_some() {
            self.join_group(index);
            return Ok(());
        }
        (0..self.scenario.workers).try_for_each(|_| self.add_worker(index, 0))
    }

    pub(super) fn stop(&mut self, index: usize, leaving: Leaving) {
        let replica = &mut self.replicas[index];
        if replica.running && replica.leaving.replace(leaving).is_none() {
            for id in replica.workers.iter().map(|driver| driver.id).collect::<Vec<_>>() {
                self.at(self.now, Step::Worker(id, WorkerStep::Stop));
            }
            self.leave_seat(index);
            self.end_if_stopped(index);
        }
    }

    pub(super) fn remove_worker(&mut self, id: WorkerId) -> Verdict {
        let replica = &mut self.replicas[id.replica];
        replica.workers.retain(|driver| driver.id != id);
        if replica.is_working() && replica.member.is_some() {
            return self.reconcile(id.replica, id.queue);
        }
        self.end_if_stopped(id.replica);
        Ok(())
    }

    fn end_if_stopped(&mut self, index: usize) {
        let replica = &mut self.replicas[index];
        if let Some(leaving) = replica.leaving.filter(|_| replica.workers.is_empty()) {
            replica.running = false;
            self.log(format_args!("replica {index} has stopped"));
            let pause = self.scenario.random.choice([Duration::ZERO, RESTART]).unwrap_or_default();
            let process = leaving == Leaving::ForNewProcess;
            self.within(pause, Step::Start { replica: index, process });
        }
    }

    pub(super) fn kill(&mut self, index: usize) {
        if !std::mem::take(&mut self.replicas[index].running) {
            return;
        }
        self.replicas[index].workers.clear();
        self.audit.died(index, self.held_marks(index));
        self.drop_connection(index, Duration::ZERO);
        self.within(RESTART, Step::Start { replica: index, process: true });
    }

    /// Each side notices after at least `least`, and at most `spread` more.
    pub(super) fn cut(&mut self, index: usize, least: Duration, spread: Duration) {
        let noticed = self.now + least + self.up_to(spread);
        self.replicas[index].offline_until = noticed.max(self.replicas[index].offline_until);
        for (id, channel) in self.live_channels(index) {
            let marks = self.broker.marks_of(channel);
            self.driver(id).into_iter().for_each(|driver| driver.stranded.extend(&marks));
            self.at(noticed, Step::Worker(id, WorkerStep::Lost(channel)));
        }
        self.audit.cut_off(index, self.held_marks(index));
        let dropped = least + self.up_to(spread);
        self.drop_connection(index, dropped);
    }

    fn held_marks(&self, replica: usize) -> Vec<Subject> {
        self.live_channels(replica)
            .into_iter()
            .flat_map(|(_, it)| self.broker.marks_of(it))
            .collect()
    }

    fn live_channels(&self, replica: usize) -> Vec<(WorkerId, usize)> {
        let channels = self.broker.channels.iter().enumerate();
        channels
            .filter(|(_, channel)| channel.worker.replica == replica && !channel.silent)
            .map(|(index, channel)| (channel.worker, index))
            .collect()
    }

    fn drop_connection(&mut self, replica: usize, after: Duration) {
        let dropped = self.now + after + self.latency();
        self.lose_seat(replica, dropped);
        for (_, channel) in self.live_channels(replica) {
            self.audit.interrupted(&self.broker.channels[channel]);
            self.broker.channels[channel].silent = true;
            self.at(dropped, Step::Broker(BrokerStep::Drop(channel)));
        }
    }
}
