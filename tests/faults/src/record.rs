//! What the run itself saw. The rest of the evidence is in the journals.

use std::{ops::Range, process::ExitStatus};

use crate::{
    journal::{Attempt, ProcessId, Series, Time},
    schedule::Kind,
    traffic::Label,
    walk::Event,
};

#[derive(Default)]
pub struct Record {
    pub replicas: usize,
    /// From the first message to the end of the last fault.
    pub span: Range<Time>,
    pub faults: Vec<(Time, Kind)>,
    /// The faults of a run with partitions.
    pub changes: Vec<Change>,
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
        &self.lives[call.process.expect("an attempt of the fleet")].member
    }

    /// The times in which the process that made an attempt may have lost a connection.
    pub fn disconnections_of(&self, attempt: &Attempt) -> impl Iterator<Item = &Range<Time>> {
        let own = self.member_of(attempt);
        (self.disconnections.iter())
            .filter(move |lost| lost.member.as_ref().is_none_or(|member| member == own))
            .map(|lost| &lost.span)
    }
}

/// Something after which the replicas must share the partitions evenly.
pub struct Change {
    pub event: Event,
    /// From just before it until the run last looked at the shares.
    pub span: Range<Time>,
    /// The replicas that it stopped or killed.
    pub ended: Vec<ProcessId>,
    /// The replicas that should be at work after it.
    pub live: Vec<ProcessId>,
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
