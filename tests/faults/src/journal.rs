//! Files of JSON lines. Each line is one unbuffered append, so it survives a SIGKILL of its writer,
//! and a process can share a file with its replacement.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::traffic::Label;

/// Microseconds on the clock that all processes share.
pub type Time = u64;

pub fn now() -> Time {
    micros(SystemTime::UNIX_EPOCH.elapsed().expect("a clock after 1970"))
}

pub const fn micros(duration: Duration) -> Time {
    duration.as_micros() as Time
}

/// Numbers the processes in the order of their starts. The system's ids can be used again.
pub type ProcessId = usize;

/// A send or a listener call that has ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub label: Label,
    pub began: Time,
    pub ended: Time,
    pub outcome: Outcome,
    /// `None` for the run's own client.
    pub process: Option<ProcessId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Failed,
    Panicked,
    /// The library dropped the call.
    Abandoned,
    /// The call is about to abort its process.
    Crashed,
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

    pub fn all_calls() -> Self {
        Self("calls".to_owned())
    }

    pub fn samples() -> Self {
        Self("samples".to_owned())
    }

    /// The most KiB that a process has had resident.
    pub fn peaks() -> Self {
        Self("peaks".to_owned())
    }

    /// Narrows it to one member of the fleet, in all its processes.
    pub fn by(self, member: &str) -> Self {
        Self(format!("{}.{member}", self.0))
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    pub fn open(&self, folder: &Path, process: Option<ProcessId>) -> Journal {
        let path = folder.join(format!("{}.jsonl", self.0));
        let file = File::options().create(true).append(true).open(path).expect("open a journal");
        Journal { file, process }
    }

    /// Leaves out a line that a kill has cut short.
    pub fn entries<T: DeserializeOwned>(&self, folder: &Path) -> Vec<T> {
        let lines = |path| BufReader::new(File::open(path).expect("open a journal")).lines();
        let parse = |line: io::Result<String>| serde_json::from_str(&line.expect("a line")).ok();
        self.files(folder).flat_map(lines).filter_map(parse).collect()
    }

    /// The attempts, in the order in which they ended.
    pub fn attempts(&self, folder: &Path) -> Vec<Attempt> {
        let mut attempts = self.entries::<Attempt>(folder);
        attempts.sort_by_key(|attempt| attempt.ended);
        attempts
    }

    pub fn last_written(&self, folder: &Path) -> Option<SystemTime> {
        self.files(folder).filter_map(|path| path.metadata().ok()?.modified().ok()).max()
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

/// Reads a series while it grows.
pub struct Tail {
    series: Series,
    offsets: HashMap<PathBuf, u64>,
}

impl Tail {
    pub fn new(series: Series) -> Self {
        Self { series, offsets: HashMap::new() }
    }

    /// The attempts that are new since the last call. A journal's last line waits until it is whole.
    pub fn news(&mut self, folder: &Path) -> Vec<Attempt> {
        let mut news = Vec::new();
        for path in self.series.files(folder) {
            let mut file = File::open(&path).expect("open a journal");
            let (offset, mut text) = (self.offsets.entry(path).or_default(), String::new());
            file.seek(SeekFrom::Start(*offset)).expect("seek in a journal");
            file.read_to_string(&mut text).expect("read a journal");
            let mut end = *offset;
            for line in text.split_inclusive('\n') {
                end += line.len() as u64;
                if let Ok(attempt) = serde_json::from_str(line) {
                    news.push(attempt);
                    *offset = end;
                }
            }
        }
        news
    }
}

pub struct Journal {
    file: File,
    process: Option<ProcessId>,
}

impl Journal {
    pub fn write(&self, entry: &impl Serialize) {
        // The break comes first, so that a line that was cut short does not spoil the next.
        let mut line = vec![b'\n'];
        serde_json::to_writer(&mut line, entry).expect("plain data");
        (&self.file).write_all(&line).expect("write to a journal");
    }

    /// Notes an attempt that ends now.
    pub fn note(&self, label: Label, began: Time, outcome: Outcome) {
        self.write(&Attempt { label, began, ended: now(), outcome, process: self.process });
    }
}
