//! The clock, what is due on it, and the faults.

use std::{collections::BTreeMap, fmt, time::Duration};

use tokio::time::Instant;

use super::{
    Time,
    audit::Audit,
    broker::{Broker, BrokerStep},
    replica::{Leaving, Replica, WorkerId, WorkerStep},
    scenario::{Fault, Scenario},
};

/// After this long without progress, a schedule is stuck.
const PATIENCE: Duration = Duration::from_secs(400);
const TICK: Duration = Duration::from_secs(1);

pub(super) type Verdict = Result<(), String>;

#[derive(Debug)]
pub(super) enum Step {
    Publish(usize),
    Fault(Fault),
    /// A replica gets new workers, and perhaps a new process first.
    Start {
        replica: usize,
        process: bool,
    },
    Worker(WorkerId, WorkerStep),
    Broker(BrokerStep),
    Tick,
}

pub(super) struct World {
    pub(super) scenario: Scenario,
    pub(super) broker: Broker,
    pub(super) replicas: Vec<Replica>,
    pub(super) audit: Audit,
    pub(super) now: Time,
    pub(super) history: Option<Vec<String>>,
    pub(super) workers_made: u32,
    epoch: Instant,
    /// By time, and then in the order in which they were planned.
    due: BTreeMap<(Time, u64), Step>,
    planned: u64,
}

impl World {
    pub(super) fn new(scenario: Scenario, recorded: bool) -> Self {
        Self {
            broker: Broker::new(&scenario),
            replicas: (0..scenario.replicas).map(|_| Replica::new(&scenario)).collect(),
            audit: Audit::new(&scenario),
            now: Time::ZERO,
            history: recorded.then(Vec::new),
            workers_made: 0,
            epoch: Instant::now(),
            due: BTreeMap::new(),
            planned: 0,
            scenario,
        }
    }

    pub(super) fn run(&mut self) -> Verdict {
        for number in 0..self.scenario.messages.len() {
            self.at(self.scenario.messages[number].sent, Step::Publish(number));
        }
        for (time, fault) in self.scenario.faults.clone() {
            self.at(time, Step::Fault(fault));
        }
        for replica in 0..self.replicas.len() {
            self.within(self.scenario.latency * 10, Step::Start { replica, process: true });
        }
        self.at(TICK, Step::Tick);

        while let Some(((time, _), step)) = self.due.pop_first() {
            self.now = time;
            match step {
                Step::Publish(number) => self.publish(number),
                Step::Fault(fault) => self.disturb(fault),
                Step::Start { replica, process } => self.start(replica, process)?,
                Step::Worker(id, step) => self.step_worker(id, step)?,
                Step::Broker(step) => self.step_broker(step)?,
                Step::Tick if self.audit.is_finished() && self.broker.queue.is_empty() => {
                    return self.check_dependency();
                }
                Step::Tick if self.now > self.audit.progressed + PATIENCE => {
                    return Err(format!("stuck, with {} in the queue", self.broker.queue.len()));
                }
                Step::Tick => {
                    self.check_sharing()?;
                    self.check_dependency()?;
                    self.at(self.now + TICK, Step::Tick);
                }
            }
        }
        Ok(())
    }

    fn disturb(&mut self, fault: Fault) {
        self.log(format_args!("{fault:?}"));
        match fault {
            Fault::Deploy(replica) => self.stop(replica, Leaving::ForNewProcess),
            Fault::Pause(replica) => self.stop(replica, Leaving::ForNewWorkers),
            Fault::Kill(replica) => self.kill(replica),
            Fault::Cut(replica) => {
                let silence = self.scenario.random.choice([0, 0, 100, 5000]).unwrap_or(0);
                self.cut(replica, Duration::ZERO, Duration::from_millis(silence));
            }
            Fault::Outage => {
                let silence = Duration::from_secs(5);
                (0..self.replicas.len()).for_each(|replica| self.cut(replica, silence, silence));
            }
        }
    }

    pub(super) fn at(&mut self, time: Time, step: Step) {
        self.planned += 1;
        self.due.insert((time, self.planned), step);
    }

    pub(super) fn within(&mut self, most: Duration, step: Step) {
        let time = self.now + self.up_to(most);
        self.at(time, step);
    }

    pub(super) fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_nanos(self.scenario.random.u64(..=most.as_nanos() as u64))
    }

    /// One crossing of the network, or one step in the broker.
    pub(super) fn latency(&mut self) -> Duration {
        self.up_to(self.scenario.latency)
    }

    pub(super) fn instant(&self) -> Instant {
        self.epoch + self.now
    }

    pub(super) fn time_of(&self, instant: Instant) -> Time {
        instant - self.epoch
    }

    pub(super) fn log(&mut self, line: fmt::Arguments<'_>) {
        if let Some(history) = &mut self.history {
            history.push(format!("{:10.5} {line}", self.now.as_secs_f64()));
        }
    }
}
