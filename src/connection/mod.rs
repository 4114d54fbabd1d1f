//! Addresses, credentials, and a connection that reconnects.

mod address;
mod connector;
mod credentials;
mod declaring;
mod link;
#[cfg(feature = "cli")]
mod login;
mod probe;
mod settings;
mod url_list;

#[cfg(feature = "cli")]
pub use self::login::Login;
pub(crate) use self::{connector::Connector, link::Link};
pub use self::{
    credentials::{Credentials, CredentialsProvider, Secret},
    settings::{BrokerSettings, TlsSettings},
};
