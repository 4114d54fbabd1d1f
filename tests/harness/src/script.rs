//! The conversation with `scripts/servers --serve`.

use std::{
    collections::HashMap,
    ffi::OsStr,
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
    sync::{Arc, Mutex, OnceLock},
};

use crate::background::blocking;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/servers");

/// A running script. Its servers end when its stdin closes: on drop, or with this process.
#[derive(Debug)]
pub(crate) struct Script {
    process: Mutex<Process>,
    announced: HashMap<String, String>,
}

impl Script {
    /// Blocks until the service is ready.
    pub(crate) fn launch(service: &str, env: &[(&str, &OsStr)]) -> Result<Arc<Self>, String> {
        let mut child = Command::new("bash")
            .args([PATH, "--serve", service])
            .env_remove("RABBITMQ_NODES")
            .env_remove("RABBITMQ_EXTRA")
            .envs(env.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| format!("cannot run {PATH}: {error}"))?;
        let stdout = BufReader::new(child.stdout.take().expect("stdout is piped"));
        let mut process = Process { child, stdout };
        let announced = process
            .reply()
            .map_err(|error| format!("cannot start {service}: {error}"))?
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        Ok(Arc::new(Self { process: Mutex::new(process), announced }))
    }

    pub(crate) fn announced(&self, name: &str) -> Option<&str> {
        self.announced.get(name).map(String::as_str)
    }

    /// Sends one command and returns its output. Commands run one at a time.
    pub(crate) async fn command(self: &Arc<Self>, words: &[&str]) -> String {
        let words: Vec<_> = words.iter().map(|word| word.replace(['\t', '\n'], " ")).collect();
        let line = words.join("\t");
        let script = self.clone();
        blocking(move || {
            let mut process = script.process.lock().unwrap();
            let stdin = process.child.stdin.as_mut().expect("stdin is piped");
            writeln!(stdin, "{line}")
                .map_err(|error| error.to_string())
                .and_then(|()| process.reply())
                .map_err(|error| format!("`{line}` failed: {error}"))
        })
        .await
    }
}

#[derive(Debug)]
struct Process {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Process {
    fn reply(&mut self) -> Result<String, String> {
        let mut output = String::new();
        for line in (&mut self.stdout).split(b'\n').map_while(Result::ok) {
            match &*String::from_utf8_lossy(&line) {
                "ok" => return Ok(output),
                "failed" => return Err(output),
                line => output.extend([line.strip_prefix(' ').unwrap_or(line), "\n"]),
            }
        }
        Err("scripts/servers exited; its reason is on stderr".to_owned())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // `wait` closes stdin first.
        let _ = self.child.wait();
    }
}

/// A script that all tests share. A failed launch is remembered, so that the rest fail at once.
pub(crate) struct Shared(OnceLock<Result<Arc<Script>, String>>);

impl Shared {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub(crate) async fn get(
        &'static self,
        launch: impl FnOnce() -> Result<Arc<Script>, String> + Send + 'static,
    ) -> Arc<Script> {
        blocking(move || self.0.get_or_init(launch).clone()).await
    }
}
