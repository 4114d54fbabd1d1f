//! Each seat that is taken has a replica that serves its share, and every replica sees it.

use harness::{Fields, eventually};

use super::rig::Rig;
use crate::support::ms;

#[tokio::test]
async fn a_replica_that_leaves_tells_one_that_it_has_not_seen_yet() {
    let rig = Rig::new(2).await;
    let old = rig.replica(0, ms(0)).await;
    let _new = rig.replica(1, ms(0)).await;

    old.container.pause().await;

    eventually("it has told the newcomer", || async {
        let mut since = old.proxy.frames().into_iter().skip_while(|it| it.method != "queue.delete");
        since.any(|frame| {
            matches!(frame.fields, Fields::Publish { routing_key, .. } if routing_key.ends_with(".seat.1"))
        })
    })
    .await;
}

#[tokio::test]
async fn a_resume_resolves_when_the_replica_has_subscribed_to_its_share() {
    let rig = Rig::new(2).await;
    let replica = rig.replica(0, ms(0)).await;
    replica.container.pause().await;
    eventually("it has left", || async { !rig.rabbit.exists("accounts.billing.seat.0").await })
        .await;

    replica.container.resume().await;

    assert!(replica.container.health().queues.iter().all(|queue| queue.workers == 1));
}
