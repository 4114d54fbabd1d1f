//! Keeps a relay's claim on its share of the shards.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{
    database_failed,
    shards::{Shards, Share},
    status::{Part, Status},
    store::Store,
};
use crate::{publisher::ConfirmChannel, sql::Database};

/// A dead relay's shards move on after this long.
const LEASE: Duration = Duration::from_secs(7);
/// A relay stops sending this long before the others take its lease to have ended.
const MARGIN: Duration = Duration::from_secs(1);
const RENEWAL: Duration = Duration::from_secs(1);
/// While shards are changing hands.
const HANDOVER: Duration = Duration::from_millis(100);

pub(super) struct Lease<'a, DB: Database> {
    store: &'a Store<DB>,
    status: &'a Status,
    id: i64,
    share: Share,
}

impl<'a, DB: Database> Lease<'a, DB> {
    pub(super) fn new(store: &'a Store<DB>, status: &'a Status) -> Self {
        // Not from `fastrand`, which an application may have seeded alike in every replica.
        let id = uuid::Uuid::now_v7().as_u64_pair().1 as i64 & i64::MAX;
        Self { store, status, id, share: Share::default() }
    }

    /// Renews it once, and a second time if that has only found what to claim.
    pub(super) async fn take(&mut self) -> sqlx::Result<()> {
        self.renew().await?;
        if self.share.granted() != self.share.claimed {
            self.renew().await?;
        }
        Ok(())
    }

    async fn renew(&mut self) -> sqlx::Result<()> {
        let (began, claim) = (Instant::now(), self.share.claimed | self.status.state().in_use);
        let relays = self.store.claim(self.id, claim, LEASE).await?;
        self.share = Share::new(self.id, &relays);
        self.grant(Some((self.share.granted(), began + LEASE - MARGIN)));
        Ok(())
    }

    fn grant(&self, lease: Option<(Shards, Instant)>) {
        self.status.state().lease = lease;
        self.status.meters.shards.set(lease.map_or(0, |(shards, _)| shards.count()));
    }

    /// A relay that cannot reach the broker leaves its share to those that can.
    pub(super) async fn keep(&mut self, broker: &ConfirmChannel) -> ! {
        loop {
            sleep(if self.share.is_settled() { RENEWAL } else { HANDOVER }).await;
            let cut_off = self.status.state().is_failing(Part::Broker)
                && !matches!(timeout(RENEWAL, broker.frame_max()).await, Ok(Ok(_)));
            let kept = if cut_off { self.leave().await } else { self.take().await };
            if kept.is_err() {
                sleep(RENEWAL - HANDOVER).await;
            }
            self.status.report(Part::Lease, kept.err().map(database_failed));
        }
    }

    pub(super) async fn leave(&mut self) -> sqlx::Result<()> {
        self.grant(None);
        self.share = Share::default();
        self.store.leave(self.id).await
    }
}
