//! Containers that start and stop together.

use std::{any::Any, fmt, sync::Arc, time::Duration};

use futures::future::{BoxFuture, join_all, select_all};
use tokio::time::Instant;

use super::{ContainerBuilder, HasListener, Health, ListenerContainer, StopReport};
use crate::Error;

/// Containers that start together, and stop together under one deadline.
///
/// ```no_run
/// # use rabbit_listener::*;
/// # async fn ship() {} async fn bill() {}
/// # async fn example(broker: Broker) -> Result<(), Error> {
/// let group = ContainerGroup::start([
///     ListenerContainer::builder(&broker).queue("orders").handler(ship),
///     ListenerContainer::builder(&broker).queue("invoices").handler(bill),
/// ])
/// .await?;
/// group.run_until(shutdown_signal()).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "dropping the group stops its containers"]
pub struct ContainerGroup {
    containers: Vec<ListenerContainer>,
    companions: Vec<Arc<dyn Companion>>,
}

/// Something that works for a group's listeners, and so stops after them.
pub(crate) trait Companion: Any + fmt::Debug + Send + Sync {
    fn is_ready(&self) -> bool;

    fn is_live(&self) -> bool;

    fn stop_within(&self, limit: Duration) -> BoxFuture<'_, ()>;
}

impl ContainerGroup {
    /// Starts all of the containers, or none.
    ///
    /// # Errors
    /// The first error of any [start](ContainerBuilder::start), after the others have been stopped.
    pub async fn start(
        builders: impl IntoIterator<Item = ContainerBuilder<HasListener>>,
    ) -> Result<Self, Error> {
        let checked: Result<_, Error> = builders
            .into_iter()
            .map(|builder| builder.check().map(ListenerContainer::new))
            .collect();
        let group = Self { containers: checked?, companions: Vec::new() };
        // None subscribes until each has found its queues.
        let prepared = join_all(group.containers.iter().map(ListenerContainer::prepare))
            .await
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?;
        let launches = group
            .containers
            .iter()
            .zip(prepared)
            .map(|(container, prepared)| container.launch(prepared));
        if let Some(error) = join_all(launches).await.into_iter().find_map(Result::err) {
            group.stop().await;
            return Err(error);
        }
        Ok(group)
    }

    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) fn with_companion(mut self, companion: impl Companion + 'static) -> Self {
        self.companions.push(Arc::new(companion));
        self
    }

    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) fn companion<T: Companion>(&self) -> Option<&T> {
        self.companions.iter().find_map(|it| (&**it as &dyn Any).downcast_ref())
    }

    /// The containers, in the order in which they were given.
    pub fn containers(&self) -> &[ListenerContainer] {
        &self.containers
    }

    /// The health of each container.
    pub fn health(&self) -> Vec<Health> {
        self.containers.iter().map(ListenerContainer::health).collect()
    }

    /// Whether every container [is ready](Health::is_ready), and the relay if it has one.
    pub fn is_ready(&self) -> bool {
        self.health().iter().all(Health::is_ready) && self.companions.iter().all(|it| it.is_ready())
    }

    /// Whether every container [is live](Health::is_live), and the relay if it has one.
    pub fn is_live(&self) -> bool {
        self.health().iter().all(Health::is_live) && self.companions.iter().all(|it| it.is_live())
    }

    /// Stops all at once, within the longest of their stop timeouts, and adds up their reports.
    pub async fn stop(&self) -> StopReport {
        self.stop_within(
            self.containers
                .iter()
                .map(|container| container.supervisor.stop_timeout())
                .max()
                .unwrap_or(Duration::MAX),
        )
        .await
    }

    /// Stops all at once, within `limit`, and adds up their reports.
    pub async fn stop_within(&self, limit: Duration) -> StopReport {
        let began = Instant::now();
        let reports =
            join_all(self.containers.iter().map(|container| container.stop_within(limit))).await;
        let left = limit.saturating_sub(began.elapsed());
        join_all(self.companions.iter().map(|companion| companion.stop_within(left))).await;
        reports.into_iter().fold(StopReport::default(), StopReport::plus)
    }

    /// Runs until `signal` resolves or any container begins to stop, and then stops them all.
    ///
    /// # Errors
    /// As [`ListenerContainer::run_until`].
    pub async fn run_until(&self, signal: impl Future) -> Result<StopReport, Error> {
        // Waiting for the end of that stop would put the others' deadline behind its own.
        let stopping = self.containers.iter().map(|container| {
            Box::pin(container.supervisor.until(|run| run.is_none_or(|run| run.stopping)))
        });
        let any_stopped = async { select_all(stopping).await.0 };
        let cause = tokio::select! {
            _ = signal => Ok(()),
            cause = any_stopped, if !self.containers.is_empty() => cause,
        };
        let report = self.stop().await;
        cause.map(|()| report)
    }
}
