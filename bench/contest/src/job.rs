//! The line that a contestant reads, and the line that it writes.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::payload;

/// What a contestant has to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Work {
    /// Empty the queues with a listener that does nothing, and allow it `concurrency` calls at once.
    #[default]
    Drain,
    /// Send persistent messages to the queue, with `concurrency` of them unconfirmed at a time.
    Send,
    /// Serve the queue with an echo, and call it from `concurrency` callers.
    Request,
    /// Drain with `concurrency` calls in flight, in order for each key; a call takes `wait_ms`.
    Keyed,
    /// Drain, retrying after `wait_ms` the one message in a hundred that fails once.
    Retry,
    /// Listen to a queue that the runner feeds slowly with messages that say when they were sent.
    Latency,
    /// Write to an outbox, and only then start its relay.
    Backlog,
    /// Write to an outbox while the same process relays it.
    Live,
    /// Write to an outbox while another process relays it.
    Apart,
}

impl Work {
    /// Such work comes in [`Step`]s, and the runner measures it.
    pub fn is_outbox(self) -> bool {
        matches!(self, Self::Backlog | Self::Live | Self::Apart)
    }
}

/// A part of the work on an outbox. Each is a job of its own, and is answered with [`Step::DONE`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// Connect, and create the tables.
    #[default]
    Open,
    /// Commit `count` messages from `concurrency` writers, `batch` in each transaction. With
    /// `wait_ms`, a writer begins one that often, and a stamp is the time.
    Write,
    /// Start relaying to the queue, with confirms.
    Relay,
    /// Stop relaying, and disconnect.
    Close,
}

impl Step {
    pub const DONE: &str = "done";
}

/// One run of one contestant, written as a URL query so that any language reads it easily.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub url: String,
    /// The PEM file of the CA that an `amqps://` URL needs.
    pub ca_file: String,
    /// The Redis or PostgreSQL server, or the SQLite file, of a job that needs one.
    pub store_url: String,
    pub work: Work,
    pub step: Step,
    /// Which of its configurations the contestant uses; only the contestant interprets it.
    pub variant: String,
    /// How many messages, over all queues.
    pub count: u64,
    /// The name of the first queue. The runner declares all of them.
    pub queue: String,
    pub queues: u64,
    pub body_size: usize,
    /// Whether a body is a [`payload::Order`] in JSON.
    pub json: bool,
    /// Whether messages carry an id, a timestamp, a content type and headers.
    pub properties: bool,
    /// For contestants that have no default of their own worth measuring.
    pub prefetch: u16,
    pub concurrency: usize,
    pub wait_ms: u64,
    /// How many messages an outbox's writer puts in a transaction.
    pub batch: usize,
    /// How many keys an outbox's messages have, up to [`payload::KEYS`].
    pub keys: u64,
    /// How far ahead an outbox's messages are scheduled.
    pub delay_ms: u64,
}

impl Default for Job {
    fn default() -> Self {
        Self {
            url: String::new(),
            ca_file: String::new(),
            store_url: String::new(),
            work: Work::Drain,
            step: Step::Open,
            variant: String::new(),
            count: 0,
            queue: "bench".into(),
            queues: 1,
            body_size: 256,
            json: false,
            properties: false,
            prefetch: 250,
            concurrency: 1,
            wait_ms: 0,
            batch: 1,
            keys: payload::KEYS,
            delay_ms: 0,
        }
    }
}

impl Job {
    /// The queues in order. Message `n` belongs to queue `n % queues`.
    pub fn queue_names(&self) -> Vec<String> {
        let others = (1..self.queues).map(|index| format!("{}-{index}", self.queue));
        std::iter::once(self.queue.clone()).chain(others).collect()
    }

    pub fn wait(&self) -> Duration {
        Duration::from_millis(self.wait_ms)
    }

    /// Whether an outbox's writers keep a pace, and stamp messages with the time.
    pub fn is_paced(&self) -> bool {
        self.wait_ms > 0
    }

    /// The key of a message in an outbox.
    pub fn key_of(&self, stamp: u64) -> u64 {
        payload::key_of(stamp) % self.keys
    }

    /// The number that ends a variant such as `prefetch-1000`.
    pub fn variant_prefetch(&self) -> anyhow::Result<u16> {
        let digits = self.variant.strip_prefix("prefetch-").unwrap_or_default();
        digits.parse().map_err(|_| self.unsupported())
    }

    /// The error for a variant or a kind of work that the contestant does not have.
    pub fn unsupported(&self) -> anyhow::Error {
        anyhow::anyhow!("no variant {:?} for {:?}", self.variant, self.work)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_urlencoded::to_string(self).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Job {
    type Err = serde_urlencoded::de::Error;

    fn from_str(line: &str) -> Result<Self, Self::Err> {
        serde_urlencoded::from_str(line)
    }
}

/// What a contestant measured from its first message to its last, written as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// Counted until the contestant has stopped, so that duplicates show.
    pub handled: u64,
    pub wall_ns: u64,
    /// User and system time of all threads.
    pub cpu_ns: u64,
    /// For [`Work::Latency`], one for each message, in order of arrival.
    pub latencies_us: Vec<u64>,
}
