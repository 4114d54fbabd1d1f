//! `amqp://` and `amqps://` URLs. No error here quotes the URL, which may hold a password.

use std::{str::FromStr, time::Duration};

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use super::{Credentials, Secret};
use crate::{Error, ErrorKind, amqp::Endpoint, error::ensure};

/// What one URL says.
#[derive(Clone, Debug)]
pub(super) struct Address {
    pub(super) endpoint: Endpoint,
    pub(super) tls: bool,
    pub(super) credentials: Credentials,
    pub(super) vhost: String,
    pub(super) heartbeat: Option<Duration>,
    pub(super) connect_timeout: Option<Duration>,
    pub(super) frame_max: Option<u32>,
    pub(super) channel_max: Option<u16>,
    pub(super) external: bool,
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text.trim()).map_err(|error| error.context("the broker's URL is not valid"))
    }
}

impl Address {
    fn parse(text: &str) -> Result<Self, Error> {
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        let tls = scheme.eq_ignore_ascii_case("amqps");
        ensure!(
            tls || scheme.eq_ignore_ascii_case("amqp"),
            InvalidUrl,
            "it must start with amqp:// or amqps://"
        );
        // Either reading of such a URL could send a part of the password to the wrong host.
        ensure!(
            !rest.find(['/', '?', '#']).is_some_and(|end| rest[end..].contains('@')),
            InvalidUrl,
            "a `/`, `?` or `#` in the password, or an `@` in the virtual host, must be percent-encoded \
             (%2F, %3F, %23, %40), or be set apart from the URL"
        );
        let url = Url::parse(text).map_err(|error| Error::new(ErrorKind::InvalidUrl, error))?;
        ensure!(url.fragment().is_none(), InvalidUrl, "a `#` must be written %23");

        let host = match url.host() {
            Some(Host::Ipv6(address)) => address.to_string(),
            Some(host) => host.to_string(),
            None => "localhost".to_owned(),
        };
        let (username, password) = match (url.username(), url.password()) {
            ("", None) => ("guest", "guest"),
            (username, password) => (username, password.unwrap_or_default()),
        };
        // People end a URL with a slash and mean nothing by it.
        let path = url.path().strip_prefix('/').unwrap_or_default().trim_end_matches('/');
        let mut address = Self {
            endpoint: Endpoint { host, port: url.port().unwrap_or(if tls { 5671 } else { 5672 }) },
            tls,
            credentials: Credentials::new(
                decode("user name", username)?,
                Secret::from(decode("password", password)?),
            ),
            vhost: if path.is_empty() { "/".to_owned() } else { decode("virtual host", path)? },
            heartbeat: None,
            connect_timeout: None,
            frame_max: None,
            channel_max: None,
            external: false,
        };
        url.query_pairs().try_for_each(|(key, value)| address.apply(&key, &value))?;
        Ok(address)
    }

    fn apply(&mut self, key: &str, value: &str) -> Result<(), Error> {
        fn number<T: FromStr>(key: &str, value: &str) -> Result<T, Error> {
            let invalid = |_| {
                Error::new(
                    ErrorKind::InvalidUrl,
                    format_args!("`{key}` is not a number in its range"),
                )
            };
            value.parse().map_err(invalid)
        }
        match key {
            "heartbeat" => {
                self.heartbeat = Some(Duration::from_secs(number::<u16>(key, value)?.into()))
            }
            "connection_timeout" => {
                self.connect_timeout = Some(Duration::from_millis(number(key, value)?))
            }
            "frame_max" => self.frame_max = Some(number(key, value)?),
            "channel_max" => self.channel_max = Some(number(key, value)?),
            "auth_mechanism" => {
                self.external = value.eq_ignore_ascii_case("external");
                let known = self.external || value.eq_ignore_ascii_case("plain");
                ensure!(known, InvalidUrl, "`auth_mechanism` must be plain or external");
            }
            _ => {
                let known =
                    "heartbeat, connection_timeout, frame_max, channel_max and auth_mechanism";
                let text = format!(
                    "the query key {key:?} is not one of {known}; TLS files go in the `tls` settings"
                );
                return Err(Error::new(ErrorKind::InvalidUrl, text));
            }
        }
        Ok(())
    }
}

fn decode(what: &str, encoded: &str) -> Result<String, Error> {
    let decoded = percent_decode_str(encoded).decode_utf8();
    decoded.map(Into::into).map_err(|_| {
        Error::new(
            ErrorKind::InvalidUrl,
            format_args!("the {what} does not decode to UTF-8; write a `%` as %25"),
        )
    })
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_virtual_host_is_what_people_mean() {
        for (path, vhost) in [
            ("", "/"),
            ("/", "/"),
            ("//", "/"),
            ("/%2f", "/"),
            ("/%2Fapp", "/app"),
            ("/app", "app"),
            ("/app/", "app"),
        ] {
            assert_eq!(
                format!(" amqp://host{path}\n").parse::<Address>().unwrap().vhost,
                vhost,
                "{path}"
            );
        }
    }

    #[test]
    fn hosts_and_ports_have_their_usual_forms() {
        for (url, endpoint) in [
            ("amqp://[::1]", "[::1]:5672"),
            ("AMQPS://u:p@mq", "mq:5671"),
            ("amqp://u:p@ss@10.0.0.1:1/", "10.0.0.1:1"),
        ] {
            assert_eq!(url.parse::<Address>().unwrap().endpoint.to_string(), endpoint);
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn any_encoded_password_arrives_whole(password in "\\PC{1,12}") {
            let url =
                format!("amqp://user:{}@host", utf8_percent_encode(&password, NON_ALPHANUMERIC));
            let address = url.parse::<Address>().unwrap();
            prop_assert_eq!(address.credentials.password.expose(), password);
        }

        #[test]
        fn an_unencoded_password_is_neither_shown_nor_taken_for_the_host(
            middle in "[@/#%?:a1 ]{0,5}",
        ) {
            let parsed = format!("amqp://user:s3cr{middle}3t@host/").parse::<Address>();
            let shown = format!("{parsed:?}");
            prop_assert!(!shown.contains("s3cr") && !shown.contains("3t"), "{}", shown);
            if let Ok(address) = parsed {
                prop_assert_eq!(address.endpoint.host, "host");
            }
        }
    }
}
