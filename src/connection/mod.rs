//! Addresses, credentials, and a connection that reconnects.

mod address;
mod connector;
mod credentials;
mod declaring;
mod link;
mod probe;
mod settings;
mod url_list;

pub(crate) use self::{connector::Connector, link::Link};
pub use self::{
    credentials::{Credentials, CredentialsProvider, Secret},
    settings::{BrokerSettings, TlsSettings},
};
