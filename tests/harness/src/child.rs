//! Worker processes that a test can read from, signal and kill.

use std::{
    io::{BufRead, BufReader, Read, Write},
    process::{self, Command, ExitStatus, Stdio},
    thread,
    time::Duration,
};

use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use crate::PATIENCE;

/// A process that is killed on drop.
///
/// Its stderr joins the test's captured output. Its stdin is a pipe that stays open, so a worker
/// that exits at the end of its input cannot outlive even a killed test.
#[derive(Debug)]
pub struct Child {
    process: process::Child,
    lines: mpsc::UnboundedReceiver<String>,
}

impl Child {
    /// Starts a command, as in `Child::spawn(Command::new(path).env("AMQP_URL", rabbit.url()))`.
    pub fn spawn(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
        let (sender, lines) = mpsc::unbounded_channel();
        let id = process.id();
        for_each_line(process.stdout.take(), move |line| drop(sender.send(line)));
        for_each_line(process.stderr.take(), move |line| eprintln!("[{id}] {line}"));
        Self { process, lines }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Its next line of output, or `None` at the end. Panics after [`PATIENCE`].
    pub async fn line(&mut self) -> Option<String> {
        timeout(PATIENCE, self.lines.recv()).await.expect("the child prints a line or exits")
    }

    /// Skips to the first line that contains `text`, and returns it. Panics after [`PATIENCE`].
    pub async fn line_containing(&mut self, text: &str) -> String {
        let search = async {
            while let Some(line) = self.lines.recv().await {
                if line.contains(text) {
                    return line;
                }
            }
            panic!("the child ended its output without {text:?}");
        };
        let found = timeout(PATIENCE, search).await;
        found.unwrap_or_else(|_| panic!("the child did not print {text:?} within {PATIENCE:?}"))
    }

    /// The unread lines that have arrived so far.
    pub fn lines_so_far(&mut self) -> Vec<String> {
        std::iter::from_fn(|| self.lines.try_recv().ok()).collect()
    }

    /// Every unread line up to the end of its output.
    pub async fn remaining_lines(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        while let Some(line) = self.line().await {
            lines.push(line);
        }
        lines
    }

    /// Writes a line to its input. One that has exited misses it, as it would a signal.
    pub fn write_line(&mut self, line: &str) {
        let _ = writeln!(self.process.stdin.as_ref().expect("a piped stream"), "{line}");
    }

    /// Sends SIGKILL and waits until it is gone. What it printed can still be read.
    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Sends SIGTERM.
    pub fn terminate(&mut self) {
        self.signal("TERM");
    }

    /// Sends a signal such as `"INT"`, `"STOP"` or `"CONT"`, unless it has exited.
    pub fn signal(&mut self, name: &str) {
        // Once it is reaped, its id may belong to another process.
        if self.status().is_none() {
            let kill = ["-c", r#"kill -s "$0" "$1""#, name, &self.id().to_string()];
            let status = Command::new("sh").args(kill).status().expect("run sh");
            assert!(status.success(), "cannot send SIG{name}");
        }
    }

    /// How it ended, or `None` while it runs.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.process.try_wait().expect("poll the child")
    }

    /// Waits until it ends. Panics after [`PATIENCE`].
    pub async fn wait(&mut self) -> ExitStatus {
        let exit = async {
            loop {
                match self.status() {
                    Some(status) => return status,
                    None => sleep(Duration::from_millis(10)).await,
                }
            }
        };
        timeout(PATIENCE, exit).await.expect("the child exits")
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Reads on a thread, so that a child never blocks on a pipe that the test is not reading.
fn for_each_line(pipe: Option<impl Read + Send + 'static>, take: impl Fn(String) + Send + 'static) {
    let reader = BufReader::new(pipe.expect("a piped stream"));
    thread::spawn(move || {
        for line in reader.split(b'\n').map_while(Result::ok) {
            take(String::from_utf8_lossy(&line).into_owned());
        }
    });
}
