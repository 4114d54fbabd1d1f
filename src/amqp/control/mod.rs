//! The conversation that lapin runs: connections, channels, declarations and subscriptions.

pub(super) mod channel;
pub(super) mod connection;
mod declare;
mod runtime;
mod slots;
