//! Leases, retention and outages on a real Redis.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use harness::{Child, PATIENCE, Proxy, Redis, eventually, throughout};
use rabbit_listener::{
    Middleware,
    idempotency::{Claim, ClaimOutcome, Idempotent, RedisStore, Store, redis},
    testing::Fate,
};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};

use super::rig::{Probe, Rig, fate, message, only_the_holder_counts};
use crate::support::{example, ms};

const KEY: &str = "rabbit-listener:1:c:id:m";

/// Its lease outlasts a test, so a key that becomes free has been released.
pub(super) async fn store(url: String) -> RedisStore {
    let config = redis::aio::ConnectionManagerConfig::new()
        .set_response_timeout(None)
        .set_connection_timeout(Some(PATIENCE))
        .set_max_delay(ms(200));
    let client = redis::Client::open(url).unwrap();
    let connection = client.get_connection_manager_with_config(config).await.unwrap();
    RedisStore::new(connection).with_lease(Duration::from_secs(600))
}

pub(super) async fn rig() -> Rig {
    let redis = Redis::shared().await;
    Rig::store(store(redis.url()).await, redis)
}

async fn seconds_left(redis: &Redis) -> u64 {
    redis.cli(&["TTL", KEY]).await.parse().unwrap()
}

#[tokio::test]
async fn keys_and_values_have_the_documented_form_and_always_expire() {
    let (redis, probe) = (Redis::shared().await, Probe::new());
    let desk = probe.desk(Idempotent::new("c", store(redis.url()).await));
    let running = desk.start(message("m", "hold"));
    probe.calls.at_least(1).await;
    let value = redis.cli(&["GET", KEY]).await;
    assert_eq!(value.strip_prefix("running:").map(str::len), Some(32));
    assert!((500..=600).contains(&seconds_left(&redis).await));

    probe.let_go();
    fate(running).await;
    assert_eq!(redis.cli(&["--raw", "GET", KEY]).await, "done:\x01");
    assert!((86_300..=86_400).contains(&seconds_left(&redis).await));
}

#[tokio::test]
async fn a_key_is_forgotten_after_its_retention_however_extreme() {
    let (redis, probe) = (Redis::shared().await, Probe::new());
    let store = store(redis.url()).await.with_lease(Duration::MAX);
    let desk = |time| probe.desk(Idempotent::new("c", store.clone().with_retention(time)));
    desk(Duration::ZERO).ack(message("m", "first")).await;
    eventually("the key expires", || async { redis.cli(&["EXISTS", KEY]).await == "0" }).await;
    for body in ["second", "third"] {
        desk(Duration::MAX).ack(message("m", body)).await;
    }
    assert_eq!(probe.calls.all(), ["first", "second"]);
}

#[tokio::test]
async fn a_process_that_blocks_keeps_its_claim_and_a_killed_one_loses_it() {
    let (redis, probe) = (Redis::shared().await, Probe::new());
    let mut holder =
        Child::spawn(example("claim_holder").env("REDIS_URL", redis.url()).env("LEASE_MS", "2000"));
    holder.line_containing("holding").await;
    let desk = probe.desk(Idempotent::new("c", store(redis.url()).await));
    let duplicate = desk.start(message("m", ""));
    throughout(ms(5000), "the duplicate waits", || async { !duplicate.is_finished() }).await;

    holder.kill();
    assert_eq!((fate(duplicate).await, probe.calls.len()), (Fate::Acked, 1));
}

#[tokio::test]
async fn a_claim_that_expired_cannot_disturb_the_new_holder() {
    let store = store(Redis::shared().await.url()).await;
    let (stale, holder) = (Claim::new("k"), Claim::new("k"));
    store.clone().with_lease(ms(100)).claim(&stale).await.unwrap();
    eventually("the claim is taken over", || async {
        store.claim(&holder).await.unwrap() == ClaimOutcome::Acquired
    })
    .await;
    only_the_holder_counts(&store, &stale, &holder).await;
}

#[tokio::test]
async fn a_call_whose_claim_vanished_is_still_recorded() {
    let (redis, probe) = (Redis::shared().await, Probe::new());
    let desk = probe.desk(Idempotent::new("c", store(redis.url()).await));
    let running = desk.start(message("m", "hold"));
    probe.calls.at_least(1).await;
    assert_eq!(redis.cli(&["DEL", KEY]).await, "1");
    probe.let_go();
    fate(running).await;
    desk.ack(message("m", "again")).await;
    assert_eq!(probe.calls.all(), ["hold"]);
}

#[tokio::test]
async fn across_a_restart_a_running_call_is_recorded_and_new_messages_wait() {
    let (redis, probe) = (Redis::private().await, Probe::new());
    let store = store(redis.url()).await;
    let once = || Idempotent::new("c", store.clone()).with_timeout(ms(300));
    let desk = probe.desk(once());
    let running = desk.start(message("m", "hold"));
    probe.calls.at_least(1).await;

    redis.stop().await;
    probe.let_go();
    assert_eq!(fate(running).await, Fate::Acked);
    let waiting = desk.start(message("n", "new"));
    probe.until_held_for("the idempotency store failed").await;
    assert!(once().ready().await.is_err());
    assert_eq!(probe.calls.len(), 1);

    redis.start().await;
    assert_eq!(fate(waiting).await, Fate::Acked);
    probe.desk(once()).ack(message("m", "again")).await;
    assert_eq!(probe.calls.all(), ["hold", "new"]);
}

#[tokio::test]
async fn claims_that_arrive_late_over_a_stalled_network_do_not_lock_the_key() {
    let (redis, probe) = (Redis::shared().await, Probe::new());
    let proxy = Proxy::start(&redis.url());
    let desk = probe.desk(Idempotent::new("c", store(proxy.url()).await).with_timeout(ms(300)));
    // The server learns the scripts.
    desk.deliver(message("m", "fail")).await;
    proxy.stall();
    let waiting = desk.start(message("m", "late"));
    probe.until_held_for("no answer within").await;
    proxy.resume();
    assert_eq!(fate(waiting).await, Fate::Acked);
    assert_eq!(probe.calls.all(), ["fail", "late"]);
}

/// An address whose new connections go to the port that is in `primary` at the time.
async fn floating_address(primary: Arc<Mutex<u16>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let port = *primary.lock().unwrap();
            tokio::spawn(async move {
                copy_bidirectional(&mut client, &mut TcpStream::connect(("127.0.0.1", port)).await?)
                    .await
            });
        }
    });
    url
}

#[tokio::test]
async fn a_primary_that_is_demoted_behind_the_same_address_is_left_for_the_new_one() {
    let (old, new) = tokio::join!(Redis::private(), Redis::private());
    let (primary, probe) = (Arc::new(Mutex::new(old.port())), Probe::new());
    let store = store(floating_address(Arc::clone(&primary)).await).await;
    let desk = probe.desk(Idempotent::new("c", store));
    desk.ack(message("before", "before")).await;

    // The address moves only after the demotion, so the first new connections still miss.
    old.cli(&["REPLICAOF", "127.0.0.1", &new.port().to_string()]).await;
    let waiting = desk.start(message("m", "after"));
    probe.until_held_for("the idempotency store failed").await;
    *primary.lock().unwrap() = new.port();
    assert_eq!(fate(waiting).await, Fate::Acked);
    assert_eq!(new.cli(&["EXISTS", KEY]).await, "1");
}
