//! Files of JSON lines. Each line is one unbuffered write, so it survives a SIGKILL of its writer.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Microseconds on the clock that all processes share.
pub type Time = u64;

pub fn now() -> Time {
    micros(SystemTime::UNIX_EPOCH.elapsed().expect("a clock after 1970"))
}

pub const fn micros(duration: Duration) -> Time {
    duration.as_micros() as Time
}

/// A send or a listener call that has ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u64,
    pub began: Time,
    pub ended: Time,
    pub outcome: Outcome,
    /// For a call, how often the broker had had the message returned.
    pub returns: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Failed,
    Panicked,
}

/// What a process holds: the amounts of [`RESOURCES`].
pub type Sample = [u64; 4];
pub const RESOURCES: [&str; 4] = ["KiB", "tasks", "threads", "descriptors"];

/// The journals whose file names start alike.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series(String);

impl Series {
    pub fn sends(queue: &str) -> Self {
        Self(format!("sends.{queue}"))
    }

    pub fn probes(queue: &str) -> Self {
        Self(format!("probes.{queue}"))
    }

    pub fn calls(queue: &str) -> Self {
        Self(format!("calls.{queue}"))
    }

    pub fn samples() -> Self {
        Self("samples".to_owned())
    }

    /// Narrows it to one process, in all its runs.
    pub fn by(self, process: &str) -> Self {
        Self(format!("{}.{process}", self.0))
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    /// Opens this process's journal.
    pub fn open(&self, folder: &Path) -> Journal {
        let path = folder.join(format!("{}.{}", self.0, std::process::id()));
        Journal(File::options().create(true).append(true).open(path).expect("open a journal"))
    }

    /// The entries of each run of a process. A kill may have cut the last line short.
    pub fn runs<T: DeserializeOwned>(&self, folder: &Path) -> Vec<Vec<T>> {
        let read = |path| {
            let file = BufReader::new(File::open(path).expect("open a journal"));
            file.lines().map_while(|line| serde_json::from_str(&line.ok()?).ok()).collect()
        };
        self.files(folder).map(read).collect()
    }

    /// The attempts of all runs, in the order in which they ended.
    pub fn attempts(&self, folder: &Path) -> Vec<Attempt> {
        let mut attempts = self.runs::<Attempt>(folder).concat();
        attempts.sort_by_key(|attempt| attempt.ended);
        attempts
    }

    pub fn bytes(&self, folder: &Path) -> u64 {
        self.files(folder).map(|path| path.metadata().expect("a journal's size").len()).sum()
    }

    fn files(&self, folder: &Path) -> impl Iterator<Item = PathBuf> {
        let prefix = format!("{}.", self.0);
        fs::read_dir(folder)
            .expect("list the journals")
            .map(|entry| entry.expect("list the journals"))
            .filter(move |entry| entry.file_name().to_string_lossy().starts_with(&prefix))
            .map(|entry| entry.path())
    }
}

pub struct Journal(File);

impl Journal {
    pub fn write(&self, entry: &impl Serialize) {
        let mut line = serde_json::to_vec(entry).expect("plain data");
        line.push(b'\n');
        (&self.0).write_all(&line).expect("write to a journal");
    }

    /// Notes an attempt that ends now.
    pub fn note(&self, number: u64, began: Time, outcome: Outcome) {
        self.write(&Attempt { number, began, ended: now(), outcome, returns: 0 });
    }
}
