//! The listener's side of every kind of work, and the clocks around it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cpu_time::ProcessTime;
use tokio::sync::SetOnce;

use crate::{Job, Report, Work, payload};

/// Counts messages, and times the section from the first to the last.
///
/// Connecting and closing fall outside that section.
#[derive(Debug)]
pub struct Meter {
    job: Job,
    handled: AtomicU64,
    first: OnceLock<(Instant, ProcessTime)>,
    last: SetOnce<(Instant, ProcessTime)>,
    notes: Mutex<Notes>,
}

#[derive(Debug, Default)]
struct Notes {
    latencies_us: Vec<u64>,
    failed_once: HashSet<u64>,
    busy_keys: HashSet<u64>,
    latest_by_key: HashMap<u64, u64>,
    out_of_order: u64,
}

/// The failure that [`Work::Retry`] asks for.
#[derive(Debug)]
pub struct PlannedFailure;

impl std::fmt::Display for PlannedFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("planned failure")
    }
}

impl std::error::Error for PlannedFailure {}

impl Meter {
    pub(crate) fn new(job: Job) -> Self {
        Self {
            job,
            handled: AtomicU64::new(0),
            first: OnceLock::new(),
            last: SetOnce::new(),
            notes: Mutex::default(),
        }
    }

    /// Counts one confirm, one reply, or one message whose body is no longer at hand.
    pub fn tick(&self) {
        let handled = self.handled.fetch_add(1, Relaxed) + 1;
        let clocks = || (Instant::now(), ProcessTime::now());
        if handled == 1 {
            self.first.get_or_init(clocks);
        }
        if handled == self.job.count {
            self.last.set(clocks()).expect("one message is the last");
        }
    }

    /// The listener of [`Work::Drain`] and [`Work::Latency`].
    pub fn handle(&self, body: &[u8]) {
        if self.job.work == Work::Latency {
            let latency = payload::now_us().saturating_sub(payload::stamp_of(body));
            self.notes().latencies_us.push(latency);
        }
        self.tick();
    }

    /// The listener of [`Work::Retry`].
    pub fn handle_or_fail(&self, body: &[u8]) -> Result<(), PlannedFailure> {
        let stamp = payload::stamp_of(body);
        if stamp % 100 == 50 && self.notes().failed_once.insert(stamp) {
            return Err(PlannedFailure);
        }
        self.tick();
        Ok(())
    }

    /// The listener of [`Work::Keyed`]. The run fails if calls of a key overlap or swap.
    pub async fn handle_slowly(&self, body: &[u8]) {
        let stamp = payload::stamp_of(body);
        let key = payload::key_of(stamp);
        {
            let mut notes = self.notes();
            let overlaps = !notes.busy_keys.insert(key);
            let swapped = notes.latest_by_key.insert(key, stamp) > Some(stamp);
            notes.out_of_order += u64::from(overlaps || swapped);
        }
        tokio::time::sleep(self.job.wait()).await;
        self.notes().busy_keys.remove(&key);
        self.tick();
    }

    /// Resolves once every message of the job is counted.
    pub async fn finished(&self) {
        self.last.wait().await;
    }

    pub(crate) fn report(&self) -> Result<Report> {
        let handled = self.handled.load(Relaxed);
        let section = self.first.get().zip(self.last.get());
        let (first, last) = section.with_context(|| format!("stopped after {handled} messages"))?;
        let notes = std::mem::take(&mut *self.notes());
        ensure!(notes.out_of_order == 0, "{} calls broke key order", notes.out_of_order);
        Ok(Report {
            handled,
            wall_ns: last.0.duration_since(first.0).as_nanos().try_into()?,
            cpu_ns: last.1.duration_since(first.1).as_nanos().try_into()?,
            latencies_us: notes.latencies_us,
        })
    }

    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().expect("nothing panics while holding the notes")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meter(count: u64) -> Meter {
        Meter::new(Job { count, json: true, ..Job::default() })
    }

    #[test]
    fn one_message_in_a_hundred_fails_once() {
        let meter = meter(300);
        let fails = |stamp: &u64| meter.handle_or_fail(&payload::body(&meter.job, *stamp)).is_err();
        let failed: Vec<u64> = (0..300).filter(fails).collect();
        assert_eq!(failed.len(), 3);
        assert!(meter.report().is_err());
        assert!(!failed.iter().any(fails));
        assert_eq!(meter.report().unwrap().handled, 300);
    }

    #[tokio::test]
    async fn swapping_two_messages_of_a_key_fails_the_run() {
        let twin = (1..).find(|&n| payload::key_of(n) == payload::key_of(0)).unwrap();
        for (stamps, in_order) in [([0, twin], true), ([twin, 0], false)] {
            let meter = meter(2);
            for stamp in stamps {
                meter.handle_slowly(&payload::body(&meter.job, stamp)).await;
            }
            assert_eq!(meter.report().is_ok(), in_order);
        }
    }
}
