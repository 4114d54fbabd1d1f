//! The `rabbit-listener` command.

#![forbid(unsafe_code)]

mod args;
mod check;
mod confirm;
mod correct;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod outbox;
mod output;
mod parked;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;
use rabbit_listener::{Broker, Error, shutdown_signal};

use self::args::{Action, Cli, Command, Connection};

/// Why the command did not finish.
enum Stop {
    Failed(String),
    Usage(String),
    /// A check has reported a risk.
    AtRisk,
    /// A check found no risk, but could not look everywhere.
    Unchecked(String),
    Interrupted,
    /// Whoever read the output has seen enough.
    PipeClosed,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::PipeClosed,
            _ => Self::Failed(format!("cannot write the output: {error}")),
        }
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() => {
            say(&error.to_string());
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    let (code, text) = match run(cli).await {
        Ok(()) | Err(Stop::PipeClosed) => return ExitCode::SUCCESS,
        Err(Stop::AtRisk) => return ExitCode::FAILURE,
        Err(Stop::Failed(text)) => (1, text),
        Err(Stop::Usage(text)) => (2, text),
        Err(Stop::Unchecked(text)) => (3, text),
        Err(Stop::Interrupted) => (130, "interrupted".to_owned()),
    };
    say(&format!("error: {text}"));
    ExitCode::from(code)
}

async fn run(Cli { command, connection }: Cli) -> Result<(), Stop> {
    match command {
        Command::Check(arguments) => interruptible(check::run(arguments, connection)).await,
        Command::Parked(action) => run_parked(action, connection).await,
        #[cfg(any(feature = "postgres", feature = "sqlite"))]
        Command::Outbox(arguments) => interruptible(outbox::run(arguments)).await,
    }
}

async fn interruptible(work: impl Future<Output = Result<(), Stop>>) -> Result<(), Stop> {
    tokio::select! {
        biased;
        () = shutdown_signal() => Err(Stop::Interrupted),
        outcome = work => outcome,
    }
}

async fn run_parked(action: Action, connection: Connection) -> Result<(), Stop> {
    let settings = connection.settings()?;
    parked::check(&action)?;
    // Before the scan, since another scan of the same queue may be writing it to stdin.
    let body = match &action {
        Action::Replay { body: Some(path), .. } => Some(correct::read_body(path)?),
        _ => None,
    };
    let broker = Broker::connect(settings).await?;
    let tally = parked::Tally::default();
    let outcome = interruptible(parked::run(&broker, &action, body, &tally)).await;
    // This lets a scan that was cut short settle its page.
    broker.close().await;
    tally.finish(&action, outcome)
}

/// Writes to stderr. An error can quote an argument, and a misplaced URL holds a password.
fn say(text: &str) {
    let mut text = text.to_owned();
    for argument in std::env::args_os() {
        let argument = argument.to_string_lossy();
        if argument.contains("://") || argument.contains("password=") {
            let flags = ["--url=", "--database-url=", "--management-url="];
            let url =
                flags.iter().find_map(|flag| argument.strip_prefix(flag)).unwrap_or(&argument);
            text = text.replace(url, "<URL>").replace(&url.escape_debug().to_string(), "<URL>");
        }
    }
    for line in text.lines() {
        // With stderr closed, there is nobody to tell.
        let _ = writeln!(io::stderr(), "{}", output::inert(line));
    }
}
