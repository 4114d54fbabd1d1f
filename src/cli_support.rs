//! What the `rabbit-listener` command shares with the library. It is no part of the API.

use std::{sync::Arc, time::Duration};

use tokio_rustls::rustls::{ClientConfig, RootCertStore};

pub use crate::connection::Login;
use crate::{
    BrokerSettings, Error, Headers, Partitioned, Partitions, Queue, TlsSettings,
    connection::Connector, retry::queues,
};

/// A delivery limit that no message reaches.
pub const UNREACHABLE_LIMIT: i64 = crate::topology::UNREACHABLE_LIMIT as i64;

/// Reads the URLs as a connection does, and connects to none.
pub fn login(settings: BrokerSettings) -> Result<Login, Error> {
    Ok(Connector::new(settings)?.first_login())
}

/// Blocks while it reads files.
pub fn tls_config(settings: &TlsSettings) -> Result<ClientConfig, Error> {
    settings.load().map(Arc::unwrap_or_clone)
}

/// A configuration that trusts nobody, and so reads no file.
pub fn no_trust() -> Result<ClientConfig, Error> {
    Ok(crate::amqp::config_builder()?
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth())
}

/// What `queue` is declared with.
pub fn arguments(queue: &Queue) -> &Headers {
    &queue.arguments
}

/// The name of the parking queue of a queue or a consumer group.
pub fn parking_queue_name(owner: &str) -> String {
    queues::parking_queue_name(owner)
}

/// A parking queue as a container declares it.
pub fn parking_queue(name: &str) -> Queue {
    queues::parking_queue(name)
}

/// What the names of the delay queues of `queue` start with.
pub fn delay_queue_prefix(queue: &str) -> String {
    queues::delay_queue_prefix(queue)
}

/// A delay queue as a container declares it.
pub fn delay_queue(queue: &str, wait: Duration) -> Queue {
    queues::delay_queue(queue, wait)
}

/// The first queue of marks, whose name those of the others start with.
pub fn mark_queue(queue: &str) -> Queue {
    queues::crash_queue(queue, "")
}

/// The name of the first seat of a consumer group.
pub fn first_seat_name(group: &str) -> String {
    Partitions::existing(group, Vec::<Queue>::new()).seat_name(0)
}

/// The name of the queue that records how many partitions an exchange has.
pub fn count_queue_name(exchange: &str) -> String {
    Partitioned::new(exchange, 1).count_queue().name().to_owned()
}
