//! Ends the traffic and the fleet, and notes what is amiss.

use std::time::Duration;

use tokio::time::sleep;

use super::Run;
use crate::{journal::Series, record::Signal, wait::until};

impl Run<'_> {
    /// Each queue must end with as many `consumers`.
    pub(super) async fn wind_down(&mut self, replicas: &[usize], consumers: usize) {
        let outcomes = [
            self.stop([self.fleet.publisher()]).await,
            self.until_subscribed(consumers).await,
            until("the queues are not empty", async || self.is_idle().await).await,
            self.stop(replicas.iter().copied()).await,
        ];
        self.record.incidents.extend(outcomes.into_iter().filter_map(Result::err));
        for queue in &self.queues {
            let left = self.cluster.ready(queue).await;
            if left > 0 {
                self.record.incidents.push(format!("{left} messages are left in {queue}"));
            }
        }
        self.collect_parked().await;
    }

    async fn stop(&self, members: impl IntoIterator<Item = usize>) -> Result<(), String> {
        members.into_iter().for_each(|index| self.fleet.signal(index, Signal::Terminate));
        self.fleet.settle().await
    }

    /// A standby that has died, or one that should have left, leaves no other trace.
    async fn until_subscribed(&self, expected: usize) -> Result<(), String> {
        let mut counts = Vec::from_iter(self.queues.iter().map(|queue| (queue.as_str(), 0)));
        let whole = until("some queue has the wrong number of consumers", async || {
            let consumers = self.cluster.list_consumers().await;
            for (queue, count) in &mut counts {
                *count = consumers.iter().filter(|found| found.queue == *queue).count();
            }
            counts.iter().all(|&(_, count)| count == expected)
        });
        whole.await.map_err(|what| format!("{what}, which is {expected}: {counts:?}"))
    }

    async fn is_idle(&self) -> bool {
        for queue in &self.queues {
            if self.cluster.ready(queue).await > 0 {
                return false;
            }
        }
        // A message between two attempts is in no queue, but its next call comes within this time.
        let journalled = || Series::all_calls().bytes(self.folder);
        let before = journalled();
        sleep(Duration::from_millis(2500)).await;
        journalled() == before
    }
}
