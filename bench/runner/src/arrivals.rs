//! Checks the messages that come out of an outbox, and notes how late each is. It does no I/O.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use contest::{Job, payload};

#[derive(Debug)]
pub struct Arrivals<'a> {
    job: &'a Job,
    ordered: bool,
    seen: HashSet<u64>,
    latest_by_key: HashMap<u64, u64>,
    pub latencies_us: Vec<u64>,
}

impl<'a> Arrivals<'a> {
    pub fn new(job: &'a Job, ordered: bool) -> Self {
        let (seen, latest_by_key, latencies_us) = Default::default();
        Self { job, ordered, seen, latest_by_key, latencies_us }
    }

    pub fn are_complete(&self) -> bool {
        self.seen.len() as u64 == self.job.count
    }

    pub fn note(&mut self, body: &[u8], now_us: u64) -> Result<()> {
        let job = self.job;
        ensure!(body.len() == job.body_size, "a body had {} bytes", body.len());
        let stamp = payload::stamp_of(body);
        ensure!(self.seen.insert(stamp), "message {stamp} came twice");
        let overtaken = self.latest_by_key.insert(job.key_of(stamp), stamp) > Some(stamp);
        ensure!(!(self.ordered && overtaken), "message {stamp} broke key order");
        if job.is_paced() {
            let latency = now_us.checked_sub(stamp + job.delay_ms * 1_000);
            self.latencies_us.push(latency.context("a message came early")?);
        } else {
            ensure!(stamp < job.count, "message {stamp} was never written");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(job: &Job, ordered: bool, stamps: &[u64]) -> bool {
        let mut arrivals = Arrivals::new(job, ordered);
        stamps.iter().all(|&stamp| arrivals.note(&payload::body(job, stamp), 5_000).is_ok())
            && arrivals.are_complete()
    }

    #[test]
    fn each_message_must_come_once() {
        let job = Job { count: 2, ..Job::default() };
        assert!(passes(&job, false, &[1, 0]));
        for stamps in [&[0][..], &[0, 0, 1], &[0, 2]] {
            assert!(!passes(&job, false, stamps));
        }
    }

    #[test]
    fn a_key_must_keep_its_order_where_that_is_promised() {
        let job = Job { count: 2, keys: 1, ..Job::default() };
        assert!(passes(&job, true, &[0, 1]) && passes(&job, false, &[1, 0]));
        assert!(!passes(&job, true, &[1, 0]));
    }

    #[test]
    fn a_scheduled_message_must_not_come_early() {
        let job = Job { count: 1, wait_ms: 1, delay_ms: 2, ..Job::default() };
        assert!(passes(&job, true, &[3_000]));
        assert!(!passes(&job, true, &[3_001]));
    }
}
