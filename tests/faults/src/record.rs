//! What the run itself saw. The rest of the evidence is in the journals.

use std::{ops::Range, process::ExitStatus};

use crate::{
    journal::{Attempt, Series, Time},
    schedule::Kind,
    traffic::Label,
};

#[derive(Default)]
pub struct Record {
    pub replicas: usize,
    /// From the first message to the end of the last fault.
    pub span: Range<Time>,
    pub faults: Vec<(Time, Kind)>,
    pub outages: Vec<Outage>,
    pub disconnections: Vec<Disconnection>,
    /// Every process that was started, by its id.
    pub lives: Vec<Life>,
    /// What was in the parking queues.
    pub parked: Vec<Label>,
    /// The rest of what was in them: the probe's messages, which are healthy too.
    pub parked_unlabelled: usize,
    /// Hangs, and what was amiss at the end.
    pub incidents: Vec<String>,
}

impl Record {
    pub fn member_of(&self, call: &Attempt) -> &str {
        &self.lives[call.process.expect("only the fleet calls listeners")].member
    }
}

/// A time in which a flow could not be served, for a reason that the probe does not meet.
pub struct Outage {
    /// `None` stands for all of them.
    pub flow: Option<Series>,
    pub span: Range<Time>,
}

/// From a fault that ends connections until traffic has resumed.
pub struct Disconnection {
    /// `None` stands for all of them.
    pub member: Option<String>,
    pub span: Range<Time>,
}

#[derive(Clone)]
pub struct Life {
    pub member: String,
    /// What the run sent it.
    pub signal: Option<Signal>,
    /// `None` if it never ended.
    pub status: Option<ExitStatus>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Terminate,
    Kill,
}
