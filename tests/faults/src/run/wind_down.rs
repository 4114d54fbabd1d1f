//! Ends the traffic and the fleet, and notes what is amiss.

use std::time::Duration;

use tokio::time::sleep;

use super::Run;
use crate::{journal::Series, record::Signal, traffic::QUEUES, wait::until};

impl Run<'_> {
    pub(super) async fn wind_down(&mut self) {
        let outcomes = [
            self.stop([self.fleet.publisher()]).await,
            self.until_all_subscribed().await,
            until("the queues are not empty", async || self.is_idle().await).await,
            self.stop(self.fleet.replicas()).await,
        ];
        self.record.incidents.extend(outcomes.into_iter().filter_map(Result::err));
        for queue in QUEUES {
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

    /// A standby that has died leaves no other trace.
    async fn until_all_subscribed(&self) -> Result<(), String> {
        let mut counts = QUEUES.map(|queue| (queue, 0));
        let whole = until("some replica has not one consumer for each queue", async || {
            let consumers = self.cluster.list_consumers().await;
            for (queue, count) in &mut counts {
                *count = consumers.iter().filter(|found| found.queue == *queue).count();
            }
            counts.iter().all(|&(_, count)| count == self.record.replicas)
        });
        whole.await.map_err(|what| format!("{what}: {counts:?}"))
    }

    async fn is_idle(&self) -> bool {
        for queue in QUEUES {
            if self.cluster.ready(queue).await > 0 {
                return false;
            }
        }
        // A message between two attempts is in no queue, but its next call comes within this time.
        let journalled = || QUEUES.map(|queue| Series::calls(queue).bytes(self.folder));
        let before = journalled();
        sleep(Duration::from_millis(2500)).await;
        journalled() == before
    }
}
