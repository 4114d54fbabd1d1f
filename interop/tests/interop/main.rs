//! The crate against a running Spring AMQP. `interop/run` builds the Java side and runs this.

mod java;
mod peer;

mod batches;
mod bodies;
mod cloud_stream;
mod compression;
mod migration;
mod parking;
mod properties;
mod requests;
mod topology;
mod types;
