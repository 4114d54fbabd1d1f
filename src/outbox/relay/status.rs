//! What a relay's three loops share, and what it shows of itself.

use std::{
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use serde::Serialize;
use tokio::time::Instant;

use super::{shards::Shards, store::Backlog};
use crate::{
    Destination, Error, Event, Message, Trouble,
    telemetry::{Events, LogLimit, OutboxMeters, seconds},
    util::lock,
};

/// A relay's state at one moment; see [`Relay::health`](super::Relay::health).
///
/// The counts are of the whole outbox, whichever relays serve it. They are a second old, or more if
/// counting takes long.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RelayHealth {
    /// What it is doing.
    pub state: RelayState,
    /// How many of the outbox's 64 shards it serves.
    pub shards: u32,
    /// The messages that are committed and due, and not yet sent.
    pub backlog: u64,
    /// How long the oldest of them has waited. It is serialized in seconds.
    #[serde(rename = "oldest_seconds", serialize_with = "seconds")]
    pub oldest: Option<Duration>,
    /// Those of them that the broker has [refused](crate::outbox::Refused).
    pub refused: u64,
    /// Why it is stalled or a message is refused, or last was.
    pub last_error: Option<Trouble>,
}

/// What a relay is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RelayState {
    /// It sends what there is to send.
    Relaying,
    /// The database or the broker fails or does not answer, and it keeps trying.
    Stalled,
    /// It has been stopped.
    Stopped,
}

impl RelayHealth {
    /// Whether it is relaying. A refused message leaves it ready, since the others go on.
    pub fn is_ready(&self) -> bool {
        self.state == RelayState::Relaying
    }

    /// Whether it is still running. It stays live through an outage, which a restart would not cure.
    pub fn is_live(&self) -> bool {
        self.state != RelayState::Stopped
    }
}

/// What can fail.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Rows,
    Lease,
    Broker,
}

#[derive(Default)]
pub(super) struct State {
    /// What it may work on, and until when.
    pub(super) lease: Option<(Shards, Instant)>,
    /// What it is working on, which lags behind the lease.
    pub(super) in_use: Shards,
    pub(super) stopped: bool,
    failing: [bool; 3],
    trouble: Option<Trouble>,
    backlog: Backlog,
}

impl State {
    pub(super) fn granted(&self, now: Instant) -> Shards {
        self.lease.filter(|(_, end)| now < *end).map_or(Shards::NONE, |(shards, _)| shards)
    }

    pub(super) fn is_failing(&self, part: Part) -> bool {
        self.failing[part as usize]
    }

    fn record(&mut self, error: String, continuing: bool) {
        Trouble::record(&mut self.trouble, &error, continuing);
    }
}

pub(super) struct Status {
    state: Mutex<State>,
    events: Events,
    pub(super) meters: OutboxMeters,
    outages: LogLimit,
    refusals: LogLimit,
}

impl Status {
    pub(super) fn new(events: Events) -> Self {
        Self {
            state: Mutex::default(),
            events,
            meters: OutboxMeters::new(),
            outages: LogLimit::new("outages of the relay", None),
            refusals: LogLimit::new("refused messages of the outbox", None),
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Takes note of whether a part works.
    pub(super) fn report(&self, part: Part, error: Option<Error>) {
        let mut state = self.state();
        let before = state.failing.contains(&true);
        state.failing[part as usize] = error.is_some();
        let Some(error) = error else {
            if before && !state.failing.contains(&true) {
                Trouble::end(&mut state.trouble);
                drop(state);
                self.outages.forget();
                tracing::info!("the outbox is being relayed again");
                self.events.emit(Event::RelayRecovered);
            }
            return;
        };
        let text = error.to_string();
        state.record(text.clone(), before);
        drop(state);
        if self.outages.admit_unless_repeated(&text) {
            tracing::warn!(error = text, "the outbox is not being relayed; still trying");
        }
        if !before {
            self.events.emit(Event::RelayFailed { error });
        }
    }

    pub(super) fn refused(
        &self,
        sent: Option<&(Destination, Message)>,
        attempts: u32,
        error: &str,
    ) {
        self.meters.refusals.increment(1);
        let (destination, message) =
            sent.map(|(destination, message)| (destination, message)).unzip();
        let message_id = message.and_then(Message::id);
        if self.refusals.admit() {
            tracing::warn!(
                message_id,
                message_type = message.and_then(Message::message_type),
                attempts,
                error,
                "a message of the outbox was refused, and holds up its key; it will be tried again"
            );
        }
        if attempts == 1 {
            self.events.emit(Event::Refused {
                message_id: message_id.map(str::to_owned),
                destination: destination.cloned(),
                error: error.to_owned(),
            });
        }
    }

    pub(super) fn show(&self, backlog: Backlog) {
        self.meters.backlog.set(backlog.rows as f64);
        self.meters.oldest.set(backlog.oldest.unwrap_or_default());
        self.meters.refused.set(backlog.refused as f64);
        let mut state = self.state();
        if let Some(refusal) = backlog.refusal.clone().filter(|_| !state.failing.contains(&true)) {
            let continuing = state.backlog.refused > 0;
            state.record(refusal, continuing);
        }
        state.backlog = backlog;
    }

    pub(super) fn health(&self) -> RelayHealth {
        let state = self.state();
        RelayHealth {
            state: match (state.stopped, state.failing.contains(&true)) {
                (true, _) => RelayState::Stopped,
                (false, true) => RelayState::Stalled,
                (false, false) => RelayState::Relaying,
            },
            shards: state.granted(Instant::now()).count(),
            backlog: state.backlog.rows,
            oldest: state.backlog.oldest,
            refused: state.backlog.refused,
            last_error: state.trouble.clone(),
        }
    }
}
