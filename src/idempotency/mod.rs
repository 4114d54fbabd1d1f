//! Makes a message that is delivered twice take effect once.
//!
//! [`Idempotent`] is middleware that remembers finished messages in a [`Store`]. A crash between
//! the listener's effect and the record can still repeat the effect. Where the effect is a write to
//! PostgreSQL or SQLite, `Inbox` closes that gap by committing both together.

mod claims;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod inbox;
mod key;
mod memory;
mod middleware;
mod outage;
mod record;
#[cfg(feature = "redis")]
mod redis_store;
mod store;

use std::time::Duration;

/// The version of `redis` whose connections [`RedisStore`] takes.
#[cfg(feature = "redis")]
pub use redis;
/// The version of `sqlx` whose pools [`Inbox`] takes.
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use sqlx;

#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use self::inbox::{Inbox, InboxBatchHandler, InboxDatabase, InboxFn, InboxHandler};
#[cfg(feature = "redis")]
pub use self::redis_store::RedisStore;
pub use self::{
    memory::MemoryStore,
    middleware::Idempotent,
    store::{Claim, ClaimOutcome, Store, StoreError},
};
use crate::Failure;

const DEFAULT_RETENTION: Duration = Duration::from_secs(24 * 60 * 60);
/// Short enough for health to show a silent store within five seconds.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);

/// Waiting inside the call could deadlock, since the holder may be in the same batch.
fn still_running() -> Failure {
    Failure::unavailable("a message with the same idempotency key is still being handled")
}

/// Redis refuses a time of zero, and both it and the databases add the clock to this in 64 bits.
#[cfg(any(feature = "redis", feature = "postgres", feature = "sqlite"))]
fn expiry_millis(time: Duration) -> i64 {
    crate::message::millis(time).clamp(1, i64::MAX / 2)
}
