//! A URL's login in the clear, for the command's calls to the management API.

use super::address::Address;

/// Who a URL logs in as, and where.
#[allow(missing_docs, missing_debug_implementations, reason = "it holds a password")]
pub struct Login {
    pub username: String,
    pub password: String,
    pub vhost: String,
    pub encrypted: bool,
    /// The broker takes the user's name from a certificate.
    pub external: bool,
}

impl From<Address> for Login {
    fn from(Address { credentials, vhost, tls, external, .. }: Address) -> Self {
        let (username, password) = (credentials.username, credentials.password.expose().to_owned());
        Self { username, password, vhost, encrypted: tls, external }
    }
}
