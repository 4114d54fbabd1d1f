use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use harness::throughout;
use rabbit_listener::{Delivery, Failure, RetryPolicy, testing};

use super::*;
use crate::support::{connect, ms};

fn modulo(keys: u32) -> impl Fn(&Delivery) -> Option<u32> {
    move |delivery| Some(delivery.to_json::<u32>().ok()? % keys)
}

const KEYS: u32 = 50;

#[derive(Default)]
struct Ledger {
    running: HashSet<u32>,
    done: HashSet<u32>,
    most_at_once: usize,
    breaches: Vec<String>,
}

/// Key 0 is slow, and some messages fail at first. A reconnect may repeat a message, but none may
/// begin before the one ahead of it is done.
async fn audited(
    State(ledger): State<Arc<Mutex<Ledger>>>,
    delivery: Delivery,
) -> Result<(), Failure> {
    let number: u32 = delivery.to_json()?;
    let key = number % KEYS;
    {
        let mut ledger = ledger.lock().unwrap();
        let overtakes = number >= KEYS && !ledger.done.contains(&(number - KEYS));
        if !ledger.running.insert(key) || overtakes {
            ledger.breaches.push(format!("{number} began too early"));
        }
        ledger.most_at_once = ledger.most_at_once.max(ledger.running.len());
    }
    tokio::time::sleep(ms(if key == 0 { 5 } else { 0 })).await;
    let mut ledger = ledger.lock().unwrap();
    ledger.running.remove(&key);
    if number.is_multiple_of(97) && delivery.attempt() == 1 {
        return Err(Failure::retry("not yet"));
    }
    ledger.done.insert(number);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_call_in_flight_keeps_the_queues_order_through_retries_with_a_wide_prefetch() {
    async fn flaky(State(done): State<Seen<u32>>, delivery: Delivery) -> Result<(), Failure> {
        let number: u32 = delivery.to_json()?;
        tokio::task::yield_now().await;
        if number.is_multiple_of(997) && delivery.attempt() == 1 {
            return Err(Failure::retry("not yet"));
        }
        done.push(number);
        Ok(())
    }
    let (_rabbit, broker) = with_queue(0..10_000).await;
    let done = Seen::new();
    let builder = on_queue(&broker).prefetch(100).state(done.clone());
    let _container = builder.handler(flaky).start().await.unwrap();
    assert!(done.at_least(10_000).await == all(0..10_000), "the order was lost");
}

async fn keys_keep_their_order(kind: &str, count: u32) {
    let rabbit = Rabbit::shared().await;
    rabbit.declare(QUEUE, harness::json!({ "x-queue-type": kind })).await;
    publish(&rabbit, 0..count).await;
    let (proxy, ledger) = (rabbit.proxy(), Arc::<Mutex<Ledger>>::default());
    let _container = on_queue(&connect(proxy.url()).await)
        .prefetch(100)
        .in_flight(16)
        .order_by(modulo(KEYS))
        .retry(RetryPolicy::no_retries().in_process([ms(5)]))
        .state(Arc::clone(&ledger))
        .handler(audited)
        .start()
        .await
        .unwrap();

    for goal in [count / 4, count / 2, count] {
        let reached = || async { ledger.lock().unwrap().done.len() >= goal as usize };
        eventually(&format!("{goal} are done"), reached).await;
        proxy.cut();
    }
    let ledger = ledger.lock().unwrap();
    assert_eq!(ledger.breaches, [""; 0]);
    assert!((2..=16).contains(&ledger.most_at_once), "{} at once", ledger.most_at_once);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn keys_keep_their_order_through_retries_and_reconnects_on_a_classic_queue() {
    keys_keep_their_order("classic", 10_000).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn keys_keep_their_order_through_retries_and_reconnects_on_a_quorum_queue() {
    keys_keep_their_order("quorum", 3000).await;
}

#[tokio::test]
async fn distinct_keys_never_wait_for_each_other() {
    let (_rabbit, broker) = with_queue(0..200).await;
    let probe = Probe::holding(0..200);
    let _container = probe.start(on_queue(&broker).in_flight(200).order_by(modulo(200))).await;
    probe.begun.at_least(200).await;
    probe.gate.open();
}

#[tokio::test]
async fn deliveries_without_a_key_wait_for_none() {
    let (_rabbit, broker) = with_queue(0..4).await;
    let probe = Probe::holding(0..4);
    let _container = probe.start(on_queue(&broker).in_flight(4).order_by(|_| None::<u32>)).await;
    probe.begun.at_least(4).await;
    probe.gate.open();
}

#[tokio::test]
async fn a_message_that_waits_for_its_retry_holds_only_its_own_key_and_no_slot() {
    async fn refuse_zero(State(seen): State<Seen<u32>>, Json(number): Json<u32>) {
        seen.push(number);
        assert_ne!(number, 0);
    }
    let (_rabbit, broker) = with_queue(0..8).await;
    let seen = Seen::new();
    let patient = RetryPolicy::no_retries().in_process([ms(60_000)]);
    let builder = on_queue(&broker).order_by(modulo(2)).retry(patient).state(seen.clone());
    let _container = builder.handler(refuse_zero).start().await.unwrap();
    assert_eq!(seen.at_least(5).await, [0, 1, 3, 5, 7]);
}

#[tokio::test]
async fn a_call_that_outlives_its_channel_keeps_its_key_while_others_go_on() {
    let (rabbit, broker) = with_queue(0..3).await;
    let probe = Probe::holding(0..1);
    let _container = probe.start(on_queue(&broker).in_flight(4).order_by(modulo(2))).await;
    probe.done.at_least(1).await;
    until_counts(&rabbit, 0, 2).await;
    rabbit.close_connections().await;
    publish(&rabbit, 3..4).await;
    probe.done.at_least(2).await;
    throughout(ms(200), "key 0 waits", || async { probe.begun.all() == [0, 1, 3] }).await;

    probe.gate.open();
    assert_eq!(probe.done.at_least(5).await, [1, 3, 0, 0, 2]);
}

#[tokio::test]
async fn a_key_goes_on_after_its_message_is_parked() {
    let (rabbit, broker) = with_queue(0..0).await;
    rabbit.publish_many(QUEUE, ["1", "junk", "2"]).await;
    let probe = Probe::new();
    let _container = probe.start(on_queue(&broker).in_flight(4).order_by(|_| Some(()))).await;
    assert_eq!(probe.done.at_least(2).await, [1, 2]);
    assert_eq!(rabbit.drain_text(PARKED).await, ["junk"]);
}

#[tokio::test(start_paused = true)]
async fn a_keyed_message_is_never_requeued_behind_its_successors() {
    let builder = testing::builder().order_by(|_| Some(1));
    let builder = builder.handler(async || Err::<(), _>(Failure::requeue("later")));
    let report = deliver(builder, Message::default()).await;
    assert!(report.fate != Fate::Requeued && report.attempts > 1, "{report:?}");
}

#[tokio::test]
async fn a_panic_in_the_key_function_parks_the_message_without_a_call() {
    let builder = testing::builder().order_by(|_| -> Option<u32> { panic!("no key") });
    let report = deliver(builder.handler(async || ()), Message::default()).await;
    assert_parked(&report, 0, "the key function panicked: no key");
}

#[test]
fn the_builder_refuses_what_cannot_keep_order() {
    let keyed = || testing::builder().order_by(modulo(2));
    let cases = [
        (keyed().consumers(2), "`consumers`"),
        (keyed().consumers(1..=4), "`consumers`"),
        (keyed().retry(RetryPolicy::default().delayed([ms(1000)])), "`retry.delayed`"),
        (keyed().expedite(true), "`expedite`"),
    ];
    for (builder, setting) in cases {
        assert_refused(builder.handler(async || ()), &["`order_by`", setting]);
    }
    assert_refused(keyed().batch_handler(async |_: Vec<String>| ()), &["`order_by`", "batch"]);
}

#[tokio::test]
async fn a_running_keyed_container_refuses_more_workers() {
    let (_rabbit, broker) = with_queue(0..0).await;
    let container = Probe::new().start(on_queue(&broker).order_by(modulo(2))).await;
    assert!(container.set_consumers(2).unwrap_err().to_string().contains("`order_by`"));
    assert_eq!(container.health().queues[0].wanted_workers, 1);
}
