//! Reads a virtual host from the management API. It only ever sends `GET`, and no error quotes a
//! login.

use std::{error::Error, iter::successors, net::IpAddr, time::Duration};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rabbit_listener::{
    TlsSettings,
    cli_support::{self, Login},
};
use reqwest::{Client, StatusCode, redirect};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use url::Url;

use super::snapshot::{Access, Snapshot, Table, Version};

/// A node that is gone must not use up the time of those that follow it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Statistics lag by seconds, cost the broker much, and may be switched off.
const NO_STATISTICS: &str = "disable_stats=true";

pub(super) struct Api(Vec<Node>);

struct Node {
    client: Client,
    /// What `/api` follows. It has no login.
    root: Url,
    username: String,
    password: String,
}

/// Why a request gave no data.
struct Refusal {
    status: Option<StatusCode>,
    text: String,
}

impl Api {
    pub(super) fn new(urls: &str, login: &Login, tls: &TlsSettings) -> Result<Self, String> {
        let nodes = split(urls).into_iter().map(|url| Node::new(url, login, tls));
        nodes.collect::<Result<_, _>>().map(Self)
    }

    /// From the first node that answers.
    pub(super) async fn snapshot(
        &self,
        vhost: &str,
        user: Option<&str>,
        limit: Duration,
    ) -> Result<Snapshot, String> {
        let mut failures = Vec::new();
        for node in &self.0 {
            let reason = match tokio::time::timeout(limit, node.snapshot(vhost, user)).await {
                Ok(Ok(snapshot)) => return Ok(snapshot),
                Ok(Err(refusal)) => refusal.text,
                Err(_) => format!("no answer within {limit:?}; --timeout allows more"),
            };
            failures.push(format!("cannot read the management API at {}: {reason}", node.root));
        }
        Err(failures.join("\n"))
    }
}

/// Splits only where a scheme follows, since a password can have commas too.
fn split(urls: &str) -> Vec<&str> {
    let is_separator = |character: char| character == ',' || character.is_whitespace();
    let (mut parts, mut start) = (Vec::new(), 0);
    let urls = urls.trim_matches(is_separator);
    for (index, separator) in urls.match_indices(is_separator) {
        let next = &urls[index + separator.len()..];
        if next.starts_with("http://") || next.starts_with("https://") {
            parts.push(urls[start..index].trim_matches(is_separator));
            start = index;
        }
    }
    parts.push(urls[start..].trim_matches(is_separator));
    parts
}

impl Node {
    fn new(text: &str, login: &Login, tls: &TlsSettings) -> Result<Self, String> {
        let invalid = |why: &str| format!("the management URL is not valid: {why}");
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        if !["http", "https"].contains(&&*scheme.to_lowercase()) {
            return Err(invalid("it must start with http:// or https://"));
        }
        // A part of such a password would be taken for the host.
        if rest.find(['/', '\\', '?', '#']).is_some_and(|end| rest[end..].contains('@')) {
            return Err(invalid("a `/`, `\\`, `?` or `#` in the password must be percent-encoded"));
        }
        let url = Url::parse(text).map_err(|error| invalid(&error.to_string()))?;
        let encrypted = url.scheme() == "https";
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (username, password) = match (url.username(), url.password()) {
            ("", None) if login.encrypted && !encrypted && !is_loopback(&url) => {
                return Err("the password of an amqps:// URL is not sent over http://; use \
                            https://, or give the management URL a login of its own"
                    .into());
            }
            ("", None) => (login.username.clone(), login.password.clone()),
            (username, password) => (decode(username), decode(password.unwrap_or_default())),
        };
        let path = url.path().trim_end_matches('/');
        let root = url.origin().ascii_serialization() + path.strip_suffix("/api").unwrap_or(path);
        let root = Url::parse(&root).map_err(|error| invalid(&error.to_string()))?;
        Ok(Self { client: client(encrypted, tls)?, root, username, password })
    }

    async fn snapshot(&self, vhost: &str, user: Option<&str>) -> Result<Snapshot, Refusal> {
        #[derive(Deserialize)]
        struct Overview {
            rabbitmq_version: Version,
        }
        #[derive(Deserialize)]
        struct Limits {
            value: Table,
        }
        let overview: Overview = self.get(&["overview"]).await?;
        let (queues, exchanges, bindings, policies, operator_policies, limits) = tokio::try_join!(
            self.list("queues", vhost),
            self.list("exchanges", vhost),
            self.list("bindings", vhost),
            self.list("policies", vhost),
            self.list("operator-policies", vhost),
            self.list::<Limits>("vhost-limits", vhost),
        )?;
        Ok(Snapshot {
            vhost: vhost.to_owned(),
            version: overview.rabbitmq_version,
            queues,
            exchanges,
            bindings,
            policies,
            operator_policies,
            limits: limits.into_iter().flat_map(|limits| limits.value).collect(),
            access: self.access(vhost, user).await,
        })
    }

    async fn access(&self, vhost: &str, user: Option<&str>) -> Result<Access, String> {
        let user = user.ok_or("the broker's URL does not name the user; name it with --user")?;
        let missing = |refusal: &Refusal| refusal.status == Some(StatusCode::NOT_FOUND);
        match self.get(&["permissions", vhost, user]).await {
            Ok(access) => Ok(access),
            Err(refusal) if missing(&refusal) => match self.get::<Value>(&["users", user]).await {
                Ok(_) => Ok(Access { user: user.to_owned(), ..Access::default() }),
                Err(refusal) if missing(&refusal) => Err(format!(
                    "the broker keeps no user {user:?}; LDAP or OAuth 2 may grant its rights"
                )),
                Err(refusal) => Err(refusal.text),
            },
            Err(Refusal { status: Some(StatusCode::UNAUTHORIZED), .. }) => Err(format!(
                "only an administrator may read them, and {:?} is none; put such a login in \
                 MANAGEMENT_URL",
                self.username
            )),
            Err(refusal) => Err(refusal.text),
        }
    }

    async fn list<T: DeserializeOwned>(&self, what: &str, vhost: &str) -> Result<Vec<T>, Refusal> {
        self.get(&[what, vhost]).await.map_err(|refusal| match refusal.status {
            Some(StatusCode::NOT_FOUND | StatusCode::UNAUTHORIZED) => Refusal {
                text: format!(
                    "there is no virtual host {vhost:?}, or {:?} may not read its {what}",
                    self.username
                ),
                ..refusal
            },
            _ => refusal,
        })
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T, Refusal> {
        // A URL has no way to hold these, and without one the request would be about all names.
        if let Some(name) = path.iter().find(|name| matches!(**name, "." | "..")) {
            return Err(Refusal { status: None, text: format!("no URL can name {name:?}") });
        }
        // The broker refuses some characters that `Url` leaves as they are, such as `[`.
        const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
        let path: Vec<_> =
            path.iter().map(|it| utf8_percent_encode(it, RESERVED).to_string()).collect();
        let asked = format!("{}/api/{}", self.root.path().trim_end_matches('/'), path.join("/"));
        let mut url = self.root.clone();
        url.set_path(&asked);
        url.set_query(Some(NO_STATISTICS));
        let failed = |error: reqwest::Error| Refusal { status: None, text: causes(error) };
        let request = self.client.get(url).basic_auth(&self.username, Some(&self.password));
        let response = request.send().await.map_err(failed)?;
        let status = response.status();
        let body = response.bytes().await.map_err(failed)?;
        let text = match status {
            StatusCode::OK => match serde_json::from_slice(&body) {
                Ok(data) => return Ok(data),
                Err(error) => format!("{asked} does not answer as RabbitMQ does: {error}"),
            },
            StatusCode::UNAUTHORIZED => format!(
                "it refuses the user {:?}, who needs the right password and the tag `management`; \
                 MANAGEMENT_URL can have a login of its own",
                self.username
            ),
            _ => format!("{asked} answers {status}"),
        };
        Err(Refusal { status: Some(status), text })
    }
}

/// The login goes to the URL that was given, and to no proxy or redirect.
fn client(encrypted: bool, tls: &TlsSettings) -> Result<Client, String> {
    // The client insists on a configuration, but plain HTTP must work with no root certificates.
    let config = if encrypted { cli_support::tls_config(tls) } else { cli_support::no_trust() };
    let config = config.map_err(|error| error.to_string())?;
    Client::builder()
        .tls_backend_preconfigured(config)
        .no_proxy()
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .build()
        .map_err(causes)
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn causes(error: reqwest::Error) -> String {
    let error = error.without_url();
    let chain = successors(Some(&error as &dyn Error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes(amqp: &str, urls: &str) -> Result<Vec<[String; 3]>, String> {
        let login = cli_support::login(amqp.into()).unwrap();
        let Api(nodes) = Api::new(urls, &login, &TlsSettings::default())?;
        Ok(nodes.into_iter().map(|node| [node.root.into(), node.username, node.password]).collect())
    }

    #[test]
    fn each_url_has_its_own_login_or_the_brokers() {
        assert_eq!(
            nodes("amqp://app:p%40@mq", " http://a:1/mq/api/, http://ops:x,y%2F@b/#/queues,")
                .unwrap(),
            [["http://a:1/mq", "app", "p@"], ["http://b/", "ops", "x,y/"]]
        );
    }

    #[test]
    fn an_encrypted_password_stays_off_a_plain_network() {
        assert!(nodes("amqps://app:p@mq", "http://mq").unwrap_err().contains("https://"));
        for url in ["http://localhost:1", "http://[::1]", "http://ops:p@mq"] {
            assert!(nodes("amqps://app:p@mq", url).is_ok(), "{url}");
        }
    }

    #[test]
    fn a_bad_url_is_refused_and_not_quoted() {
        for url in ["ops:s3cret@mq", "http://ops:1/s3cret@mq", "http://ops:s3cret", "http://", ","]
        {
            let error = nodes("amqp://mq", url).unwrap_err();
            assert!(error.contains("not valid") && !error.contains("s3cret"), "{error}");
        }
    }
}
