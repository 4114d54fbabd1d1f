//! The idempotent receiver: what every store promises, and then each one's own behaviour.

#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod batches;
mod contract;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod inbox;
mod keys;
mod memory;
mod middleware;
#[cfg(any(feature = "postgres", feature = "sqlite", feature = "redis"))]
mod outages;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
mod rig;
#[cfg(feature = "sqlite")]
mod sqlite;
#[cfg(feature = "postgres")]
mod transfers;
