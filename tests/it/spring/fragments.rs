//! The fragments of a producer's batch share one delivery, and each has its own fate.

use std::{sync::Arc, time::Duration};

use harness::eventually;
use rabbit_listener::{
    AckHandle, AckMode, ContainerBuilder, Delivery, Failure, ListenerContainer, RetryPolicy, State,
    idempotency::{Idempotent, MemoryStore},
};
use tokio::sync::Semaphore;

use super::{Work, batch, framed, gzip, obey};
use crate::support::{Seen, ms, record};

impl Work {
    async fn obey(&self, builder: ContainerBuilder, fragments: &[&str]) -> ListenerContainer {
        self.publish(framed(fragments), batch("batch-1")).await;
        builder.state(self.seen.clone()).handler(obey).start().await.unwrap()
    }

    fn idempotent(&self) -> ContainerBuilder {
        self.builder().middleware(Idempotent::new("test", MemoryStore::new()))
    }
}

#[tokio::test]
async fn a_failing_fragment_is_parked_alone_and_unframed() {
    let work = Work::new().await;
    let container = work.obey(work.builder(), &["a", "permanent", "b"]).await;
    let parked = work.rabbit.receive("work.dlq").await;
    assert_eq!(parked.data, b"permanent");
    assert!(!parked.properties.headers().as_ref().unwrap().contains_key("springBatchFormat"));
    assert_eq!(work.seen.at_least(3).await, ["a", "permanent", "b"]);
    work.assert_settled(container).await;
    assert_eq!(work.rabbit.ready("work.dlq").await, 0);
}

#[tokio::test]
async fn a_fragment_is_retried_in_its_place_and_the_others_run_once() {
    let work = Work::new().await;
    let container = work.obey(work.builder(), &["a", "once", "b"]).await;
    assert_eq!(work.seen.at_least(4).await, ["a", "once", "once", "b"]);
    work.assert_settled(container).await;
}

#[tokio::test]
async fn a_fragment_is_delayed_alone_and_parked_when_its_delays_run_out() {
    let work = Work::new().await;
    let builder = work.builder().retry(RetryPolicy::no_retries().delayed([ms(20), ms(20)]));
    let container = work.obey(builder, &["a", "always", "b"]).await;
    assert_eq!(work.rabbit.receive("work.dlq").await.data, b"always");
    assert_eq!(work.seen.all(), ["a", "always", "b", "always", "always"]);
    work.assert_settled(container).await;
}

#[tokio::test]
async fn a_requeued_fragment_does_not_bring_the_others_back() {
    let work = Work::new().await;
    let container = work.obey(work.builder(), &["a", "requeue", "b"]).await;
    assert_eq!(work.seen.at_least(4).await, ["a", "requeue", "requeue", "b"]);
    work.assert_settled(container).await;
}

#[tokio::test]
async fn a_rejected_fragment_is_parked_and_the_batch_is_not_dead_lettered() {
    let work = Work::with_dead_letters().await;
    let container = work.obey(work.builder(), &["a", "reject", "b"]).await;
    assert_eq!(work.rabbit.receive("work.dlq").await.data, b"reject");
    work.seen.at_least(3).await;
    work.assert_settled(container).await;
    assert_eq!(work.rabbit.ready("dead").await, 0);
}

#[tokio::test]
async fn a_stop_in_the_middle_of_a_batch_loses_no_fragment() {
    let work = Work::new().await;
    let container = work.obey(work.builder(), &["a", "hang", "b"]).await;
    work.seen.at_least(2).await;
    container.stop_within(Duration::ZERO).await;
    container.start().await.unwrap();
    assert_eq!(work.seen.at_least(5).await, ["a", "hang", "a", "hang", "b"]);
    work.assert_settled(container).await;
}

#[tokio::test]
async fn a_batch_is_acked_only_when_its_slowest_fragment_is_done() {
    let work = Work::new().await;
    let container = work.obey(work.builder().in_flight(3), &["hang", "a", "b"]).await;
    work.rabbit.publish("work", "later").await;
    work.seen.at_least(4).await;
    eventually("only the batch is unacked", || async { work.rabbit.unacked().await == 1 }).await;
    container.stop_within(Duration::ZERO).await;
    assert_eq!(work.rabbit.receive("work").await.data, framed(&["hang", "a", "b"]));
}

#[tokio::test]
async fn each_fragment_has_its_own_ack_handle() {
    let (work, gate) = (Work::new().await, Arc::new(Semaphore::new(0)));
    let listener = async |State(gate): State<Arc<Semaphore>>, text: String, handle: AckHandle| {
        tokio::spawn(async move {
            if text == "slow" {
                gate.acquire().await.unwrap().forget();
                handle.fail(Failure::permanent("no"));
            } else {
                handle.ack();
            }
        });
    };
    work.publish(framed(&["a", "slow", "b"]), batch("batch-1")).await;
    let builder = work.builder().ack_mode(AckMode::Manual).prefetch(10);
    let container = builder.state(Arc::clone(&gate)).handler(listener).start().await.unwrap();
    eventually("the batch is unacked", || async { work.rabbit.unacked().await == 1 }).await;
    gate.add_permits(1);
    assert_eq!(work.rabbit.receive("work.dlq").await.data, b"slow");
    eventually("the batch is acked", || async { work.rabbit.unacked().await == 0 }).await;
    work.assert_settled(container).await;
}

/// The calls that a batch listener of `size` gets for two batches of two, the second compressed.
async fn calls_of_a_batch_listener(size: usize, count: usize) -> Vec<Vec<String>> {
    let (work, calls) = (Work::new().await, Seen::new());
    work.publish(framed(&["a", "b"]), batch("batch-1")).await;
    work.publish(gzip(framed(&["c", "d"])), batch("batch-2").with_content_encoding("gzip".into()))
        .await;
    let builder = work.builder().batch(size, Duration::from_secs(600)).state(calls.clone());
    let container = builder.batch_handler(record::<Vec<String>>).start().await.unwrap();
    let calls = calls.at_least(count).await;
    work.assert_settled(container).await;
    calls
}

#[tokio::test]
async fn a_batch_listener_gets_the_fragments_of_several_batches_as_one_list() {
    assert_eq!(calls_of_a_batch_listener(4, 1).await, [["a", "b", "c", "d"]]);
}

#[tokio::test]
async fn a_batch_listener_never_gets_more_fragments_than_its_size() {
    assert_eq!(calls_of_a_batch_listener(1, 4).await, [["a"], ["b"], ["c"], ["d"]]);
}

#[tokio::test]
async fn a_batch_listeners_failure_parks_only_the_guilty_fragment() {
    let work = Work::new().await;
    let store = async |State(seen): State<Seen<String>>, texts: Vec<String>| {
        if texts.iter().any(|text| text == "bad") {
            return Err(Failure::permanent("no"));
        }
        texts.into_iter().for_each(|text| seen.push(text));
        Ok(())
    };
    work.publish(framed(&["a", "bad", "b"]), batch("batch-1")).await;
    let container =
        work.builder().state(work.seen.clone()).batch_handler(store).start().await.unwrap();
    assert_eq!(work.rabbit.receive("work.dlq").await.data, b"bad");
    assert_eq!(work.seen.at_least(2).await, ["a", "b"]);
    work.assert_settled(container).await;
}

#[tokio::test]
async fn fragments_are_ordered_by_their_own_keys() {
    let work = Work::new().await;
    let by_length = |delivery: &Delivery| Some(delivery.body().len());
    let builder = work.builder().in_flight(2).order_by(by_length).stop_timeout(Duration::ZERO);
    let _container = work.obey(builder, &["hang", "held", "a", "b"]).await;
    let mut seen = work.seen.at_least(3).await;
    seen.sort();
    assert_eq!(seen, ["a", "b", "hang"]);
}

#[tokio::test]
async fn the_idempotent_receiver_takes_each_fragment_once_and_a_repeated_batch_never() {
    let work = Work::new().await;
    let _container = work.obey(work.idempotent(), &["same", "same", "other"]).await;
    work.publish(framed(&["same", "same", "other"]), batch("batch-1")).await;
    work.publish(framed(&["last"]), batch("batch-2")).await;
    assert_eq!(work.seen.at_least(4).await, ["same", "same", "other", "last"]);
}

#[tokio::test]
async fn the_idempotent_receiver_lets_a_delayed_fragment_through() {
    let work = Work::new().await;
    let builder = work.idempotent().retry(RetryPolicy::no_retries().delayed([ms(20)]));
    let _container = work.obey(builder, &["a", "once", "b"]).await;
    assert_eq!(work.seen.at_least(4).await, ["a", "once", "b", "once"]);
}

#[tokio::test]
async fn the_idempotent_receiver_skips_the_finished_fragments_of_a_redelivered_batch() {
    let work = Work::new().await;
    let container = work.obey(work.idempotent(), &["a", "hang", "b"]).await;
    work.seen.at_least(2).await;
    container.stop_within(Duration::ZERO).await;
    container.start().await.unwrap();
    assert_eq!(work.seen.at_least(4).await, ["a", "hang", "hang", "b"]);
}

#[tokio::test]
async fn the_idempotent_receiver_lets_a_replayed_fragment_through_once() {
    let work = Work::new().await;
    let builder = work.idempotent().retry(RetryPolicy::no_retries());
    let _container = work.obey(builder, &["a", "once", "b"]).await;
    eventually("it is parked", || async { work.rabbit.ready("work.dlq").await == 1 }).await;
    work.broker.parked("work").replay().await.unwrap();
    work.publish(framed(&["a", "once", "b"]), batch("batch-1")).await;
    work.publish(framed(&["last"]), batch("batch-2")).await;
    assert_eq!(work.seen.at_least(5).await, ["a", "once", "b", "once", "last"]);
}
