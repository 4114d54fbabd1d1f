//! Code that runs round the listener.

use std::{fmt, sync::Arc};

use async_trait::async_trait;

use super::{Delivery, Failure, MessageListener};

/// Runs round each attempt at a delivery, like Spring's advice chain. It can skip the call, change
/// the [message](Delivery::with_message) or the [reply](Delivery::take_reply), or change the
/// outcome. With a batch listener it runs round each item.
///
/// An async function that takes a [`Delivery`] and a [`Next`] is middleware:
///
/// ```
/// # use rabbit_listener::{Delivery, Failure, Next};
/// async fn only_acme(delivery: Delivery, next: Next) -> Result<(), Failure> {
///     match delivery.headers().get_str("tenant") {
///         Some("acme") => next.run(&delivery).await,
///         _ => Err(Failure::permanent("wrong tenant")),
///     }
/// }
/// ```
#[async_trait]
#[diagnostic::on_unimplemented(
    note = "middleware is an `async fn(Delivery, Next) -> Result<(), Failure>`, or implements `Middleware`"
)]
pub trait Middleware: Send + Sync + 'static {
    /// Handles the delivery, usually by way of `next`.
    async fn handle(&self, delivery: &Delivery, next: &Next) -> Result<(), Failure>;

    /// See [`MessageListener::ready`].
    async fn ready(&self) -> Result<(), Failure> {
        Ok(())
    }
}

/// The rest of the middleware, and then the listener.
#[derive(Clone)]
pub struct Next(Arc<dyn MessageListener>);

impl Next {
    /// Passes the delivery on. A panic further in comes back as a failure.
    pub async fn run(&self, delivery: &Delivery) -> Result<(), Failure> {
        Failure::catching(async { (*self.0).on_message(delivery).await }).await
    }
}

impl fmt::Debug for Next {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Next")
    }
}

#[async_trait]
impl<F, Fut> Middleware for F
where
    F: FnOnce(Delivery, Next) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    async fn handle(&self, delivery: &Delivery, next: &Next) -> Result<(), Failure> {
        self.clone()(delivery.clone(), next.clone()).await
    }
}

struct Wrapped(Box<dyn Middleware>, Next);

#[async_trait]
impl MessageListener for Wrapped {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        self.0.handle(delivery, &self.1).await
    }

    async fn ready(&self) -> Result<(), Failure> {
        self.0.ready().await?;
        self.1.0.ready().await
    }
}

/// The first middleware is the outermost.
pub(crate) fn wrap(
    listener: Arc<dyn MessageListener>,
    middleware: Vec<Box<dyn Middleware>>,
) -> Arc<dyn MessageListener> {
    middleware.into_iter().rfold(listener, |inner, outer| Arc::new(Wrapped(outer, Next(inner))))
}
