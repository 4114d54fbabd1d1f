//! A count of returns says that a message came back, not why. So it costs no message.

use futures::future::join_all;
use harness::{Proxy, Rabbit, eventually};
use rabbit_listener::{Broker, ListenerContainer, Queue};

use super::{audit::*, replica::Program};
use crate::{
    container::script::*,
    support::{connect, ms, setup},
};

/// Containers that each have a network of their own.
async fn replicas(
    rabbit: &Rabbit,
    script: &Script,
    count: usize,
    workers: usize,
) -> Vec<(Proxy, Broker, ListenerContainer)> {
    let mut replicas = Vec::new();
    for _ in 0..count {
        let proxy = rabbit.proxy();
        let broker = connect(proxy.url()).await;
        let container = script.on(&broker, Queue::quorum("q")).consumers(workers).start();
        let container = container.await.unwrap();
        replicas.push((proxy, broker, container));
    }
    replicas
}

async fn until_workers(container: &ListenerContainer, count: usize) {
    let what = format!("{count} workers are subscribed");
    eventually(&what, || async { container.health().queues[0].workers == count }).await;
}

#[tokio::test]
async fn a_message_that_thirty_dead_consumers_were_offered_is_handled() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    broker.declare(Queue::quorum("q")).await.unwrap();
    let mut dead = Vec::new();
    for _ in 0..30 {
        dead.push(rabbit.dead_consumer("q", 1).await);
    }
    rabbit.publish("q", "tea").await;
    for (consumer, left) in dead.into_iter().zip((0..30).rev()) {
        consumer.close().await;
        until_consumers(&rabbit, "q", left).await;
    }
    assert_eq!(rabbit.ready("q").await, 1, "the broker has deleted it");

    let _container = script.start(&broker, "q").await;

    until_all_handled(&rabbit, &["tea".into()], || script.handled.all()).await;
}

/// The broker drops dead consumers one at a time, and offers the message to the next.
async fn a_message_outlasts_an_outage_of(count: u32) {
    let (rabbit, script) = (Rabbit::shared().await, Script::new());
    let replicas = replicas(&rabbit, &script, count as usize, 1).await;
    for (proxy, ..) in &replicas {
        proxy.refuse_new();
        proxy.stall();
    }
    rabbit.publish("q", "tea").await;
    for ((proxy, ..), left) in replicas.iter().zip((0..count).rev()) {
        proxy.cut();
        eventually("it is dropped", || async { rabbit.consumers("q").await <= left }).await;
    }
    assert_eq!(rabbit.ready("q").await, 1, "the broker has deleted it");

    replicas.iter().for_each(|(proxy, ..)| proxy.accept_new());

    until_all_handled(&rabbit, &["tea".into()], || script.handled.all()).await;
}

#[tokio::test]
async fn one_outage_of_24_replicas_deletes_no_message() {
    a_message_outlasts_an_outage_of(24).await;
}

#[tokio::test]
async fn one_outage_of_12_replicas_parks_no_message() {
    a_message_outlasts_an_outage_of(12).await;
}

#[tokio::test]
async fn messages_that_32_workers_hold_through_cuts_are_not_parked() {
    let (rabbit, script) = (Rabbit::shared().await, Script::new());
    let replicas = replicas(&rabbit, &script, 4, 8).await;
    // Quick calls open the prefetch, so that each worker has room for what the others return.
    let (quick, held) = (numbered("n", 0..300), numbered("unavailable", 0..100));
    rabbit.publish_many("q", &quick).await;
    until_all_handled(&rabbit, &quick, || script.handled.all()).await;
    rabbit.publish_many("q", &held).await;

    for _ in 0..3 {
        let calls = script.calls.len();
        until_with_none_parked(&rabbit, "a call fails", || script.calls.len() > calls).await;
        let mut events: Vec<_> = replicas.iter().map(|(_, broker, _)| broker.events()).collect();
        replicas.iter().for_each(|(proxy, ..)| proxy.cut());
        join_all(events.iter_mut().map(until_recovered)).await;
    }

    script.release();
    until_all_handled(&rabbit, &held, || script.handled.all()).await;
}

#[tokio::test]
async fn scaling_up_and_down_parks_nothing() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let bodies = numbered("n", 0..600);
    fill(&rabbit, &broker, Queue::quorum("q"), &bodies).await;
    script.set_pace(ms(100));
    // With room to spare, a worker that is about to go receives what its siblings return.
    let container = script.on(&broker, "q").prefetch(100).start().await.unwrap();

    for workers in [8, 1].repeat(15) {
        container.set_consumers(workers).unwrap();
        until_workers(&container, workers).await;
        let enough = bodies.len().min(script.calls.len() + workers);
        until_with_none_parked(&rabbit, "calls go on", || script.calls.len() >= enough).await;
    }

    script.set_pace(None);
    until_all_handled(&rabbit, &bodies, || script.handled.all()).await;
}

#[tokio::test]
async fn eight_workers_that_turn_slow_park_nothing() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let _container = script.on(&broker, Queue::quorum("q")).consumers(8).start().await.unwrap();
    let (quick, slow) = (numbered("n", 0..500), numbered("n", 500..700));
    rabbit.publish_many("q", &quick).await;
    until_all_handled(&rabbit, &quick, || script.handled.all()).await;

    script.set_pace(ms(1000));
    rabbit.publish_many("q", &slow).await;
    until_with_none_parked(&rabbit, "slow calls go on", || script.handled.len() >= 524).await;

    script.set_pace(None);
    until_all_handled(&rabbit, &slow, || script.handled.all()).await;
}

#[tokio::test]
async fn graceful_restarts_of_eight_workers_park_nothing() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let bodies = numbered("unavailable", 0..20);
    fill(&rabbit, &broker, Queue::quorum("q"), &bodies).await;
    let container = script.on(&broker, "q").consumers(8).start().await.unwrap();

    for _ in 0..22 {
        stop_promptly(&container).await;
        let calls = script.calls.len();
        container.start().await.unwrap();
        until_with_none_parked(&rabbit, "a call fails", || script.calls.len() > calls).await;
    }

    script.release();
    until_all_handled(&rabbit, &bodies, || script.handled.all()).await;
}

/// A cut ends a call's channel as a crash does, but the process is there to tell.
async fn twelve_cuts_during_a_call_park_nothing(queue: Queue) {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, queue, ["hold"]).await;
    let container = script.start(&broker, "q").await;

    for call in 1..=12 {
        until_with_none_parked(&rabbit, "it is called", || script.calls.len() >= call).await;
        proxy.cut();
        script.release_one();
    }

    script.release();
    until_with_none_parked(&rabbit, "it is handled", || script.handled.len() > 12).await;
    assert_eq!(left_by(&rabbit, &container).await, 0);
}

#[tokio::test]
async fn a_message_whose_connection_is_cut_again_and_again_is_not_parked_from_a_quorum_queue() {
    twelve_cuts_during_a_call_park_nothing(Queue::quorum("q")).await;
}

#[tokio::test]
async fn a_message_whose_connection_is_cut_again_and_again_is_not_parked_from_a_classic_queue() {
    twelve_cuts_during_a_call_park_nothing(Queue::classic("q")).await;
}

/// Nothing tells the messages apart, and several processes have one in a call at once.
async fn twins_are_all_handled(queue: Queue) {
    let (rabbit, broker) = setup().await;
    fill(&rabbit, &broker, queue, ["take 200"; 24]).await;
    rabbit.return_messages("q", 24, 12).await;

    let replicas = [(); 4].map(|()| Program::default().spawn(&rabbit.url()));

    let handled = || replicas.iter().map(|replica| replica.handled().len()).sum::<usize>();
    for count in 1..=24 {
        until_with_none_parked(&rabbit, "another is handled", || handled() >= count).await;
    }
}

#[tokio::test]
async fn identical_messages_that_came_back_often_are_not_parked_from_a_quorum_queue() {
    twins_are_all_handled(Queue::quorum("q")).await;
}

#[tokio::test]
async fn identical_messages_that_came_back_often_are_not_parked_from_a_classic_queue() {
    twins_are_all_handled(Queue::classic("q")).await;
}

#[tokio::test]
async fn a_quorum_queue_that_exists_with_no_other_arguments_is_used_as_it_is() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    rabbit.declare_quorum("q").await;
    rabbit.declare_quorum("q.dlq").await;
    rabbit.publish_many("q", ["permanent", "tea"]).await;

    broker.declare(Queue::quorum("q")).await.unwrap();
    let _container = script.start(&broker, Queue::quorum("q")).await;

    script.until_handled("tea").await;
    assert_eq!(rabbit.receive("q.dlq").await.data, b"permanent");
}

#[tokio::test]
async fn messages_that_are_well_short_of_someone_elses_limit_are_handled() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let bodies = numbered("n", 0..10);
    rabbit.declare_quorum("q").await;
    rabbit.publish_many("q", &bodies).await;
    rabbit.return_messages("q", 10, 13).await;

    let _container = script.start(&broker, "q").await;

    until_all_handled(&rabbit, &bodies, || script.handled.all()).await;
}

#[tokio::test]
async fn restarts_park_a_message_before_someone_elses_limit_deletes_it_and_say_why() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let bodies = numbered("unavailable", 0..2);
    rabbit.declare_quorum("q").await;
    rabbit.publish_many("q", &bodies).await;
    let container = script.on(&broker, "q").in_flight(8).start().await.unwrap();

    for _ in 0..25 {
        stop_promptly(&container).await;
        let calls = script.calls.len();
        container.start().await.unwrap();
        eventually("a call fails, or all are parked", || async {
            script.calls.len() > calls || rabbit.ready("q.dlq").await as usize >= bodies.len()
        })
        .await;
    }

    left_by(&rabbit, &container).await;
    let (parked, errors): (Vec<_>, Vec<_>) = take_parked(&rabbit, "q").await.into_iter().unzip();
    let kept = [parked, rabbit.drain_text("q").await].concat();
    assert_eq!(missing(&bodies, &kept), [""; 0], "these are lost");
    errors.iter().for_each(|error| assert_mentions(error, "delivery limit"));
}
