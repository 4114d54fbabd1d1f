//! The clock, what is due on it, and the faults.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Time,
    audit::Audit,
    balance::Balance,
    broker::{Broker, BrokerStep},
    driver::{WorkerId, WorkerStep},
    group::Roster,
    pools::Bells,
    replica::{Leaving, Replica},
    scenario::{Fault, Scenario},
    seats::{SeatStep, Seats, Term},
};

/// After this long without progress, a schedule is stuck.
const PATIENCE: Duration = Duration::from_secs(400);
const TICK: Duration = Duration::from_secs(1);
/// Of a longer one, only so many lines are kept.
const LONGEST_HISTORY: usize = 1_000_000;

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
    /// For a replica, while its connection and its wish to work last.
    Seat(usize, Term, SeatStep),
    /// The broker frees one seat of that term, or all.
    Vacate(Term, Option<usize>),
    Inspect,
    Tick,
}

pub(super) struct World {
    pub(super) scenario: Scenario,
    pub(super) broker: Broker,
    pub(super) replicas: Vec<Replica>,
    pub(super) audit: Audit,
    pub(super) roster: Roster,
    pub(super) seats: Seats,
    pub(super) bells: Bells,
    pub(super) balance: Balance,
    pub(super) now: Time,
    pub(super) history: Option<VecDeque<String>>,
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
            roster: Roster::new(&scenario),
            seats: Seats::default(),
            bells: Bells::default(),
            balance: Balance::new(&scenario),
            now: Time::ZERO,
            history: recorded.then(VecDeque::new),
            workers_made: 0,
            epoch: Instant::now(),
            due: BTreeMap::new(),
            planned: scenario.messages.len() as u64,
            scenario,
        }
    }

    pub(super) fn run(&mut self) -> Verdict {
        self.plan_publish(0);
        for (time, fault) in self.scenario.faults.clone() {
            self.at(time, Step::Fault(fault));
        }
        for replica in 0..self.replicas.len() {
            self.within(self.scenario.latency * 10, Step::Start { replica, process: true });
        }
        self.at(TICK, Step::Tick);
        if self.scenario.group.is_some() {
            self.at(Time::ZERO, Step::Inspect);
        }

        while let Some(((time, _), step)) = self.due.pop_first() {
            self.now = time;
            match step {
                Step::Publish(number) => {
                    self.publish(number);
                    self.plan_publish(number + 1);
                }
                Step::Fault(fault) => self.disturb(fault),
                Step::Start { replica, process } => self.start(replica, process)?,
                Step::Worker(id, step) => self.step_worker(id, step)?,
                Step::Broker(step) => self.step_broker(step)?,
                Step::Seat(replica, term, step) => self.step_seat(replica, term, step)?,
                Step::Vacate(term, seat) => self.seats.vacate(term, seat),
                Step::Inspect => self.inspect()?,
                Step::Tick
                    if self.broker.len() == 0 && self.audit.is_finished() && self.is_at_rest() =>
                {
                    return self.check_dependency();
                }
                Step::Tick if self.now > self.audit.progressed + PATIENCE => {
                    return Err(format!("stuck, with {} in the queue", self.broker.len()));
                }
                Step::Tick => {
                    self.check_sharing()?;
                    self.check_dependency()?;
                    self.at(self.now + TICK, Step::Tick);
                }
            }
            self.hear_bells();
        }
        Ok(())
    }

    /// One at a time, which keeps `due` small. Each goes ahead of all else that is due with it.
    fn plan_publish(&mut self, number: usize) {
        if let Some(message) = self.scenario.messages.get(number) {
            self.due.insert((message.sent, number as u64), Step::Publish(number));
        }
    }

    fn disturb(&mut self, fault: Fault) {
        self.log(format_args!("{fault:?}"));
        let newcomer = if let Fault::Join(replica) = fault { Some(replica) } else { None };
        self.balance.disturbed(newcomer, self.now);
        match fault {
            Fault::Dismiss(replica) => self.roster.dismiss(replica),
            Fault::Join(replica) => {
                if let Some(process) = self.roster.recall(replica) {
                    self.at(self.now, Step::Start { replica, process });
                }
            }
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
            if history.len() == LONGEST_HISTORY {
                history.pop_front();
            }
            history.push_back(format!("{:10.5} {line}", self.now.as_secs_f64()));
        }
    }
}
