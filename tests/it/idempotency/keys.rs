//! Which deliveries count as the same, and the bytes of their keys.

use harness::{RawProperties, eventually};
use rabbit_listener::{
    Message, Queue,
    idempotency::{Claim, ClaimOutcome, Idempotent, MemoryStore, Store},
};

use super::rig::{PLAIN, Probe, Rig, message};
use crate::support::{builder, setup};

fn spring_batch(id: &str) -> Message {
    Message::bytes(&b"\0\0\0\x03one\0\0\0\x03two"[..])
        .with_id(id)
        .with_header("springBatchFormat", "lengthHeader4")
}

#[tokio::test]
async fn keys_have_the_documented_bytes() {
    let (store, probe) = (MemoryStore::new(), Probe::new());
    let once = Idempotent::new("café", store.clone());
    probe.desk(once.clone()).0.deliver_all([message("m", ""), spring_batch("m")]).await;
    probe.desk(once.key_by(|_| Some("42"))).ack(message("m", "")).await;
    for key in ["5:café:id:m", "5:café:fragment:0:m", "5:café:fragment:1:m", "5:café:key:42"] {
        let found = store.claim(&Claim::new(key)).await.unwrap();
        assert_eq!(found, ClaimOutcome::Finished("\x01".into()), "{key}");
    }
}

#[tokio::test]
async fn each_fragment_of_a_spring_batch_runs_once() {
    let rig = Rig::memory().await;
    rig.desk(PLAIN).0.deliver_all([spring_batch("m"), spring_batch("m")]).await;
    assert_eq!(rig.probe.calls.all(), ["one", "two"]);
}

#[tokio::test]
async fn ids_from_another_client_count_by_their_exact_bytes_and_a_missing_one_parks() {
    let ((rabbit, broker), rig) = (setup().await, Rig::memory().await);
    let container = rig.builder(PLAIN, builder(&broker).queue(Queue::quorum("q")));
    let container = container.start().await.unwrap();
    let mut client = rabbit.raw().await;
    for (id, body) in [(b"\xfe", "fe"), (b"\xff", "ff"), (b"\xfe", "again")] {
        client.publish("", "q", &RawProperties::new().with_message_id(id), body).await;
    }
    client.publish("", "q", &RawProperties::new(), "no id").await;

    eventually("a message is parked", || async {
        rabbit.exists("q.dlq").await && rabbit.ready("q.dlq").await == 1
    })
    .await;
    container.stop().await;
    assert_eq!(rig.probe.calls.all(), ["fe", "ff"]);
    assert_eq!(rabbit.drain_text("q.dlq").await, ["no id"]);
    assert_eq!(rabbit.ready("q").await, 0);
}
