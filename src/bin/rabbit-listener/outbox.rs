//! `rabbit-listener outbox`.

use std::{
    io::{self, Write},
    time::Duration,
};

use clap::{Args, Subcommand};
use futures::TryStreamExt;
use rabbit_listener::{
    Destination, Message,
    outbox::{
        Outbox, OutboxDatabase, Refused, RefusedMessage,
        sqlx::{self, Connection, pool::PoolOptions},
    },
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{
    Stop, confirm,
    output::{self, Listed},
    say,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// The database, as postgres://user:password@host:port/name or sqlite:FILE
    #[arg(long, global = true, env = "DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
}

#[derive(Subcommand)]
enum Action {
    /// Show refused messages, oldest first
    List(Selection),
    /// Have a relay try refused messages again at once
    Retry {
        #[command(flatten)]
        selection: Selection,
        /// Only show what would be retried
        #[arg(long, short = 'n')]
        dry_run: bool,
    },
    /// Delete refused messages unsent, so that the later ones of their keys go on
    Drop {
        #[command(flatten)]
        selection: Selection,
        /// Only show what would be dropped
        #[arg(long, short = 'n')]
        dry_run: bool,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
struct Selection {
    /// Only the message with this id; can be repeated
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(Arguments { action, database_url }: Arguments) -> Result<(), Stop> {
    let no_database =
        || Stop::Usage("name the database with --database-url or DATABASE_URL".into());
    let url = database_url.filter(|url| !url.trim().is_empty()).ok_or_else(no_database)?;
    if let Action::Drop { dry_run: false, yes: false, .. } = action {
        confirm::needs_terminal("drop")?;
    }
    match url.split_once(':').map(|(scheme, _)| scheme) {
        #[cfg(feature = "postgres")]
        Some("postgres" | "postgresql") => run_on::<sqlx::Postgres>(&url, &action).await,
        #[cfg(feature = "sqlite")]
        Some("sqlite") => run_on::<sqlx::Sqlite>(&url, &action).await,
        _ => Err(Stop::Usage(
            "the database's URL must begin with postgres:// or sqlite:, and the command must be \
             built with the feature of that name"
                .into(),
        )),
    }
}

async fn run_on<DB: OutboxDatabase>(url: &str, action: &Action) -> Result<(), Stop> {
    // A pool tries again when a connection is refused, and keeps the reason to itself.
    let connect = async {
        DB::Connection::connect(url).await?.close().await?;
        PoolOptions::<DB>::new().max_connections(1).connect_lazy(url)
    };
    let failed = |why: String| Stop::Failed(format!("cannot connect to the database: {why}"));
    let pool = timeout(CONNECT_TIMEOUT, connect)
        .await
        .map_err(|_| failed(format!("no answer within {CONNECT_TIMEOUT:?}")))?
        .map_err(|error| failed(error.to_string()))?;
    let outcome = act(Outbox::new(pool.clone()).refused(), action).await;
    // The work is done, whether or not the server hears the goodbye.
    let _ = timeout(Duration::from_secs(1), pool.close()).await;
    outcome
}

async fn act(mut refused: Refused<impl OutboxDatabase>, action: &Action) -> Result<(), Stop> {
    let (Action::List(selection)
    | Action::Retry { selection, .. }
    | Action::Drop { selection, .. }) = action;
    let Selection { ids, json } = selection;
    if !ids.is_empty() {
        refused = refused.with_ids(ids);
    }
    let (verb, count) = match action {
        Action::List(_) => return list(&refused, *json, "Found").await,
        Action::Retry { dry_run: true, .. } => return list(&refused, *json, "Would retry").await,
        Action::Drop { dry_run: true, .. } => return list(&refused, *json, "Would drop").await,
        Action::Retry { .. } => ("Retried", refused.retry().await?),
        Action::Drop { yes: true, .. } => ("Dropped", refused.discard().await?),
        Action::Drop { .. } => ("Dropped", drop_if_agreed(refused).await?),
    };
    let summary = if *json {
        json!({ verb.to_lowercase(): count }).to_string()
    } else {
        format!("{verb} {}.", messages(count))
    };
    Ok(writeln!(io::stdout(), "{summary}")?)
}

async fn list(refused: &Refused<impl OutboxDatabase>, json: bool, verb: &str) -> Result<(), Stop> {
    let mut count = 0;
    let listing = refused.list().inspect_ok(|_| count += 1);
    output::list(listing, json, |text| writeln!(io::stdout(), "{text}")).await?;
    say(&format!("{verb} {}.", messages(count)));
    Ok(())
}

/// What is refused while the question waits was not agreed to.
async fn drop_if_agreed(refused: Refused<impl OutboxDatabase>) -> Result<u64, Stop> {
    let ids = async || {
        let ids = refused.list().map_ok(|one| one.message.id().map(str::to_owned));
        ids.try_collect::<Vec<_>>().await
    };
    let agreed = ids().await?;
    if agreed.is_empty() {
        return Ok(0);
    }
    confirm::deletion(&messages(agreed.len() as u64)).await?;
    // A row that cannot be read has no id to be picked by.
    if agreed.contains(&None) && ids().await? == agreed {
        return Ok(refused.discard().await?);
    }
    Ok(refused.with_ids(agreed.into_iter().flatten()).discard().await?)
}

fn messages(count: u64) -> String {
    output::counted(count, "refused message")
}

impl Listed for RefusedMessage {
    const HEADINGS: &[&str] = &["AGE", "TRIES", "EXCHANGE", "ROUTING KEY"];

    fn cells(&self) -> Vec<Option<String>> {
        let age = humantime::format_duration(Duration::from_secs(self.age.as_secs()));
        let exchange = self.destination().map(Destination::exchange_name);
        vec![
            Some(age.to_string()),
            Some(self.attempts.to_string()),
            exchange.filter(|name| !name.is_empty()).map(str::to_owned),
            self.destination().map(|destination| destination.routing_key().to_owned()),
        ]
    }

    fn fields(&self) -> Value {
        json!({ "age_seconds": self.age.as_secs(), "attempts": self.attempts, "key": self.message.key() })
    }

    fn message(&self) -> &Message {
        &self.message
    }

    fn destination(&self) -> Option<&Destination> {
        self.destination.as_ref()
    }

    fn error(&self) -> Option<&str> {
        Some(&self.error)
    }
}
