//! `rabbit-listener check`. Only `api` and `report` do I/O.

mod api;
mod audit;
mod cure;
mod finding;
mod pattern;
mod permissions;
mod policy;
mod report;
mod routing;
mod rules;
mod setup;
mod shell;
mod snapshot;
mod subjects;
#[cfg(test)]
mod tests;

use std::io;

use clap::{Args, builder::NonEmptyStringValueParser};
use rabbit_listener::{TlsSettings, cli_support};

use self::{api::Api, audit::Request, finding::Risk};
use crate::{Stop, args::Connection};

#[derive(Args)]
pub(crate) struct Arguments {
    /// A queue, or a group of partitions such as `accounts.billing` [default: every queue]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    queue: Option<String>,
    /// The management API, as http[s]://[user:password@]host:port
    #[arg(long, env = "MANAGEMENT_URL", hide_env_values = true, value_name = "URL")]
    management_url: Option<String>,
    /// The parking queue, if it is not <QUEUE>.dlq
    #[arg(long, value_name = "PARKING_QUEUE", requires = "queue")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    park_in: Option<String>,
    /// The service's user, if it is not the one in the broker's URL
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// Do not look for this kind of risk; can be repeated
    #[arg(long, value_name = "RISK", value_delimiter = ',')]
    allow: Vec<Risk>,
    /// How long each management URL has to answer everything
    #[arg(long, value_name = "TIME", default_value = "30s")]
    timeout: humantime::Duration,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(arguments: Arguments, connection: Connection) -> Result<(), Stop> {
    let Arguments { queue, management_url, park_in, user, allow, timeout, json } = arguments;
    let mut settings = connection.settings()?;
    // The files are for the management API, whether or not AMQP is encrypted too.
    let tls: TlsSettings = std::mem::take(&mut settings.tls);
    let login = cli_support::login(settings).map_err(|error| Stop::Usage(error.to_string()))?;
    let urls = management_url.filter(|urls| !urls.trim().is_empty()).ok_or_else(|| {
        Stop::Usage("name the management API with --management-url or MANAGEMENT_URL".into())
    })?;
    let named = !login.external && !tls.external_auth && !login.username.is_empty();
    let user = user.or_else(|| named.then(|| login.username.clone()));

    let api = Api::new(&urls, &login, &tls).map_err(Stop::Usage)?;
    let snapshot = api.snapshot(&login.vhost, user.as_deref(), *timeout).await;
    let snapshot = snapshot.map_err(Stop::Unchecked)?;
    let request = Request { queue, park_in, allowed: allow };
    let outcome = audit::audit(&snapshot, &request).map_err(Stop::Unchecked)?;

    match report::print(&mut io::stdout().lock(), &snapshot, &outcome, json) {
        // The exit code must tell of a risk even if nobody reads about it.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Stop::Unchecked(format!("cannot write the output: {error}")))
        }
        _ if !outcome.findings.is_empty() => Err(Stop::AtRisk),
        _ if !outcome.unchecked.is_empty() => {
            Err(Stop::Unchecked("not everything could be checked".into()))
        }
        _ => Ok(()),
    }
}
