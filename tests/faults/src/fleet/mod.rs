//! The replicas and the publisher, kept running as an orchestrator would.

mod member;
mod process;

use std::{
    cell::{Cell, RefCell, RefMut},
    convert::Infallible,
    ops::Range,
    path::Path,
    time::Duration,
};

use harness::Cluster;
use tokio::time::sleep;

use self::{
    member::{Member, Role},
    process::Process,
};
use crate::{
    Options,
    journal::{ProcessId, Series},
    programs::{Instruction, Notice},
    record::{Life, Signal},
    traffic::{BUSY, ORDERED, SERIAL, SHARED},
    wait::as_soon_as,
};

pub const PUBLISHER: &str = "publisher";
/// No fault ends this replica or the publisher, so that a leak has the whole run to show.
pub const SURVIVOR: usize = 0;

pub fn replica(index: usize) -> String {
    format!("replica-{index}")
}

/// The journals that never fall silent while all is well, each with the queue that it depends on.
pub fn flows(replicas: usize) -> Vec<(Series, &'static str)> {
    let sends = BUSY.map(|queue| (Series::sends(queue), queue));
    let single_active = [ORDERED, SERIAL].map(|queue| (Series::calls(queue), queue));
    let shared = (0..replicas).map(|index| (Series::calls(SHARED).by(&replica(index)), SHARED));
    sends.into_iter().chain(single_active).chain(shared).collect()
}

/// Faults and [`supervise`](Self::supervise) share it, on one task.
pub struct Fleet<'a> {
    /// The replicas, and then the publisher.
    pub members: Vec<Member>,
    /// All that were ever started, by their ids.
    processes: RefCell<Vec<Process>>,
    /// The least time of a call, which a replacement must learn too.
    slowness: Cell<Duration>,
    folder: &'a Path,
    options: Options,
}

impl<'a> Fleet<'a> {
    pub fn new(cluster: &Cluster, folder: &'a Path, options: Options) -> Self {
        let role = |index| if index == SURVIVOR { Role::Survivor } else { Role::Replica };
        let members = (0..options.replicas.into())
            .map(|index| Member::new(replica(index), role(index), cluster))
            .chain([Member::new(PUBLISHER.to_owned(), Role::Publisher, cluster)])
            .collect();
        Self { members, processes: RefCell::default(), slowness: Cell::default(), folder, options }
    }

    pub fn replicas(&self) -> Range<usize> {
        0..self.publisher()
    }

    pub fn publisher(&self) -> usize {
        self.options.replicas.into()
    }

    pub fn start(&self, index: usize) {
        let (member, mut processes) = (&self.members[index], self.processes.borrow_mut());
        let command = member.command(processes.len(), self.folder, self.options);
        let mut process = Process::spawn(index, &member.name, command);
        if !self.slowness.get().is_zero() {
            process.tell(Instruction::SlowDown(self.slowness.get()));
        }
        processes.push(process);
    }

    /// Listens to the processes, and restarts each replica that dies without a signal from the run.
    /// A new publisher would use the same numbers again.
    pub async fn supervise(&self) -> Infallible {
        loop {
            let mut dead = Vec::new();
            for process in self.processes.borrow_mut().iter_mut().filter(|p| p.is_running()) {
                process.observe();
                if !process.is_running() && process.life.signal.is_none() {
                    dead.push(process.index);
                }
            }
            dead.retain(|index| self.replicas().contains(index));
            dead.into_iter().for_each(|index| self.start(index));
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// A member's newest process. An older one may still be stopping.
    fn current(&self, index: usize) -> RefMut<'_, Process> {
        let id = self.current_id(index);
        RefMut::map(self.processes.borrow_mut(), |processes| &mut processes[id])
    }

    pub fn current_id(&self, index: usize) -> ProcessId {
        let processes = self.processes.borrow();
        processes.iter().rposition(|process| process.index == index).expect("a started member")
    }

    pub fn tell(&self, index: usize, instruction: Instruction) {
        self.current(index).tell(instruction);
    }

    pub fn slow_down(&self, least: Duration) {
        self.slowness.set(least);
        self.replicas().for_each(|index| self.tell(index, Instruction::SlowDown(least)));
    }

    pub fn signal(&self, index: usize, signal: Signal) {
        self.current(index).signal(signal);
    }

    /// Starts the replacement without waiting for a graceful stop to end.
    pub fn replace(&self, index: usize, signal: Signal) {
        self.signal(index, signal);
        self.start(index);
    }

    /// Waits until every start, stop and instruction is complete.
    pub async fn settle(&self) -> Result<(), String> {
        let unsettled = || -> Vec<String> {
            let processes = self.processes.borrow();
            processes.iter().filter(|p| !p.is_settled()).map(|p| p.life.member.clone()).collect()
        };
        let complaint = "a start, a stop or an instruction is not complete";
        let outcome = as_soon_as(complaint, || unsettled().is_empty()).await;
        outcome.map_err(|what| format!("{what}: {:?}", unsettled()))
    }

    /// How often each member's processes have given a notice.
    pub fn times_heard(&self, notice: Notice) -> Vec<usize> {
        let mut times = vec![0; self.members.len()];
        for process in self.processes.borrow().iter() {
            times[process.index] += process.times_heard(notice);
        }
        times
    }

    /// The replica that last finished a call on a queue.
    pub fn last_active(&self, queue: &str) -> usize {
        let written = |&index: &usize| {
            Series::calls(queue).by(&self.members[index].name).last_written(self.folder)
        };
        self.replicas().max_by_key(written).expect("a replica")
    }

    pub fn started(&self) -> usize {
        self.processes.borrow().len()
    }

    pub fn lives(&self) -> Vec<Life> {
        self.processes.borrow().iter().map(|process| process.life.clone()).collect()
    }
}
