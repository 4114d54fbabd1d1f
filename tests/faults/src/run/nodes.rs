//! Faults of the broker's nodes.

use fastrand::Rng;
use tokio::time::sleep;

use super::{HOLD, NODES, Run};
use crate::{schedule::Kind, traffic::BUSY, wait::until};

impl Run<'_> {
    pub(super) async fn lose_node(&mut self, kind: Kind, rng: &mut Rng) -> Result<(), String> {
        let node = self.cluster.node(self.choose_node(kind, rng).await?);
        if kind == Kind::RestartNode {
            node.stop().await
        } else {
            node.kill().await
        }
        // The two that are left must do.
        let flowing = self.until_reconnected(None).await;
        node.start().await;
        flowing
    }

    pub(super) async fn kill_cluster(&mut self) -> Result<(), String> {
        for node in self.cluster.nodes() {
            node.kill().await;
        }
        self.cluster.start_all().await;
        self.until_reconnected(None).await
    }

    pub(super) async fn raise_alarm(&self, rng: &mut Rng) -> Result<(), String> {
        let node = self.cluster.node(rng.usize(..NODES));
        node.memory_alarm(true).await;
        sleep(HOLD).await;
        node.memory_alarm(false).await;
        Ok(())
    }

    async fn choose_node(&self, kind: Kind, rng: &mut Rng) -> Result<usize, String> {
        let (queue, mut leader) = (BUSY[rng.usize(..BUSY.len())], None);
        until("the queue has no leader", async || {
            leader = self.cluster.leader(queue).await;
            leader.is_some()
        })
        .await?;
        let step = match kind {
            Kind::KillLeader => 0,
            Kind::KillFollower => 1,
            _ => rng.usize(..NODES),
        };
        Ok((leader.unwrap_or_default() + step) % NODES)
    }
}
