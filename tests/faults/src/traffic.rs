//! The queues, and what a message's label says about it: its queue, its key, and what the listener
//! does with it.

use serde::{Deserialize, Serialize};

use crate::partitions::{self, PARTITIONED};

/// Has a single active consumer and `order_by`, so the order of a key holds across replicas.
pub const ORDERED: &str = "ordered";
/// Every replica competes for it, so one that has gone deaf shows as a silence in its journal.
pub const SHARED: &str = "shared";
/// Has a single active consumer with default settings, so its whole order holds.
pub const SERIAL: &str = "serial";
/// Like [`SHARED`] and [`SERIAL`], but with default settings and a message only now and then.
pub const QUIET_SHARED: &str = "quiet-shared";
pub const QUIET_SERIAL: &str = "quiet-serial";

pub const BUSY: [&str; 3] = [ORDERED, SHARED, SERIAL];
pub const QUIET: [&str; 2] = [QUIET_SHARED, QUIET_SERIAL];
pub const QUEUES: [&str; 5] = [ORDERED, SHARED, SERIAL, QUIET_SHARED, QUIET_SERIAL];

/// The queues in which one consumer can hold all that there is to do.
pub fn held_by_one() -> impl Iterator<Item = &'static str> {
    QUEUES.into_iter().filter(|&queue| queue != SHARED)
}

/// Few enough that a full prefetch holds many messages of each key.
pub const KEYS: u64 = 33;
/// All of [`SERIAL`] is one key, which gets twice the share of the others.
const SERIAL_KEY: u64 = KEYS - 1;
/// The numbers from here to [`partitions::FIRST`] go to the quiet queues in turn.
pub const FIRST_QUIET: u64 = 1_000_000_000_000;

/// Messages of one queue and one key must keep their order. A busy key is also its first number.
pub fn key(number: u64) -> u64 {
    match number {
        partitions::FIRST.. => partitions::key(number),
        FIRST_QUIET.. => 0,
        _ => (number % (KEYS + 1)).min(SERIAL_KEY),
    }
}

pub fn queue(number: u64) -> &'static str {
    match key(number) {
        _ if number >= partitions::FIRST => PARTITIONED,
        _ if number >= FIRST_QUIET => QUIET[(number % 2) as usize],
        SERIAL_KEY => SERIAL,
        key => [ORDERED, SHARED][key as usize % 2],
    }
}

const SMALL_BODY: usize = 200;
const LARGE_BODY: usize = 5_000_000;

/// Begins a message's body. The rest is spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub number: u64,
    pub fate: Fate,
}

impl Label {
    pub fn body(self) -> Vec<u8> {
        let mut body = vec![b' '; self.fate.body_length()];
        serde_json::to_writer(&mut body[..], &self).expect("room for a label");
        body
    }

    /// `None` for the probe's messages, and for a body of the wrong length.
    pub fn of(body: &[u8]) -> Option<Self> {
        let label: Self = serde_json::from_slice(body.get(..SMALL_BODY)?).ok()?;
        (body.len() == label.fate.body_length()).then_some(label)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    Succeeds,
    /// Lasts long enough for its replica to be killed in the middle of it.
    SucceedsSlowly,
    FailsOnce,
    PanicsOnce,
    FailsPermanently,
    AlwaysPanics,
    /// Succeeds, but takes longer to handle than to send, so that a backlog builds up.
    IsLarge,
    /// Aborts every process that calls the listener with it.
    Kills,
}

impl Fate {
    /// The fate of a message for which no fault has chosen another. The periods are primes, so that
    /// each fate visits every key.
    pub fn of(number: u64, seed: u64) -> Self {
        let shifted = number + seed % 1_000_000;
        match (shifted % 9973, shifted % 997, shifted % 101) {
            (0, _, _) => Self::AlwaysPanics,
            (_, 0, _) => Self::FailsPermanently,
            (_, 300, _) => Self::FailsOnce,
            (_, 600, _) => Self::PanicsOnce,
            (_, _, 0) => Self::SucceedsSlowly,
            _ => Self::Succeeds,
        }
    }

    pub fn is_healthy(self) -> bool {
        !matches!(self, Self::FailsPermanently | Self::AlwaysPanics | Self::Kills)
    }

    fn body_length(self) -> usize {
        if self == Self::IsLarge { LARGE_BODY } else { SMALL_BODY }
    }
}
