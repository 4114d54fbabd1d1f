//! Replicas that are processes, so that they can crash, be killed and be measured.

use std::{cell::RefCell, time::Duration};

use harness::{Child, eventually_within};

use crate::support::example;

/// How to run `tests/workers/replica.rs`, which explains the fields.
#[derive(Clone, Copy, Default)]
pub(super) struct Program {
    pub(super) settings: &'static str,
    pub(super) shape: &'static str,
}

impl Program {
    pub(super) fn with(settings: &'static str) -> Self {
        Self { settings, shape: "" }
    }

    pub(super) fn shaped(self, shape: &'static str) -> Self {
        Self { shape, ..self }
    }

    pub(super) fn spawn(self, url: &str) -> Replica {
        let variables = [("AMQP_URL", url), ("SETTINGS", self.settings), ("SHAPE", self.shape)];
        let process = Child::spawn(example("replica").envs(variables));
        Replica { process: RefCell::new(process), lines: RefCell::default() }
    }
}

/// A process, and all that it has printed.
pub(super) struct Replica {
    process: RefCell<Child>,
    lines: RefCell<Vec<String>>,
}

impl Replica {
    pub(super) fn lines(&self) -> Vec<String> {
        let mut lines = self.lines.borrow_mut();
        lines.extend(self.process.borrow_mut().lines_so_far());
        lines.clone()
    }

    /// The rest of each line that starts with `word`.
    pub(super) fn printed(&self, word: &str) -> Vec<String> {
        let rest = |line: &String| Some(line.strip_prefix(word)?.strip_prefix(' ')?.to_owned());
        self.lines().iter().filter_map(rest).collect()
    }

    pub(super) fn handled(&self) -> Vec<String> {
        self.printed("end")
    }

    /// The most calls that have run at once.
    pub(super) fn most_at_once(&self) -> usize {
        let (mut running, mut most) = (0, 0);
        for line in self.lines() {
            running += usize::from(line.starts_with("begin "));
            running -= usize::from(line.starts_with("end "));
            most = most.max(running);
        }
        most
    }

    /// Waits for a line that starts with `start`, and returns it.
    pub(super) async fn until_printed(&self, limit: Duration, start: &str) -> String {
        let find = || self.lines().into_iter().find(|line| line.starts_with(start));
        let what = format!("the replica prints {start:?}");
        eventually_within(limit, &what, || async { find().is_some() }).await;
        find().unwrap()
    }

    /// From now on `hold` succeeds.
    pub(super) fn release(&self) {
        self.process.borrow_mut().write_line("release");
    }

    pub(super) fn has_died(&self) -> bool {
        self.process.borrow_mut().status().is_some()
    }

    /// Sends SIGKILL, unless it has died, and reads its output to the end.
    pub(super) async fn kill(&mut self) {
        let process = self.process.get_mut();
        process.kill();
        self.lines.get_mut().extend(process.remaining_lines().await);
    }

    /// The most memory that it has had resident, in MiB.
    #[cfg(target_os = "linux")]
    pub(super) fn peak_memory(&self) -> u64 {
        let path = format!("/proc/{}/status", self.process.borrow().id());
        let status = std::fs::read_to_string(path).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let kibibytes = peak.expect("the replica is alive").trim_end_matches("kB").trim();
        kibibytes.parse::<u64>().unwrap() / 1024
    }
}
