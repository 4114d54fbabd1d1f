//! The publishing connections of a broker, and their channels.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio_util::task::TaskTracker;

use super::confirm_channel::ConfirmChannel;
use crate::{
    amqp::OnBlocked,
    connection::{Connector, Link},
    message::Text,
    telemetry::{Event, Events, SendMeters},
    util::lock,
};

/// Beyond this many, idle request channels are closed.
const KEPT_REQUEST_CHANNELS: usize = 64;

/// The broker stops reading from a connection that publishes during an alarm, so none of these
/// consume from a queue. Copies and replies have their own, and never wait behind the user's sends.
pub(crate) struct PublishingConnections {
    user_link: Arc<Link>,
    container_link: Arc<Link>,
    pub(super) sends: ConfirmChannel,
    /// By exchange: a refused request closes its channel, and that channel's replies are lost.
    requests: Mutex<HashMap<Text, Arc<ConfirmChannel>>>,

    /// The user's calls that have begun.
    pub(super) calls: TaskTracker,
    pub(super) timeout: Duration,
    meters: OnceLock<SendMeters>,
}

impl PublishingConnections {
    pub(crate) fn new(connector: &Arc<Connector>, events: &Events) -> Self {
        let events = events.clone();
        // An alarm blocks each connection in turn, and is one event.
        let blocked = AtomicUsize::new(0);
        let on_blocked: OnBlocked = Arc::new(move |reason| match reason {
            Some(reason) if blocked.fetch_add(1, Relaxed) == 0 => {
                tracing::warn!(reason, "the broker blocks publishing");
                events.emit(Event::Blocked { reason: reason.to_owned() });
            }
            None if blocked.fetch_sub(1, Relaxed) == 1 => events.emit(Event::Unblocked),
            _ => {}
        });
        let link = |role| Arc::new(Link::new(connector, role).on_blocked(Arc::clone(&on_blocked)));
        let (user_link, container_link) = (link("publisher"), link("parking-and-replies"));
        Self {
            sends: ConfirmChannel::new(&user_link, false),
            requests: Mutex::default(),

            user_link,
            container_link,
            calls: TaskTracker::new(),
            timeout: connector.settings.timeout,
            meters: OnceLock::new(),
        }
    }

    /// A channel for copies or replies. Each queue has its own, so that a destination that refuses or
    /// does not confirm holds up no other queue.
    pub(crate) fn container_channel(&self) -> ConfirmChannel {
        ConfirmChannel::new(&self.container_link, false)
    }

    pub(super) fn request_channel(&self, exchange: &Text) -> Arc<ConfirmChannel> {
        let mut channels = lock(&self.requests);
        if let Some(channel) = channels.get(exchange) {
            return Arc::clone(channel);
        }
        if channels.len() >= KEPT_REQUEST_CHANNELS {
            channels.retain(|_, channel| Arc::strong_count(channel) > 1);
        }
        Arc::clone(
            channels
                .entry(exchange.clone())
                .or_insert_with(|| Arc::new(ConfirmChannel::new(&self.user_link, true))),
        )
    }

    pub(super) fn meters(&self) -> &SendMeters {
        self.meters.get_or_init(SendMeters::new)
    }

    /// Why the broker blocks publishing, if it does.
    pub(crate) fn blocked(&self) -> Option<String> {
        self.user_link.blocked().or_else(|| self.container_link.blocked())
    }

    /// Refuses new calls, waits for those that have begun, and closes the connections.
    pub(crate) async fn close(&self) {
        self.calls.close();
        let _ = tokio::time::timeout(self.timeout, self.calls.wait()).await;
        tokio::join!(self.user_link.close(), self.container_link.close());
    }
}
