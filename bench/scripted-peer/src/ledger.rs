//! What all connections share: the messages yet to deliver, and the count of what came back.

use std::sync::{Mutex, MutexGuard};

use contest::{Job, Work};

/// What clients have done so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub acked: u64,
    pub published: u64,
}

#[derive(Debug)]
pub(crate) struct Ledger {
    pub job: Job,
    pub tally: Tally,
    names: Vec<String>,
    /// The stamp at the head of each queue.
    heads: Vec<u64>,
}

impl Ledger {
    pub fn new(job: &Job) -> Self {
        let first = if job.work == Work::Send { job.count } else { 0 };
        Self {
            job: job.clone(),
            tally: Tally::default(),
            names: job.queue_names(),
            heads: (first..first + job.queues).collect(),
        }
    }

    pub fn lock(shared: &Mutex<Self>) -> MutexGuard<'_, Self> {
        shared.lock().expect("a connection panicked")
    }

    /// `None` for any other name, which stands for a queue that is always empty.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|known| known == name)
    }

    pub fn depth(&self, queue: usize) -> u64 {
        self.job.count.saturating_sub(self.heads[queue]).div_ceil(self.job.queues)
    }

    /// Takes the next message of a queue and gives its stamp.
    pub fn take(&mut self, queue: usize) -> Option<u64> {
        let stamp = self.heads[queue];
        (stamp < self.job.count).then(|| {
            self.heads[queue] += self.job.queues;
            stamp
        })
    }
}
