//! What a message's number says about it: its queue, its key, and what the listener does with it.

use rabbit_listener::Message;

/// Has a single active consumer, so the order of a key holds across workers.
pub const ORDERED: &str = "ordered";
/// Every worker competes for it, so one that has gone deaf shows as a silence in its journal.
pub const SHARED: &str = "shared";
pub const QUEUES: [&str; 2] = [ORDERED, SHARED];

/// Few enough that a full prefetch holds many messages of each key.
pub const KEYS: u64 = 32;

pub fn key(number: u64) -> u64 {
    number % KEYS
}

pub fn queue(number: u64) -> &'static str {
    QUEUES[key(number) as usize % QUEUES.len()]
}

pub fn message(number: u64) -> Message {
    Message::text(format!("{number:<200}"))
}

/// `None` for the probe's messages.
pub fn number(body: &[u8]) -> Option<u64> {
    str::from_utf8(body).ok()?.trim_end().parse().ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Succeeds,
    /// Lasts long enough for its worker to be killed in the middle of it.
    SucceedsSlowly,
    FailsOnce,
    PanicsOnce,
    FailsPermanently,
    AlwaysPanics,
}

impl Fate {
    /// The periods are primes, so that each fate visits every key.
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

    pub fn is_poison(self) -> bool {
        matches!(self, Self::FailsPermanently | Self::AlwaysPanics)
    }
}
