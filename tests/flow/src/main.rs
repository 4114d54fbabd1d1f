//! Takes orders through three services while it kills them, the broker and PostgreSQL, and then
//! audits their tables. `docs/guarantees.md` describes the method.

mod audit;
mod clients;
mod plan;
mod replicas;
mod run;
mod service;
mod tables;

use std::process::ExitCode;

use clap::{Args, Parser, Subcommand, value_parser};

/// Orders through three services with an inbox and an outbox each, on loopback. The defaults kill
/// each replica, the broker and PostgreSQL once.
#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Args, Clone, Copy)]
struct Options {
    /// Chooses the customers, the requests that roll back, and what is killed when
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The number of orders that commit; about a tenth as many more roll back
    #[arg(long, default_value_t = 3_000, value_parser = value_parser!(u32).range(100..=10_000_000))]
    orders: u32,
    /// How often each replica, the broker and PostgreSQL are killed [default: once for each 20,000
    /// orders, rounded up]
    #[arg(long, value_parser = value_parser!(u32).range(..=1_000))]
    rounds: Option<u32>,
    /// Publishes straight from inside each transaction, which the audit must catch
    #[arg(long)]
    direct: bool,
    /// Keeps the logs of a run that passes, too
    #[arg(long)]
    keep: bool,
}

#[derive(Subcommand)]
enum Role {
    /// One replica, as the run starts it
    #[command(hide = true)]
    Serve(service::Launch),
}

// Two threads keep a replica light, and still let its tasks race.
#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<ExitCode> {
    let Cli { options, role } = Cli::parse();
    if let Some(Role::Serve(launch)) = role {
        return service::serve(launch, options.direct).await.map(|()| ExitCode::SUCCESS);
    }
    let mut logs = tempfile::TempDir::with_prefix("flow-")?;
    // A run that panics leaves its logs too.
    logs.disable_cleanup(true);
    eprintln!("logs: {}", logs.path().display());

    let report = run::run(options, logs.path()).await;
    println!("{report}");
    logs.disable_cleanup(options.keep || !report.passed());
    Ok(if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
