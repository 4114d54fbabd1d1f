//! Turns checked settings into connections.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures::FutureExt;
use tokio::time::{sleep, timeout};

use super::{
    BrokerSettings, Credentials, CredentialsProvider, address::Address, url_list::single_urls,
};
use crate::{
    Error, ErrorKind,
    amqp::{Ceilings, Connection, Login, OnBlocked, TlsConnector, Tuning},
    error::ensure,
    message::Text,
    util::{Backoff, panic_text},
};

#[derive(Debug)]
pub(crate) struct Connector {
    pub(crate) settings: BrokerSettings,
    addresses: Vec<Address>,
    name: String,
}

impl Connector {
    pub(crate) fn new(settings: BrokerSettings) -> Result<Self, Error> {
        let mut addresses = Vec::new();
        let lists = settings.urls.iter().map(|urls| single_urls(urls.expose()));
        for url in lists.collect::<Result<Vec<_>, _>>()?.concat() {
            let mut address: Address = url.parse()?;
            let Credentials { username, password, .. } = &mut address.credentials;
            settings.username.iter().for_each(|set| username.clone_from(set));
            settings
                .password
                .iter()
                .filter(|set| !set.expose().is_empty())
                .for_each(|set| password.clone_from(set));
            settings.vhost.iter().for_each(|set| address.vhost.clone_from(set));
            Text::from(&address.vhost).check("virtual host")?;
            addresses.push(address);
        }
        ensure!(!addresses.is_empty(), InvalidSettings, "`urls` is empty");
        ensure!(
            !settings.connect_timeout.is_zero(),
            InvalidSettings,
            "`connect_timeout` must be above zero"
        );
        ensure!(!settings.timeout.is_zero(), InvalidSettings, "`timeout` must be above zero");
        settings.tls.check(addresses.iter().all(|address| address.tls))?;
        let name = settings.connection_name.clone().unwrap_or_else(program_name);
        Ok(Self { settings, addresses, name })
    }

    #[cfg(feature = "cli")]
    pub(crate) fn first_login(mut self) -> super::Login {
        self.addresses.swap_remove(0).into()
    }

    /// The order in which a new link tries the addresses.
    pub(super) fn order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.addresses.len()).collect();
        if self.settings.shuffle {
            fastrand::shuffle(&mut order);
        }
        order
    }

    /// One attempt on one address. `role` ends the connection's name.
    pub(super) async fn connect(
        &self,
        index: usize,
        role: &str,
        on_blocked: OnBlocked,
        ceilings: Arc<Mutex<Ceilings>>,
    ) -> Result<Arc<Connection>, Error> {
        let address = &self.addresses[index];
        let credentials = match &self.settings.credentials {
            Some(provider) => ask(provider.as_ref(), self.settings.timeout).await?,
            None => address.credentials.clone(),
        };
        let tls = if address.tls { Some(self.tls().await?) } else { None };
        let login = Login {
            username: &credentials.username,
            password: credentials.password.expose(),
            vhost: &address.vhost,
            external: address.external || self.settings.tls.external_auth,
            connection_name: &format!("{}/{role}", self.name),
        };
        let tuning = Tuning {
            heartbeat: address.heartbeat.unwrap_or(self.settings.heartbeat),
            frame_max: address.frame_max,
            channel_max: address.channel_max,
            call_limit: self.settings.timeout,
        };
        let limit = address
            .connect_timeout
            .filter(|limit| !limit.is_zero())
            .unwrap_or(self.settings.connect_timeout);
        let opened = timeout(
            limit,
            Connection::open(&address.endpoint, tls.as_ref(), login, tuning, on_blocked, ceilings),
        )
        .await;
        let connection = opened
            .unwrap_or_else(|_| {
                Err(Error::new(ErrorKind::Timeout, format_args!("no answer within {limit:?}")))
            })
            .map(Arc::new)
            .map_err(|error| {
                let Address { endpoint, vhost, .. } = address;
                error.context(format_args!(
                    "cannot connect to {endpoint} (vhost {vhost:?}, user {:?})",
                    credentials.username
                ))
            })?;

        if let (Some(provider), Some(lifetime)) =
            (self.settings.credentials.clone(), credentials.lifetime)
        {
            let renewal =
                renew(Arc::downgrade(&connection), provider, lifetime, self.settings.timeout);
            tokio::spawn(
                futures::future::select(Box::pin(connection.ended()), Box::pin(renewal)).map(drop),
            );
        }
        Ok(connection)
    }

    async fn tls(&self) -> Result<TlsConnector, Error> {
        let settings = self.settings.tls.clone();
        let loaded =
            timeout(self.settings.timeout, tokio::task::spawn_blocking(move || settings.load()))
                .await;
        match loaded {
            Ok(Ok(config)) => config.map(TlsConnector::from),
            _ => Err(Error::new(ErrorKind::Tls, "reading the TLS files did not finish")),
        }
    }
}

async fn ask(provider: &dyn CredentialsProvider, limit: Duration) -> Result<Credentials, Error> {
    let failed = "the credentials provider failed";
    match timeout(limit, AssertUnwindSafe(async { provider.credentials().await }).catch_unwind())
        .await
    {
        Ok(Ok(answer)) => {
            answer.map_err(|error| Error::caused(ErrorKind::AccessRefused, failed, error))
        }
        Ok(Err(panic)) => Err(Error::caused(ErrorKind::AccessRefused, failed, panic_text(&*panic))),
        Err(_) => {
            Err(Error::new(ErrorKind::Timeout, format_args!("{failed} to answer within {limit:?}")))
        }
    }
}

/// Keeps the secret of a live connection fresh.
async fn renew(
    connection: Weak<Connection>,
    provider: Arc<dyn CredentialsProvider>,
    lifetime: Duration,
    limit: Duration,
) {
    /// A provider that caches can answer with a token that is about to expire, again and again.
    const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
    let mut lifetime = Some(lifetime);
    while let Some(left) = lifetime {
        sleep((left / 2).max(SHORTEST_PAUSE)).await;
        let (mut backoff, mut reported) = (Backoff::default(), false);
        lifetime = loop {
            let attempt = async {
                let credentials = ask(provider.as_ref(), limit).await?;
                let Some(connection) = connection.upgrade() else { return Ok(None) };
                connection
                    .update_secret(credentials.password.expose())
                    .await
                    .map(|()| credentials.lifetime)
            };
            match attempt.await {
                Ok(lifetime) => break lifetime,
                Err(error) if !std::mem::replace(&mut reported, true) => {
                    tracing::warn!(
                        error = error.to_string(),
                        "cannot renew a connection's credentials; still trying"
                    );
                }
                Err(_) => {}
            }
            backoff.pause().await;
        };
    }
}

fn program_name() -> String {
    let program = std::env::current_exe().unwrap_or_default();
    format!("{}[{}]", program.file_stem().unwrap_or_default().display(), std::process::id())
}
