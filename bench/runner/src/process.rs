//! A contestant's process: a job goes in, a report comes out.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use contest::{Job, Report, Step};
use nix::{time::clock_getcpuclockid, unistd::Pid};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::peer::Program;

/// Killed when dropped.
#[derive(Debug)]
pub struct Process {
    pub program: Program,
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
        Ok(Self { program, child, jobs, reports })
    }

    pub async fn run(&mut self, job: &Job) -> Result<Report> {
        let line = self.ask(job).await?;
        serde_json::from_str(&line).with_context(|| format!("not a report: {line}"))
    }

    pub async fn step(&mut self, job: &Job, step: Step) -> Result<()> {
        let line = self.ask(&Job { step, ..job.clone() }).await?;
        ensure!(line == Step::DONE, "not an answer to {step:?}: {line}");
        Ok(())
    }

    async fn ask(&mut self, job: &Job) -> Result<String> {
        self.jobs.write_all(format!("{job}\n").as_bytes()).await?;
        self.reports.next_line().await?.context("it ended without a report")
    }

    /// User and system time of all threads so far.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(clock_getcpuclockid(self.id()?)?.now()?.into())
    }

    /// The largest resident size so far. `getrusage` would not do: its peak survives an `exec`,
    /// and so includes the runner's own.
    pub fn peak_memory_kb(&self) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id()?))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        Ok(peak.context("it has ended")?.trim_end_matches("kB").trim().parse()?)
    }

    fn id(&self) -> Result<Pid> {
        Ok(Pid::from_raw(self.child.id().context("it has ended")?.try_into()?))
    }
}
