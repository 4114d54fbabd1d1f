//! A contestant's process: a job goes in, a report comes out.

use std::process::Stdio;

use anyhow::{Context, Result};
use contest::{Job, Report};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::peer::Program;

/// Killed when dropped.
#[derive(Debug)]
pub struct Process {
    child: Child,
    jobs: ChildStdin,
    reports: Lines<BufReader<ChildStdout>>,
}

impl Process {
    pub fn start(program: Program) -> Result<Self> {
        let mut command = Command::from(program.command());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().with_context(|| format!("cannot start {program:?}"))?;
        let jobs = child.stdin.take().expect("stdin is piped");
        let reports = BufReader::new(child.stdout.take().expect("stdout is piped")).lines();
        Ok(Self { child, jobs, reports })
    }

    pub async fn run(&mut self, job: &Job) -> Result<Report> {
        self.jobs.write_all(format!("{job}\n").as_bytes()).await?;
        let line = self.reports.next_line().await?.context("it ended without a report")?;
        serde_json::from_str(&line).with_context(|| format!("not a report: {line}"))
    }

    /// The largest resident size so far. `getrusage` would not do: its peak survives an `exec`,
    /// and so includes the runner's own.
    pub fn peak_memory_kb(&self) -> Result<u64> {
        let id = self.child.id().context("it has ended")?;
        let status = std::fs::read_to_string(format!("/proc/{id}/status"))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        Ok(peak.context("it has ended")?.trim_end_matches("kB").trim().parse()?)
    }
}
