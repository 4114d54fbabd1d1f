//! One process of the fleet, and what the run has told it and heard from it.

use std::process::Command;

use harness::Child;

use crate::{
    programs::{Instruction, Notice},
    record::{Life, Signal},
};

pub struct Process {
    /// Its member's place in the fleet.
    pub index: usize,
    pub life: Life,
    child: Child,
    told: usize,
    heard: Vec<Notice>,
}

impl Process {
    pub fn spawn(index: usize, member: &str, mut command: Command) -> Self {
        let life = Life { member: member.to_owned(), signal: None, status: None };
        Self { index, life, child: Child::spawn(&mut command), told: 0, heard: Vec::new() }
    }

    pub fn is_running(&self) -> bool {
        self.life.status.is_none()
    }

    /// Takes in what it has said, and whether it has ended.
    pub fn observe(&mut self) {
        let lines = self.child.lines_so_far();
        self.heard
            .extend(lines.iter().filter_map(|line| serde_json::from_str::<Notice>(line).ok()));
        self.life.status = self.child.status();
    }

    pub fn times_heard(&self, notice: Notice) -> usize {
        self.heard.iter().filter(|&&heard| heard == notice).count()
    }

    /// Whether it has done all that it was started, told or signalled to do.
    pub fn is_settled(&self) -> bool {
        !self.is_running()
            || (self.life.signal.is_none()
                && self.heard.contains(&Notice::Ready)
                && self.times_heard(Notice::Obeyed) == self.told)
    }

    pub fn tell(&mut self, instruction: Instruction) {
        self.child.write_line(&serde_json::to_string(&instruction).expect("plain data"));
        self.told += 1;
    }

    pub fn signal(&mut self, signal: Signal) {
        self.life.signal = Some(signal);
        match signal {
            Signal::Terminate => self.child.terminate(),
            Signal::Kill => self.child.kill(),
        }
    }
}
