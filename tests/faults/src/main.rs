//! Moves numbered messages through a three-node cluster while it breaks things, and then audits
//! what happened. The README describes the method.

mod audit;
mod client;
mod fleet;
mod journal;
mod partitions;
mod probe;
mod programs;
mod quiet;
mod record;
mod run;
mod schedule;
mod shares;
mod traffic;
mod wait;
mod walk;

use std::process::ExitCode;

use clap::{Args, Parser, value_parser};

/// A seeded fault run against a three-node RabbitMQ cluster on loopback. The defaults inject every
/// kind of fault once.
#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    program: Option<programs::Program>,
}

#[derive(Args, Clone, Copy)]
struct Options {
    /// Chooses the faults, their order and their targets, and the messages that fail
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The least number of messages; traffic goes on until the last fault is over
    #[arg(long, default_value_t = 20_000, value_parser = value_parser!(u64).range(1..=100_000_000))]
    #[arg(default_value_if("partitions", "true", "9000"))]
    messages: u64,
    /// The number of faults, not counting the listeners' errors and panics
    #[arg(long, default_value_t = schedule::KINDS as u16, value_parser = value_parser!(u16).range(1..))]
    #[arg(default_value_if("partitions", "true", "12"))]
    faults: u16,
    /// The number of processes that consume
    #[arg(long, default_value_t = 24, value_parser = value_parser!(u16).range(3..=100))]
    #[arg(default_value_if("partitions", "true", "16"))]
    replicas: u16,
    /// Makes the replicas ack before they call the listener, which the audit must catch
    #[arg(long)]
    ack_on_receipt: bool,
    /// Runs 64 partitions instead; the defaults are then 9000 messages, 12 faults and 1 to 16 replicas
    #[arg(long, conflicts_with = "ack_on_receipt")]
    partitions: bool,
    /// Gives the partitions three nodes instead of one, and kills nodes too
    #[arg(long, requires = "partitions")]
    cluster: bool,
    /// Makes the replicas compete for the partitions' messages, which the audit must catch
    #[arg(long, requires = "partitions")]
    competing: bool,
    /// Keeps the journals and logs of a run that passes, too
    #[arg(long)]
    keep: bool,
}

// Two threads keep a replica light, and still let its tasks race.
#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    let Cli { options, program } = Cli::parse();
    if let Some(program) = program {
        program.run(options).await;
        return ExitCode::SUCCESS;
    }
    let mut folder = tempfile::TempDir::with_prefix("faults-").expect("create a folder");
    // A run that panics leaves its evidence too.
    folder.disable_cleanup(true);
    eprintln!("journals and logs: {}", folder.path().display());

    let report = if options.partitions {
        audit::partitions(run::partitions(options, folder.path()).await, folder.path())
    } else {
        audit::audit(run::run(options, folder.path()).await, folder.path())
    };
    println!("\nseed {}: {report}", options.seed);
    folder.disable_cleanup(options.keep || !report.passed());
    if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
