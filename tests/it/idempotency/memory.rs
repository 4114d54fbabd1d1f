//! The limits of the store in memory.

use std::time::Duration;

use rabbit_listener::{
    idempotency::{Claim, Idempotent, MemoryStore, Store},
    testing::Fate,
};

use super::rig::{Probe, fate, message, only_the_holder_counts};

/// Delivers a message for each letter, and returns the letters that made a call.
async fn called(store: &MemoryStore, ids: &str) -> String {
    let probe = Probe::new();
    for id in ids.chars().map(String::from) {
        probe.desk(Idempotent::new("c", store.clone())).ack(message(&id, &id)).await;
    }
    probe.calls.all().concat()
}

#[tokio::test(start_paused = true)]
async fn a_key_is_kept_for_its_retention_time() {
    let store = MemoryStore::new().with_retention(Duration::from_secs(60));
    for (wait, expected) in [(0, "a"), (59, ""), (1, "a")] {
        tokio::time::advance(Duration::from_secs(wait)).await;
        assert_eq!(called(&store, "a").await, expected);
    }
}

#[tokio::test]
async fn a_full_store_forgets_its_oldest_finished_key() {
    assert_eq!(called(&MemoryStore::new().with_capacity(2), "abcbca").await, "abca");
}

#[tokio::test]
async fn the_bytes_are_bounded_too() {
    // Each key has 8 bytes, and its record has one.
    assert_eq!(called(&MemoryStore::new().with_max_bytes(18), "abcbca").await, "abca");
}

#[tokio::test(start_paused = true)]
async fn running_keys_are_never_forgotten_so_a_store_full_of_them_makes_messages_wait() {
    let (probe, store) = (Probe::new(), MemoryStore::new().with_capacity(1));
    let desk = probe.desk(Idempotent::new("c", store.with_retention(Duration::ZERO)));
    let first = desk.start(message("a", "hold"));
    probe.calls.at_least(1).await;
    let second = desk.start(message("b", "second"));
    probe.until_held_for("belong to running calls").await;
    assert_eq!(probe.calls.len(), 1);

    probe.let_go();
    assert_eq!((fate(first).await, fate(second).await), (Fate::Acked, Fate::Acked));
}

#[tokio::test]
async fn a_claim_that_lost_its_key_cannot_disturb_the_new_holder() {
    let (store, stale, holder) = (MemoryStore::new(), Claim::new("k"), Claim::new("k"));
    store.claim(&stale).await.unwrap();
    store.release(&stale).await.unwrap();
    store.claim(&holder).await.unwrap();
    only_the_holder_counts(&store, &stale, &holder).await;
}
