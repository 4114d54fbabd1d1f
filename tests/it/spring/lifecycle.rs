//! Starting, stopping and resizing, in scenarios that Spring's container is tested in too.

use std::sync::{Arc, OnceLock};

use harness::{eventually, throughout};
use rabbit_listener::{Destination, ListenerContainer, Message, Queue, State};

use super::Work;
use crate::support::{Seen, builder, ms};

fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| format!("{number:04}")).collect()
}

fn sorted(mut texts: Vec<String>) -> Vec<String> {
    texts.sort();
    texts
}

impl Work {
    async fn until_consumers(&self, queue: &str, count: u32) {
        let what = format!("{queue} has {count} consumers");
        eventually(&what, || async { self.rabbit.consumers(queue).await == count }).await;
    }
}

#[tokio::test]
async fn several_workers_empty_two_queues_and_none_is_left_after_the_stop() {
    let work = Work::new().await;
    work.rabbit.declare_classic("other").await;
    work.rabbit.publish_many("work", numbers(0..10)).await;
    work.rabbit.publish_many("other", numbers(10..20)).await;
    let container = work.record_text(work.builder().queue("other").consumers(3)).await;
    assert_eq!(sorted(work.seen.at_least(20).await), numbers(0..20));

    work.assert_settled(container).await;
    work.until_consumers("work", 0).await;
    work.until_consumers("other", 0).await;
}

#[tokio::test]
async fn nothing_is_handled_between_a_stop_under_load_and_the_restart() {
    let work = Work::new().await;
    work.rabbit.publish_many("work", numbers(0..200)).await;
    // From the twentieth on, calls last until the stop, so a backlog is sure to remain.
    let stopped = Arc::new(OnceLock::new());
    let (seen, was_stopped) = (work.seen.clone(), Arc::clone(&stopped));
    let listener = move |delivery: rabbit_listener::Delivery, text: String| {
        seen.push(text);
        let hold = seen.len() >= 20 && was_stopped.get().is_none();
        async move {
            if hold {
                delivery.cancelled().await;
            }
        }
    };
    let container =
        work.builder().consumers(3).prefetch(10).handler(listener).start().await.unwrap();
    work.seen.at_least(20).await;
    assert!(container.stop().await.is_clean());
    stopped.set(()).unwrap();

    let handled = work.seen.len();
    assert!(handled < 200);
    throughout(ms(200), "nothing is handled", || async { work.seen.len() == handled }).await;
    container.start().await.unwrap();
    work.until_consumers("work", 3).await;
    assert_eq!(sorted(work.seen.at_least(200).await), numbers(0..200));
    work.assert_settled(container).await;
}

#[tokio::test]
async fn a_listener_can_have_its_own_container_restarted() {
    type Own = Arc<OnceLock<ListenerContainer>>;
    let (work, own) = (Work::new().await, Own::default());
    let listener = async |State((own, seen)): State<(Own, Seen<String>)>, text: String| {
        seen.push(text.clone());
        if text == "restart" {
            tokio::spawn(async move {
                let container = own.get().unwrap();
                assert!(container.stop().await.is_clean());
                container.start().await.unwrap();
                seen.push("restarted".to_owned());
            });
        }
    };
    let builder = work.builder().state((Arc::clone(&own), work.seen.clone()));
    own.set(builder.handler(listener).start().await.unwrap()).unwrap();
    work.rabbit.publish("work", "restart").await;
    work.seen.at_least(2).await;
    work.rabbit.publish("work", "next").await;
    assert_eq!(work.seen.at_least(3).await, ["restart", "restarted", "next"]);
    work.broker.close().await;
}

#[tokio::test]
async fn a_queue_that_went_with_a_stop_is_declared_and_bound_again_at_the_restart() {
    let (work, queue) = (Work::new().await, Queue::temporary().subscribe("news"));
    let container = work.record_text(builder(&work.broker).queue(queue.clone())).await;
    container.stop().await;
    eventually("the queue is gone", || async { work.rabbit.queue(queue.name()).await.is_none() })
        .await;

    container.start().await.unwrap();
    work.broker.publisher().send(Destination::topic("news"), Message::text("back")).await.unwrap();
    assert_eq!(work.seen.at_least(1).await, ["back"]);
}

#[tokio::test]
async fn a_pool_at_its_maximum_keeps_it_under_a_higher_floor_and_obeys_a_lower_maximum() {
    let work = Work::new().await;
    work.rabbit.publish_many("work", numbers(0..5000)).await;
    let builder = work.builder().consumers(2..=5).prefetch(1);
    let container = builder.handler(|| tokio::time::sleep(ms(50))).start().await.unwrap();
    let workers = || container.health().queues[0].workers;
    eventually("the pool is full", || async { workers() == 5 }).await;

    container.set_consumers(4..=5).unwrap();
    throughout(ms(200), "the pool stays full", || async { workers() == 5 }).await;
    container.set_consumers(1).unwrap();
    work.until_consumers("work", 1).await;
    assert!(work.rabbit.ready("work").await > 0, "the backlog did not keep the others");
}

#[tokio::test]
async fn a_container_can_start_with_no_queues_and_end_with_none() {
    let work = Work::new().await;
    work.rabbit.declare_classic("other").await;
    let container = work.record_text(builder(&work.broker)).await;
    for queue in ["other", "work"] {
        container.add_queue(queue).await.unwrap();
        work.rabbit.publish(queue, queue).await;
    }
    assert_eq!(sorted(work.seen.at_least(2).await), ["other", "work"]);
    for queue in ["other", "work"] {
        container.remove_queue(queue).await.unwrap();
        work.until_consumers(queue, 0).await;
    }
    assert!(container.health().is_live());
}
