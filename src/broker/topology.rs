//! Declaring, inspecting and deleting.

use futures::FutureExt;
use tokio::time::timeout;

use super::Broker;
use crate::{
    Error,
    amqp::Channel,
    error::ensure,
    topology::{Binding, Declaration},
};

/// A queue's counts at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueInfo {
    /// The messages that wait, without those that a consumer holds.
    pub messages: u32,
    /// The consumers.
    pub consumers: u32,
}

/// Each of these fails if the broker refuses it, cannot be reached, or does not answer within the
/// [`timeout`](crate::BrokerSettings::timeout).
impl Broker {
    /// Declares a [`Queue`](crate::Queue), an [`Exchange`](crate::Exchange), a [`Binding`] or
    /// [`Partitions`](crate::Partitions), once. A container declares its own topology again after each reconnect.
    pub async fn declare(&self, declaration: impl Into<Declaration>) -> Result<(), Error> {
        let declaration = declaration.into();
        if let Declaration::Queue(queue) = &declaration {
            let name = queue.name();
            ensure!(
                !queue.is_temporary(),
                InvalidInput,
                "a temporary queue lives with a container; pass it to `queue` there"
            );
            ensure!(
                queue.is_declared() || !queue.bindings.is_empty(),
                InvalidInput,
                "a bare name is never declared; use Queue::quorum({name:?}) or Queue::classic({name:?})"
            );
        }
        let limit = self.settings().timeout;
        timeout(limit, self.0.admin.declare(&declaration).boxed())
            .await
            .map_err(|_| Error::unanswered(limit))?
    }

    /// Removes a binding, if it exists.
    pub async fn unbind(&self, binding: Binding) -> Result<(), Error> {
        self.0.admin.with_channel(async |channel| channel.bind(&binding, false).await).await
    }

    /// Counts a queue's waiting messages and its consumers.
    pub async fn queue_info(&self, queue: &str) -> Result<QueueInfo, Error> {
        let (messages, consumers) = self
            .manage("inspect queue", queue, async |channel| channel.inspect_queue(queue).await)
            .await?;
        Ok(QueueInfo { messages, consumers })
    }

    /// Deletes a queue's waiting messages, and returns their number.
    pub async fn purge_queue(&self, queue: &str) -> Result<u32, Error> {
        self.manage("purge queue", queue, async |channel| channel.purge_queue(queue).await).await
    }

    /// Deletes a queue, if it exists, and returns the number of messages that went with it.
    pub async fn delete_queue(&self, queue: &str) -> Result<u32, Error> {
        self.manage("delete queue", queue, async |channel| channel.delete_queue(queue).await).await
    }

    /// Deletes an exchange, if it exists, and its bindings.
    pub async fn delete_exchange(&self, exchange: &str) -> Result<(), Error> {
        self.manage("delete exchange", exchange, async |channel| {
            channel.delete_exchange(exchange).await
        })
        .await
    }

    async fn manage<T>(
        &self,
        verb: &str,
        name: &str,
        job: impl AsyncFnOnce(&Channel) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.0
            .admin
            .with_channel(job)
            .await
            .map_err(|error| error.context(format_args!("cannot {verb} {name:?}")))
    }
}
