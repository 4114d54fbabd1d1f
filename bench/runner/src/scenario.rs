//! The shape of a row in the table of scenarios.

use contest::{Job, Work};

use crate::peer::Peer;

/// Counts are multiples of this, so that no listener waits for its last batch to fill.
const COUNT_STEP: u64 = 250;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Classic,
    Quorum,
    /// A quorum queue, reached through a proxy that adds delay.
    Far,
    /// A classic queue, reached over TLS.
    Tls,
    /// The scripted peer, which leaves the client as the limit.
    Scripted,
}

impl Server {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Classic => "RabbitMQ, classic queue",
            Self::Quorum => "RabbitMQ, quorum queue",
            Self::Far => "RabbitMQ 10 ms away, quorum queue",
            Self::Tls => "RabbitMQ over TLS, classic queue",
            Self::Scripted => "client-bound: a scripted peer, not a broker",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: &'static str,
    pub title: &'static str,
    pub server: Server,
    /// All but the address, the variant and the count.
    pub job: Job,
    /// The first is the one that ratios compare the others with.
    pub entries: Vec<Entry>,
}

/// A contestant in a scenario.
#[derive(Clone, Debug)]
pub struct Entry {
    pub peer: Peer,
    pub variant: &'static str,
    pub count: u64,
}

impl Entry {
    pub fn name(&self) -> String {
        format!("{}/{}", self.peer.name, self.variant)
    }

    pub fn is_named(&self, name: &str) -> bool {
        name == self.peer.name || name == self.name()
    }

    /// The other outboxes have no keys.
    pub fn keeps_key_order(&self) -> bool {
        self.peer.name.starts_with("ours")
    }

    pub fn scale(&mut self, factor: f64, work: Work) {
        let step = if work.is_outbox() { 1 } else { COUNT_STEP };
        self.count = ((self.count as f64 * factor) as u64).max(1).next_multiple_of(step);
    }
}

impl Scenario {
    pub fn new(name: &'static str, title: &'static str, server: Server, job: Job) -> Self {
        Self { name, title, server, job, entries: Vec::new() }
    }

    /// Enters a variant of a peer, with the number of messages that it gets in each run.
    pub fn with(mut self, peer: Peer, variant: &'static str, count: u64) -> Self {
        self.entries.push(Entry { peer, variant, count });
        self
    }

    pub fn job_for(&self, entry: &Entry) -> Job {
        Job { variant: entry.variant.into(), count: entry.count, ..self.job.clone() }
    }

    /// A run that is not measured, and is repeated until its rate is level. A JIT needs many more
    /// messages than a measured run has, so it leaves out the waits and, where possible, the broker.
    pub fn warm_up_for(&self, entry: &Entry) -> (Server, Job) {
        let (server, count) = match self.job.work {
            Work::Request => (self.server, 30_000),
            work if work.is_outbox() => (self.server, 3_000),
            Work::Retry | Work::Send => (Server::Scripted, 50_000),
            _ if self.server == Server::Scripted => (self.server, entry.count),
            _ => (Server::Scripted, 300_000),
        };
        (server, Job { count, wait_ms: 0, ..self.job_for(entry) })
    }

    /// Messages a second if nothing but the listener took time.
    pub fn ideal_rate(&self) -> Option<f64> {
        let job = &self.job;
        (job.work == Work::Keyed).then(|| job.concurrency as f64 / job.wait().as_secs_f64())
    }
}
