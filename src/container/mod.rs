//! The container, its workers, and the decisions that they carry out.

mod acks;
mod async_processing_consumer;
mod blocking_queue_consumer;
mod buffer;
mod builder;
mod calls;
mod errands;
mod feed;
mod group;
mod handle;
mod health;
pub(crate) mod pipeline;
mod pool;
mod report;
mod scaling;
mod schedule;
mod settings;
mod signal;
mod status;
mod supervisor;
mod task;
mod window;

pub use self::{
    builder::{ContainerBuilder, HasListener, NeedsListener},
    group::ContainerGroup,
    handle::ListenerContainer,
    health::{Health, QueueHealth, QueueState, Trouble},
    report::StopReport,
    settings::{Consumers, ContainerSettings},
    signal::shutdown_signal,
};
