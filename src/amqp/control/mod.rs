//! The conversation that lapin runs: connections, channels, declarations and subscriptions.

pub(super) mod channel;
pub(super) mod connection;
mod declare;
#[cfg(test)]
mod lapin_tests;
mod runtime;
mod slots;
