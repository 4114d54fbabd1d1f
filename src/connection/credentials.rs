//! Who we log in as.

use std::{fmt, time::Duration};

use async_trait::async_trait;
use serde::{Deserialize, Deserializer};

use crate::lenient::Scalar;

/// Text that `Debug` does not show: a password, a token, or a URL that holds one.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub(crate) fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl From<&String> for Secret {
    fn from(text: &String) -> Self {
        Self(text.clone())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Scalar::deserialize(deserializer).map(|Scalar(text)| Self(text))
    }
}

/// A user name, with a password or an OAuth 2 token.
#[derive(Clone, Debug)]
pub struct Credentials {
    pub(super) username: String,
    pub(super) password: Secret,
    pub(super) lifetime: Option<Duration>,
}

impl Credentials {
    /// With a token, the broker ignores `username`.
    pub fn new(username: impl Into<String>, password: impl Into<Secret>) -> Self {
        Self { username: username.into(), password: password.into(), lifetime: None }
    }

    /// Says how long the password stays valid. Halfway through, the provider is asked again and the
    /// live connection is renewed with `connection.update-secret`.
    #[must_use]
    pub fn expires_in(self, lifetime: Duration) -> Self {
        Self { lifetime: Some(lifetime), ..self }
    }
}

/// A source of credentials that change. It is asked for each new connection, and before
/// credentials [expire](Credentials::expires_in). An async closure is one.
#[async_trait]
pub trait CredentialsProvider: Send + Sync + 'static {
    /// The credentials to use now.
    async fn credentials(&self) -> Result<Credentials, Box<dyn std::error::Error + Send + Sync>>;
}

#[async_trait]
impl<F, Fut> CredentialsProvider for F
where
    F: Fn() -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Credentials, Box<dyn std::error::Error + Send + Sync>>> + Send,
{
    async fn credentials(&self) -> Result<Credentials, Box<dyn std::error::Error + Send + Sync>> {
        self().await
    }
}

impl fmt::Debug for dyn CredentialsProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CredentialsProvider")
    }
}
