//! Addresses, credentials, and a connection that reconnects.

mod address;
mod connector;
mod credentials;
mod declaring;
mod link;
mod settings;

pub(crate) use self::{connector::Connector, link::Link};
pub use self::{
    credentials::{Credentials, CredentialsProvider, Secret},
    settings::{BrokerSettings, TlsSettings},
};
