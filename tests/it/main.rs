//! The behaviour of the library against real servers, which the harness starts.

mod support;

#[cfg(feature = "cli")]
mod check;
mod connecting;
mod container;
mod failures;
mod fleet;
mod idempotency;
mod listeners;
mod messages;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod outbox;
mod partitions;
mod publisher;
mod sendable;
mod spring;
mod telemetry;
mod topology;
