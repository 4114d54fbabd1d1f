//! A worker, its channel, and the calls, sends and marks that it runs for its state machine.

mod async_processing_consumer;
mod blocking_queue_consumer;
mod calls;
mod context;
mod counts;
mod disposition;
mod log;
mod marks;
mod parking;
mod pipeline;
mod replies;
mod status;

pub(crate) use self::{
    async_processing_consumer::AsyncProcessingConsumer,
    context::{Common, ConsumerOptions, ContainerContext, QueueContext},
    counts::CountedQueue,
    pipeline::{Endpoint, Pipeline},
    status::{Phase, Status},
};
