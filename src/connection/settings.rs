//! How to reach the broker.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Deserializer};
use tokio_rustls::rustls::ClientConfig;

use super::{CredentialsProvider, Secret, url_list::split_urls};
use crate::{
    Error, ErrorKind,
    amqp::{Pem, client_config},
    error::ensure,
    lenient,
};

/// Everything that [`Broker::connect`](crate::Broker::connect) can be told. A URL converts to it,
/// and any serde format can load it.
///
/// ```
/// # use rabbit_listener::BrokerSettings;
/// let mut settings = BrokerSettings::from("amqps://mq-1.example, amqps://mq-2.example");
/// settings.username = Some("billing".into());
/// settings.password = Some("p@ss/word#1".into());
/// ```
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BrokerSettings {
    /// The brokers to try. The default is `amqp://localhost`. A URL can name several hosts, as in
    /// `amqp://user:password@one:5672,two:5672/vhost`.
    ///
    /// A URL's query can set `heartbeat` (seconds), `connection_timeout` (milliseconds),
    /// `frame_max`, `channel_max` and `auth_mechanism`, and wins over the settings below.
    #[serde(alias = "url", deserialize_with = "urls")]
    pub urls: Vec<Secret>,
    /// Whether each connection starts at a random URL, which spreads load over a cluster. On by
    /// default.
    #[serde(deserialize_with = "lenient::one")]
    pub shuffle: bool,
    /// Replaces the user name in the URLs.
    #[serde(deserialize_with = "lenient::optional")]
    pub username: Option<String>,
    /// Replaces the password in the URLs. It needs no escaping.
    pub password: Option<Secret>,
    /// Replaces the virtual host in the URLs. It needs no escaping.
    #[serde(deserialize_with = "lenient::optional")]
    pub vhost: Option<String>,
    /// Replaces every other user name and password.
    #[serde(skip)]
    pub credentials: Option<Arc<dyn CredentialsProvider>>,
    /// Starts the name of each connection in the management UI. The default is the program's name
    /// and its process id.
    #[serde(deserialize_with = "lenient::optional")]
    pub connection_name: Option<String>,
    /// A connection that is silent for twice this long is dead. The default is 15 s.
    #[serde(deserialize_with = "lenient::one")]
    pub heartbeat: Duration,
    /// The time that each URL gets to connect and log in. The default is 5 s.
    #[serde(deserialize_with = "lenient::one")]
    pub connect_timeout: Duration,
    /// The limit on a send, a request or any other call to the broker. The default is 30 s.
    #[serde(deserialize_with = "lenient::one")]
    pub timeout: Duration,
    /// How long connecting and starting a container keep trying before they fail. The default is
    /// zero, so that a typo fails the deploy at once. Later faults are retried for ever.
    #[serde(deserialize_with = "lenient::one")]
    pub startup_wait: Duration,
    /// The limit on a whole shutdown: stopping the containers, and then
    /// [closing](crate::Broker::close). It also cuts a longer
    /// [`stop_timeout`](crate::ContainerSettings::stop_timeout) short. Unset, it is 25 s or
    /// `timeout`, whichever is less, unless a container's `stop_timeout` is more.
    #[serde(deserialize_with = "lenient::optional")]
    pub shutdown_timeout: Option<Duration>,
    /// For `amqps://`.
    pub tls: TlsSettings,
}

impl Default for BrokerSettings {
    fn default() -> Self {
        Self {
            urls: vec!["amqp://localhost".into()],
            shuffle: true,
            username: None,
            password: None,
            vhost: None,
            credentials: None,
            connection_name: None,
            heartbeat: Duration::from_secs(15),
            connect_timeout: Duration::from_secs(5),
            timeout: Duration::from_secs(30),
            startup_wait: Duration::ZERO,
            shutdown_timeout: None,
            tls: TlsSettings::default(),
        }
    }
}

impl BrokerSettings {
    /// Sets [`credentials`](Self::credentials).
    #[must_use]
    pub fn with_credentials(self, provider: impl CredentialsProvider) -> Self {
        Self { credentials: Some(Arc::new(provider)), ..self }
    }
}

/// One URL, or several with commas, semicolons or white space between them.
impl From<&str> for BrokerSettings {
    fn from(urls: &str) -> Self {
        Self { urls: split_urls(urls).into_iter().map(Secret::from).collect(), ..Self::default() }
    }
}

impl From<&String> for BrokerSettings {
    fn from(urls: &String) -> Self {
        urls.as_str().into()
    }
}

impl From<String> for BrokerSettings {
    fn from(urls: String) -> Self {
        urls.as_str().into()
    }
}

fn urls<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Secret>, D::Error> {
    Ok(lenient::split_list(deserializer, split_urls)?.into_iter().map(Secret::from).collect())
}

/// Whom to trust and how to prove who we are. With nothing set, `amqps://` trusts the system's
/// roots. Files are read for each new connection, so a renewed certificate needs no restart.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TlsSettings {
    /// A PEM file of the CAs to trust in place of the system's.
    #[serde(deserialize_with = "lenient::optional")]
    pub ca_file: Option<PathBuf>,
    /// A PEM file with the client's certificate and its chain.
    #[serde(deserialize_with = "lenient::optional")]
    pub cert_file: Option<PathBuf>,
    /// A PEM file with the client's private key. The default is to look in `cert_file`.
    #[serde(deserialize_with = "lenient::optional")]
    pub key_file: Option<PathBuf>,
    /// Logs in with the client certificate (SASL EXTERNAL) and no password.
    #[serde(deserialize_with = "lenient::one")]
    pub external_auth: bool,
    /// A whole rustls configuration, in place of the files.
    #[serde(skip)]
    pub config: Option<Arc<ClientConfig>>,
}

impl TlsSettings {
    /// `encrypted` says whether every URL is `amqps://`.
    pub(super) fn check(&self, encrypted: bool) -> Result<(), Error> {
        let has_files =
            self.ca_file.is_some() || self.cert_file.is_some() || self.key_file.is_some();
        let has_config = self.config.is_some();
        ensure!(
            encrypted || !(has_files || has_config || self.external_auth),
            InvalidSettings,
            "`tls` is set, but an amqp:// URL is not encrypted; use amqps://"
        );
        ensure!(
            !(has_files && has_config),
            InvalidSettings,
            "`tls.config` cannot be combined with the TLS files"
        );
        ensure!(
            self.key_file.is_none() || self.cert_file.is_some(),
            InvalidSettings,
            "`tls.key_file` needs `tls.cert_file`"
        );
        ensure!(
            !self.external_auth || has_config || self.cert_file.is_some(),
            InvalidSettings,
            "`tls.external_auth` needs a client certificate in `tls.cert_file`"
        );
        Ok(())
    }

    /// Blocks while it reads files.
    pub(crate) fn load(&self) -> Result<Arc<ClientConfig>, Error> {
        if let Some(config) = &self.config {
            return Ok(Arc::clone(config));
        }
        let identity = match &self.cert_file {
            Some(chain) => Some((read(chain)?, read(self.key_file.as_ref().unwrap_or(chain))?)),
            None => None,
        };
        client_config(self.ca_file.as_deref().map(read).transpose()?, identity).map(Arc::new)
    }
}

fn read(path: &Path) -> Result<Pem, Error> {
    let origin = path.display().to_string();
    let text = std::fs::read(path)
        .map_err(|error| Error::caused(ErrorKind::Tls, format!("cannot read {origin}"), error))?;
    Ok(Pem { origin, text })
}
