//! The container: starting, consuming, failing, recovering and stopping.

pub(crate) mod script;

mod acks;
mod copies;
mod counts;
mod events;
mod failing;
mod health;
mod interrupting;
mod panics;
mod parking;
mod prefetch;
mod processes;
mod recovery;
mod starting;
mod stopping;
mod subscribing;

// This program must compile as it stands. It names a fixed address, so nothing calls it;
// `tests/workers/greeter.rs` is the form that runs.
#[allow(dead_code)]
#[rustfmt::skip]
mod fixed_names;
