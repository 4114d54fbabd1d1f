//! The publishing connections of a broker, and their channels.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    runtime::Handle,
    time::{Instant, timeout_at},
};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{
    confirm_channel::ConfirmChannel, outages::OutageLog, recorder::Recorder,
    unroutable::PartitionCounts,
};
use crate::{
    amqp::OnBlocked,
    connection::{Connector, Link},
    message::{Destination, Message, Text},
    telemetry::{Event, Events, SendMeters, Trouble},
    util::{after, lock},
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
    outages: Arc<OutageLog>,
    pub(crate) counts: PartitionCounts,
    /// The user's calls that have begun.
    pub(super) calls: TaskTracker,
    pub(super) timeout: Duration,
    meters: OnceLock<SendMeters>,
    /// Keeps the user's link connected, once someone has asked about its health.
    keeper: Mutex<Option<AbortOnDropHandle<Option<()>>>>,
    tried: Arc<AtomicBool>,
    /// Set in a user's test.
    pub(super) recorder: OnceLock<Recorder>,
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
            None if blocked.fetch_sub(1, Relaxed) == 1 => {
                tracing::info!("the block on publishing has ended");
                events.emit(Event::Unblocked);
            }
            _ => {}
        });
        let link = |role| Arc::new(Link::new(connector, role).on_blocked(Arc::clone(&on_blocked)));
        let (user_link, container_link) = (link("publisher"), link("parking-and-replies"));
        let outages = Arc::new(OutageLog::new());
        Self {
            sends: ConfirmChannel::new(&user_link, false, Some(&outages)),
            requests: Mutex::default(),
            outages,
            counts: PartitionCounts::new(&user_link),
            user_link,
            container_link,
            calls: TaskTracker::new(),
            timeout: connector.settings.timeout,
            meters: OnceLock::new(),
            keeper: Mutex::default(),
            tried: Arc::default(),
            recorder: OnceLock::new(),
        }
    }

    /// A channel for copies or replies. Each queue has its own, so that a destination that refuses or
    /// does not confirm holds up no other queue. The queue's own log reports its outages.
    pub(crate) fn container_channel(&self) -> ConfirmChannel {
        ConfirmChannel::new(&self.container_link, false, None)
    }

    /// A channel for an outbox's relay, which reports its own outages.
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) fn relay_channel(&self) -> ConfirmChannel {
        ConfirmChannel::new(&self.user_link, false, None)
    }

    pub(super) fn request_channel(&self, exchange: &Text) -> Arc<ConfirmChannel> {
        let mut channels = lock(&self.requests);
        if let Some(channel) = channels.get(exchange) {
            return Arc::clone(channel);
        }
        if channels.len() >= KEPT_REQUEST_CHANNELS {
            channels.retain(|_, channel| Arc::strong_count(channel) > 1);
        }
        Arc::clone(channels.entry(exchange.clone()).or_insert_with(|| {
            Arc::new(ConfirmChannel::new(&self.user_link, true, Some(&self.outages)))
        }))
    }

    pub(super) fn meters(&self) -> &SendMeters {
        self.meters.get_or_init(SendMeters::new)
    }

    /// Why the broker blocks publishing, if it does.
    pub(crate) fn blocked(&self) -> Option<String> {
        self.user_link.blocked().or_else(|| self.container_link.blocked())
    }

    /// Keeps the publishers connected from now on. Says whether they are, once that has been tried.
    pub(crate) fn keep_connected(&self) -> Option<bool> {
        let (mut keeper, closed) = (lock(&self.keeper), self.user_link.closed());
        // The task ends with its runtime, which need not be the caller's.
        keeper.take_if(|keeper| keeper.is_finished());
        if let (None, false, Ok(runtime)) = (&*keeper, closed.is_cancelled(), Handle::try_current())
        {
            let (link, tried) = (Arc::clone(&self.user_link), Arc::clone(&self.tried));
            let keep = Arc::clone(&self.outages).keep_connected(link, tried);
            *keeper =
                Some(AbortOnDropHandle::new(runtime.spawn(closed.run_until_cancelled_owned(keep))));
        }
        let connected = self.user_link.is_connected();
        (connected || self.tried.load(Relaxed)).then_some(connected)
    }

    pub(crate) fn trouble(&self) -> Option<Trouble> {
        self.outages.trouble()
    }

    /// From now on sends are kept, and nothing connects.
    pub(crate) fn record(&self) {
        self.recorder.get_or_init(Recorder::default);
        self.user_link.closed().cancel();
        self.container_link.closed().cancel();
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.recorder.get().is_some()
    }

    pub(crate) fn take_recorded(&self) -> Vec<(Destination, Message)> {
        self.recorder.get().map(Recorder::take).unwrap_or_default()
    }

    /// Refuses new calls, waits for those that have begun, and closes the connections.
    pub(crate) async fn close(&self, deadline: Instant) {
        self.calls.close();
        let deadline = deadline.min(after(Instant::now(), self.timeout));
        if timeout_at(deadline, self.calls.wait()).await.is_err() {
            let calls = self.calls.len();
            tracing::warn!(calls, "closing before every send was answered; those calls fail");
        }
        tokio::join!(self.user_link.close(), self.container_link.close());
    }
}
