//! A tower service as a listener.

use std::future::poll_fn;

use async_trait::async_trait;
use tower_service::Service;

use super::{Delivery, Failure, IntoReply, MessageListener, reply::respond};

/// Makes a listener of a tower [`Service`] that takes a [`Delivery`]. Its response is
/// [the reply](IntoReply). The service is cloned for each call, and its readiness is awaited.
#[derive(Clone, Debug)]
pub struct TowerListener<S>(pub S);

#[async_trait]
impl<S> MessageListener for TowerListener<S>
where
    S: Service<Delivery, Response: IntoReply, Error: Into<Failure>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
{
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        let mut service = self.0.clone();
        poll_fn(|cx| service.poll_ready(cx).map_err(Into::into)).await?;
        respond(delivery, service.call(delivery.clone()).await)
    }
}
