//! What users write: listeners, in all their forms.

mod ack;
pub(crate) mod batch;
mod blocking;
mod delivery;
mod extract;
mod failure;
mod handler;
mod middleware;
mod reply;
mod router;
mod threads;
#[cfg(feature = "tower")]
mod tower;

use std::sync::Arc;

use async_trait::async_trait;

#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use self::extract::for_each_arity;
#[cfg(feature = "tower")]
pub use self::tower::TowerListener;
pub(crate) use self::{
    ack::AwaitAck,
    delivery::{Source, delivery_count},
    failure::{Action, Fault},
    middleware::wrap,
    threads::Threads,
};
pub use self::{
    ack::{AckHandle, AckMode},
    batch::{BatchHandler, BatchListener, BatchOutcome},
    blocking::{Blocking, blocking},
    delivery::Delivery,
    extract::{FromDelivery, FromRef, Json, State},
    failure::{Failure, FailureError, FailureKind, MarkFailure, classify},
    handler::Handler,
    middleware::{Middleware, Next},
    reply::IntoReply,
    router::{Router, TypedArguments},
};

/// Handles deliveries. An [async function](Handler) is the shorter way to write one.
///
/// ```
/// use rabbit_listener::{Delivery, Failure, MessageListener, async_trait};
///
/// struct Greeter;
///
/// #[async_trait]
/// impl MessageListener for Greeter {
///     async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
///         println!("hello, {}", delivery.to_text()?);
///         Ok(())
///     }
/// }
/// ```
#[async_trait]
#[diagnostic::on_unimplemented(
    note = "for an async function or a router, call `.handler(...)` in place of `.listener(...)`"
)]
pub trait MessageListener: Send + Sync + 'static {
    /// `Ok` acks the delivery. An error or a panic goes to the [retry policy](crate::RetryPolicy).
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure>;

    /// Asked before a worker that has lost its channel subscribes again. While this fails, the
    /// worker takes no messages, so an outage cannot use up a quorum queue's delivery limit.
    async fn ready(&self) -> Result<(), Failure> {
        Ok(())
    }
}

#[async_trait]
impl<L: MessageListener + ?Sized> MessageListener for Arc<L> {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        (**self).on_message(delivery).await
    }

    async fn ready(&self) -> Result<(), Failure> {
        (**self).ready().await
    }
}
