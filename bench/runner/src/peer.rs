//! The programs that compete, and how each is built and started.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// As `--peers` and the tables name it.
    pub name: &'static str,
    pub program: Program,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    /// A package of this workspace. Each run gets a new process.
    Cargo(&'static str),
    /// A Maven project. One process is warmed up, and serves all rounds of a scenario.
    Java { folder: &'static str, options: &'static [&'static str] },
    /// The folder of a Go module. Each run gets a new process.
    Go(&'static str),
    /// A program that has been built elsewhere.
    Built(&'static Path),
}

/// The `bench` folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the runner is in a workspace")
}

pub fn target() -> PathBuf {
    root().join("target")
}

impl Program {
    pub fn needs_warm_up(self) -> bool {
        matches!(self, Self::Java { .. })
    }

    pub fn build(self) -> Result<()> {
        let mut command = Command::new("nice");
        match self {
            // One package at a time, or Cargo would give each the features that any other asks for.
            Self::Cargo(package) => command
                .args(["cargo", "build", "--release", "--package", package, "--target-dir"])
                .arg(target())
                .current_dir(root()),
            Self::Java { folder, .. } => command
                .args(["mvn", "--quiet", "--batch-mode", "compile", "dependency:copy-dependencies"])
                .current_dir(root().join(folder)),
            Self::Go(folder) => command
                .args(["go", "build", "-buildvcs=false", "-o"])
                .arg(target().join(folder))
                .current_dir(root().join(folder)),
            Self::Built(_) => return Ok(()),
        };
        // The standard output is kept for the tables.
        let status = command.stdin(Stdio::null()).stdout(std::io::stderr()).status();
        ensure!(status.context("cannot start the build")?.success(), "the build failed");
        Ok(())
    }

    pub fn command(self) -> Command {
        match self {
            Self::Cargo(package) => Command::new(target().join("release").join(package)),
            Self::Go(folder) => Command::new(target().join(folder)),
            Self::Built(path) => Command::new(path),
            Self::Java { folder, options } => {
                let mut java = Command::new("java");
                java.args(options)
                    .args(["-cp", "target/classes:target/dependency/*", "bench.Main"])
                    .current_dir(root().join(folder));
                java
            }
        }
    }
}
