//! URLs, failover, TLS, credentials, limits, logs, shutting down, and what a connection withstands.

mod blocked_threads;
mod channel_limit;
mod credentials;
mod failover;
mod limits;
mod logging;
mod memory;
mod shutdown;
#[cfg(any(feature = "aws-lc-rs", feature = "ring"))]
mod tls;
mod urls;

use harness::{PATIENCE, within};
use rabbit_listener::{Broker, BrokerSettings, ErrorKind};

use crate::topology::assert_fails;

/// Connecting must fail well before its time limit.
async fn assert_refused(settings: impl Into<BrokerSettings>, kind: ErrorKind, cause: &str) {
    let mut settings = settings.into();
    settings.connect_timeout = 2 * PATIENCE;
    assert_fails(within(PATIENCE, Broker::connect(settings)).await, kind, cause);
}
