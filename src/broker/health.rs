//! The health of a broker handle.

use serde::Serialize;

use super::Broker;
use crate::Trouble;

/// Whether a [`Broker`] can send at one moment; see [`Broker::health`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BrokerHealth {
    /// Whether the handle has not been closed.
    pub open: bool,
    /// Whether it has a connection.
    pub connected: bool,
    /// The broker's reason, while a resource alarm blocks publishing.
    pub publishing_blocked: Option<String>,
    /// Why it is not connected or its sends are waiting, or last was.
    pub last_error: Option<Trouble>,
}

impl BrokerHealth {
    /// Whether a send would go out now.
    pub fn is_ready(&self) -> bool {
        self.open && self.connected && self.publishing_blocked.is_none()
    }

    /// Whether the handle is open. It stays live through an outage, which a restart would not cure.
    pub fn is_live(&self) -> bool {
        self.open
    }
}

impl Broker {
    /// The health of a service that sends. It waits for nothing, so it is cheap enough for any probe.
    ///
    /// From the first call on, the publishers' connection is kept open. So a service that is not
    /// ready, and therefore gets nothing to send, is ready again once the broker is back.
    pub fn health(&self) -> BrokerHealth {
        let publishing = &self.0.publishing;
        BrokerHealth {
            open: !self.0.closing.is_cancelled(),
            connected: publishing.keep_connected().unwrap_or_else(|| self.0.admin.is_connected()),
            publishing_blocked: publishing.blocked(),
            last_error: publishing.trouble(),
        }
    }
}
