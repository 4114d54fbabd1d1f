//! A dead-lettered message brings along the count of returns that it had in its last queue.

use harness::{Rabbit, eventually, json};
use rabbit_listener::Queue;

use super::audit::*;
use crate::{
    container::script::*,
    support::{ms, setup},
};

/// Fills `q` with messages that have passed another quorum queue's delivery limit.
async fn dead_letter(rabbit: &Rabbit, count: u16) -> Vec<String> {
    let arguments = json!({
        "x-queue-type": "quorum",
        "x-delivery-limit": 20,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "q",
    });
    let bodies = numbered("n", 0..count.into());
    rabbit.declare("source", arguments).await;
    rabbit.publish_many("source", &bodies).await;
    rabbit.return_messages("source", count, 21).await;
    until_ready(rabbit, "q", count.into()).await;
    bodies
}

#[tokio::test]
async fn a_listener_on_our_dead_letter_queue_gets_its_messages() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    broker.declare(Queue::quorum("q")).await.unwrap();
    let bodies = dead_letter(&rabbit, 10).await;

    let _container = script.start(&broker, Queue::quorum("q")).await;

    until_all_handled(&rabbit, &bodies, || script.handled.all()).await;
}

#[tokio::test]
async fn a_listener_on_someone_elses_dead_letter_queue_gets_its_messages() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    rabbit.declare_quorum("q").await;
    let bodies = dead_letter(&rabbit, 10).await;

    let _container = script.start(&broker, "q").await;

    until_all_handled(&rabbit, &bodies, || script.handled.all()).await;
}

/// From RabbitMQ 4.3 on the old count applies in the new queue, so one more return deletes.
#[tokio::test]
async fn graceful_stops_lose_no_message_that_came_with_its_count_used_up() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    rabbit.declare_quorum("q").await;
    let bodies = dead_letter(&rabbit, 500).await;
    script.set_pace(ms(10));
    let done = async || script.handled.len() + rabbit.ready("q.dlq").await as usize;

    for _ in 0..6 {
        let enough = done().await + 10;
        let container = script.on(&broker, "q").in_flight(8).start().await.unwrap();
        let moved = || async { done().await >= enough || rabbit.ready("q").await == 0 };
        eventually("it has made headway", moved).await;
        left_by(&rabbit, &container).await;
    }

    let parked: Vec<_> =
        take_parked(&rabbit, "q").await.into_iter().map(|(body, _)| body).collect();
    let kept = [script.handled.all(), rabbit.drain_text("q").await, parked.clone()].concat();
    assert_eq!(missing(&bodies, &kept), [""; 0], "these are lost");
    assert_eq!(parked.len(), 0, "healthy messages are parked");
}
