//! A worker's decisions. Nothing here does I/O.

pub(crate) mod acks;
pub(crate) mod buffer;
pub(crate) mod prefetch;
pub(crate) mod schedule;
pub(crate) mod unsettled;

use crate::{
    consumer::{blocking_queue_consumer, pipeline, status},
    container::{ContainerSettings, settings},
};
