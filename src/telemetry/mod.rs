//! What the library tells the outside: events, spans, metrics and logs.

mod events;
mod log_limit;
mod meters;
mod propagation;
mod spans;
mod trouble;

#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use self::meters::OutboxMeters;
pub use self::{events::Event, trouble::Trouble};
pub(crate) use self::{
    events::Events,
    log_limit::LogLimit,
    meters::{CopyMeters, PartitionMeters, QueueMeters, SendMeters},
    propagation::inject,
    spans::{process_span, record_batch, record_error, send_span},
    trouble::seconds,
};
