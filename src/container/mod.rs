//! The container: its builder, settings and health, and the supervision of its workers.

mod builder;
mod group;
mod health;
mod listener_container;
mod partitions;
mod report;
mod settings;
mod signal;
mod supervisor;

#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use self::group::Companion;
pub use self::{
    builder::{ContainerBuilder, HasListener, NeedsListener},
    group::ContainerGroup,
    health::{Health, QueueHealth, QueueState},
    listener_container::ListenerContainer,
    report::StopReport,
    settings::{Consumers, ContainerSettings},
    signal::shutdown_signal,
};
