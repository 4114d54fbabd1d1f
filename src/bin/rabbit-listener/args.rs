//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use rabbit_listener::{Broker, BrokerSettings, parked::Parked};

use crate::Stop;

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, declined or found a risk, 2 wrong usage, \
     3 could not check, 130 interrupted.";

/// Tools for the queues and the outbox of a rabbit-listener service
#[derive(Parser)]
#[command(name = "rabbit-listener", version, after_help = EXIT_CODES)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) connection: Connection,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Report how the broker could lose, reorder or stall a queue's messages, and the cures
    #[command(after_help = EXIT_CODES)]
    Check(crate::check::Arguments),
    /// List, correct, replay or delete the messages that failed in a queue
    #[command(subcommand)]
    Parked(Action),
    /// List, retry or drop the messages of an outbox that the broker has refused
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    Outbox(crate::outbox::Arguments),
}

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Show parked messages, and leave them parked
    List(Selection),
    /// Send parked messages back to the queue that they failed in
    Replay {
        #[command(flatten)]
        selection: Selection,
        /// Give the one selected message this body, uncompressed; `-` reads stdin
        #[arg(long, value_name = "FILE")]
        body: Option<PathBuf>,
        /// Only show what would be replayed
        #[arg(long, short = 'n')]
        dry_run: bool,
    },
    /// Delete parked messages for good
    Purge {
        #[command(flatten)]
        selection: Selection,
        /// Only show what would be deleted
        #[arg(long, short = 'n')]
        dry_run: bool,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
pub(crate) struct Selection {
    /// The queue that the messages failed in, such as `orders` for those in `orders.dlq`
    pub(crate) queue: String,
    /// The parking queue, if it is not <QUEUE>.dlq
    #[arg(long, value_name = "PARKING_QUEUE")]
    from: Option<String>,
    /// With --from, also the messages that do not say where they failed, such as Spring AMQP's
    #[arg(long, requires = "from")]
    unmarked: bool,
    /// Only the message with this id; can be repeated
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// Only messages whose error contains this text
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    error: Option<String>,
    /// Only the first so many
    #[arg(long, value_name = "COUNT")]
    limit: Option<u64>,
    /// Print one JSON object a line
    #[arg(long)]
    pub(crate) json: bool,
}

impl Selection {
    pub(crate) fn on(&self, broker: &Broker) -> Parked {
        let mut parked = broker.parked(&self.queue).at_most(self.limit.unwrap_or(u64::MAX));
        if let Some(parking_queue) = &self.from {
            parked = parked.in_queue(parking_queue);
        }
        if self.unmarked {
            parked = parked.including_unmarked();
        }
        if !self.ids.is_empty() {
            parked = parked.with_ids(&self.ids);
        }
        if let Some(text) = &self.error {
            parked = parked.with_error(text);
        }
        parked
    }
}

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Connection {
    /// The broker, as amqp[s]://user:password@host:port/vhost
    #[arg(long, global = true, env = "AMQP_URL", hide_env_values = true)]
    url: Option<String>,
    /// A PEM file of the CAs to trust in place of the system's
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// A PEM file with the client's certificate
    #[arg(long, global = true, value_name = "FILE")]
    cert_file: Option<PathBuf>,
    /// A PEM file with the client's key, if it is not in the certificate's file
    #[arg(long, global = true, value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
    /// Log in with the client's certificate and no password
    #[arg(long, global = true, requires = "cert_file")]
    external_auth: bool,
}

impl Connection {
    /// There is no default broker, so that a forgotten variable cannot purge the wrong one.
    pub(crate) fn settings(self) -> Result<BrokerSettings, Stop> {
        let no_broker = || Stop::Usage("name the broker with --url or AMQP_URL".to_owned());
        let url = self.url.filter(|url| !url.trim().is_empty()).ok_or_else(no_broker)?;
        let mut settings = BrokerSettings::from(url);
        let tls = &mut settings.tls;
        (tls.ca_file, tls.cert_file, tls.key_file) = (self.ca_file, self.cert_file, self.key_file);
        tls.external_auth = self.external_auth;
        Ok(settings)
    }
}
