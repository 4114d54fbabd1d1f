//! Relays share an outbox, ride out the broker's outages, and stop.

use futures::{StreamExt, TryStreamExt};
use harness::eventually;
use rabbit_listener::{
    ContainerGroup, Event,
    outbox::{Outbox, Relay, RelayState, sqlx},
};

use super::rig::*;
use crate::support::{builder, connect};

on_each_database!(
    relays_share_the_keys_and_hand_them_on_with_no_duplicate,
    the_share_of_a_dead_relay_moves_on,
    a_broker_outage_shows_in_health_and_refuses_nothing,
    a_relay_that_is_cut_off_leaves_its_share_to_one_that_is_not,
    a_group_and_a_closed_broker_each_stop_a_relay,
);

async fn until_shares(relays: &[&Relay], shares: &[u32]) {
    eventually(&format!("the shares are {shares:?}"), || async {
        let mut actual: Vec<_> = relays.iter().map(|relay| relay.health().shards).collect();
        actual.sort();
        actual == shares
    })
    .await;
}

async fn round<DB: Database>(rig: &Rig<DB>, number: usize) {
    rig.commit(q(), (0..100).map(|key| keyed(key, number))).await;
}

async fn relays_share_the_keys_and_hand_them_on_with_no_duplicate<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let another = || Outbox::new(rig.pool.clone()).relay(&rig.broker).start();
    let changed = std::cell::Cell::new(false);
    let changes = async {
        let [a, b, c] = [rig.relay().await, another().await.unwrap(), another().await.unwrap()];
        until_shares(&[&a, &b, &c], &[21, 21, 22]).await;
        a.stop().await;
        until_shares(&[&a, &b, &c], &[0, 32, 32]).await;
        changed.set(true);
        [b, c]
    };
    let writing = async {
        let mut rounds = 0;
        while !changed.get() {
            round(&rig, rounds).await;
            tokio::time::sleep(crate::support::ms(50)).await;
            rounds += 1;
        }
        rounds
    };
    let (_relays, rounds) = tokio::join!(changes, writing);

    assert_eq!(rig.assert_in_order(100 * rounds).await, 0);
    assert_eq!(rig.rows("_relays").await, 2);
}

async fn the_share_of_a_dead_relay_moves_on<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let first = rig.relay().await;
    until_shares(&[&first], &[64]).await;
    let relays = "rabbit_listener_outbox_relays";
    DB::run(&rig.pool, &format!("CREATE TABLE left_behind AS SELECT * FROM {relays}")).await;
    first.stop().await;
    DB::run(&rig.pool, &format!("INSERT INTO {relays} SELECT * FROM left_behind")).await;
    round(&rig, 0).await;

    let second = rig.relay().await;

    rig.assert_in_order(100).await;
    assert_eq!((second.health().shards, rig.rows("_relays").await), (64, 1));
}

async fn a_broker_outage_shows_in_health_and_refuses_nothing<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let proxy = rig.rabbit.proxy();
    let broker = connect(proxy.url()).await;
    let (mut events, relay) = (broker.events(), rig.outbox.relay(&broker).start().await.unwrap());
    round(&rig, 0).await;
    rig.seen.at_least(1).await;

    proxy.refuse_new();
    proxy.cut();
    round(&rig, 1).await;
    assert!(matches!(events.next().await, Some(Event::RelayFailed { .. })));
    assert_eq!(relay.health().state, RelayState::Stalled);
    round(&rig, 2).await;
    eventually("the backlog shows", || async { relay.health().backlog >= 200 }).await;
    assert!(rig.outbox.refused().list().try_next().await.unwrap().is_none());
    proxy.accept_new();

    rig.assert_in_order(300).await;
    assert!(matches!(events.next().await, Some(Event::RelayRecovered)));
    assert!(relay.health().is_ready());
}

async fn a_relay_that_is_cut_off_leaves_its_share_to_one_that_is_not<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let proxy = rig.rabbit.proxy();
    let broker = connect(proxy.url()).await;
    let cut_off = Outbox::new(rig.pool.clone()).relay(&broker).start().await.unwrap();
    let healthy = rig.relay().await;
    until_shares(&[&cut_off, &healthy], &[32, 32]).await;

    proxy.refuse_new();
    round(&rig, 0).await;
    round(&rig, 1).await;
    rig.assert_in_order(200).await;

    proxy.accept_new();
    until_shares(&[&cut_off, &healthy], &[32, 32]).await;
    round(&rig, 2).await;
    rig.assert_in_order(300).await;
}

async fn a_group_and_a_closed_broker_each_stop_a_relay<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let (grouped, other) = (rig.relay().await, rig.relay().await);
    let group = ContainerGroup::start([builder(&rig.broker).queue("q").handler(async || {})]).await;

    let group = group.unwrap();
    let gone = rig.relay().await;
    gone.stop().await;
    let broken = group.clone().with_relay(gone);
    assert!(group.is_ready() && group.is_live() && !broken.is_ready() && !broken.is_live());
    assert!(group.relay_health().is_none());
    assert_eq!(broken.relay_health().unwrap().state, RelayState::Stopped);

    group.with_relay(grouped.clone()).run_until(async {}).await.unwrap();
    assert!(!grouped.health().is_live() && other.health().is_live());
    rig.broker.close().await;
    assert_eq!((other.health().state, rig.rows("_relays").await), (RelayState::Stopped, 0));
}
