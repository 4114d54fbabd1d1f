//! A worker, its channel, and the calls and sends that it runs.

pub(crate) mod async_processing_consumer;
pub(crate) mod blocking_queue_consumer;
mod calls;
pub(crate) mod context;
mod disposition;
pub(crate) mod pipeline;
pub(crate) mod status;

use crate::{
    container::{ContainerSettings, Trouble, settings},
    protocol::{acks, buffer, prefetch, schedule, unsettled},
};
