//! Changing a container while it runs.

use harness::throughout;
use rabbit_listener::{Queue, QueueState};

use super::*;
use crate::support::{connect, ms, until_state};

#[tokio::test]
async fn a_pause_finishes_the_running_call_and_returns_the_buffer() {
    let (rabbit, broker) = with_queue(0..20).await;
    let probe = Probe::holding(3..4);
    let container = probe.start(on_queue(&broker).prefetch(50)).await;
    probe.begun.at_least(4).await;
    tokio::join!(container.pause(), async {
        until_state(&container, QueueState::Paused).await;
        tokio::time::sleep(ms(100)).await;
        probe.gate.open();
    });
    assert_eq!(probe.done.all(), all(0..4));
    until_counts(&rabbit, 16, 0).await;
    assert!(container.health().is_ready());

    container.resume().await;
    assert_eq!(probe.done.at_least(20).await, all(0..20));
}

#[tokio::test]
async fn a_pause_survives_a_reconnect() {
    let (rabbit, broker) = with_queue(0..0).await;
    let probe = Probe::new();
    let container = probe.start(on_queue(&broker)).await;
    container.pause().await;
    assert!(rabbit.close_connections().await > 0);
    publish(&rabbit, 0..3).await;
    throughout(ms(1500), "nothing is taken", || async { rabbit.ready(QUEUE).await == 3 }).await;
    assert_eq!(container.health().queues[0].state, QueueState::Paused);

    container.resume().await;
    assert_eq!(probe.done.at_least(3).await, all(0..3));
}

#[tokio::test]
async fn a_pause_and_a_resume_during_an_outage_return_and_take_effect_after_it() {
    let (rabbit, _broker) = with_queue(0..0).await;
    let (proxy, probe) = (rabbit.proxy(), Probe::new());
    let container = probe.start(on_queue(&connect(proxy.url()).await)).await;
    proxy.refuse_new();
    proxy.cut();
    until_state(&container, QueueState::Recovering).await;
    harness::within(ms(15_000), async {
        container.pause().await;
        container.resume().await;
    })
    .await;
    publish(&rabbit, 0..1).await;
    proxy.accept_new();
    probe.done.at_least(1).await;
}

#[tokio::test]
async fn many_pauses_neither_reorder_a_quorum_queue_nor_use_up_its_delivery_limit() {
    async fn work(State(done): State<Seen<u32>>, Json(number): Json<u32>) {
        tokio::time::sleep(ms(if number < 60 { 20 } else { 0 })).await;
        done.push(number);
    }
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum(QUEUE).await;
    publish(&rabbit, 0..100).await;
    let done = Seen::new();
    let builder = on_queue(&broker).prefetch(100).state(done.clone());
    let container = builder.handler(work).start().await.unwrap();
    for round in 1..=24 {
        done.at_least((done.len() + 1).min(round)).await;
        container.pause().await;
        container.resume().await;
    }
    until_counts(&rabbit, 0, 0).await;
    assert_eq!(done.all(), all(0..100));
}

#[tokio::test]
async fn queues_come_and_go_without_disturbing_the_others() {
    let (rabbit, broker) = with_queue(0..1).await;
    let probe = Probe::holding(0..1);
    let container = probe.start(on_queue(&broker)).await;
    probe.begun.at_least(1).await;

    container.add_queue(Queue::classic("extra")).await.unwrap();
    rabbit.publish("extra", "10").await;
    assert_eq!(probe.done.at_least(1).await, [10]);
    assert!(container.remove_queue("extra").await.unwrap().is_clean());
    assert_eq!((rabbit.consumers("extra").await, rabbit.ready("extra").await), (0, 0));
    assert_eq!(container.health().queues.len(), 1);

    probe.gate.open();
    until_counts(&rabbit, 0, 0).await;
    assert_eq!(probe.begun.all(), [0, 10]);
}

#[tokio::test]
async fn a_reconnect_brings_back_an_added_queue_and_not_a_removed_one() {
    let (rabbit, broker) = with_queue(0..0).await;
    let probe = Probe::new();
    let container = probe.start(on_queue(&broker)).await;
    container.add_queue(Queue::classic("extra")).await.unwrap();
    container.remove_queue(QUEUE).await.unwrap();
    rabbit.close_connections().await;
    publish(&rabbit, 0..1).await;
    rabbit.publish("extra", "10").await;
    assert_eq!(probe.done.at_least(1).await, [10]);
    assert_eq!((rabbit.consumers(QUEUE).await, rabbit.ready(QUEUE).await), (0, 1));
}

#[tokio::test]
async fn a_change_that_cannot_work_is_refused_and_leaves_the_container_as_it_was() {
    let (rabbit, broker) = with_queue(0..0).await;
    let probe = Probe::new();
    let container = probe.start(on_queue(&broker)).await;
    let errors = [
        (container.add_queue("typo").await.unwrap_err(), "typo"),
        (container.add_queue(QUEUE).await.unwrap_err(), QUEUE),
        (container.remove_queue("other").await.unwrap_err(), "other"),
        (container.set_consumers(0).unwrap_err(), "`consumers`"),
    ];
    for (error, name) in errors {
        assert!(error.to_string().contains(name), "{error}");
    }
    let health = container.health();
    assert!(health.is_ready() && health.queues.len() == 1, "{health:?}");
    publish(&rabbit, 0..1).await;
    probe.done.at_least(1).await;
}

#[tokio::test]
async fn a_queue_that_is_added_during_a_pause_waits_for_the_resume() {
    let (rabbit, broker) = with_queue(0..1).await;
    let probe = Probe::new();
    let container = probe.start(builder(&broker).queue(Queue::classic("first"))).await;
    container.pause().await;
    container.add_queue(QUEUE).await.unwrap();
    throughout(ms(300), "nothing is taken", || async { rabbit.ready(QUEUE).await == 1 }).await;
    container.resume().await;
    probe.done.at_least(1).await;
}

#[tokio::test]
async fn a_missing_queue_is_refused_during_a_pause_too() {
    let (_rabbit, broker) = with_queue(0..0).await;
    let container = Probe::new().start(on_queue(&broker)).await;
    container.pause().await;
    assert_eq!(container.add_queue("typo").await.unwrap_err().kind(), ErrorKind::NotFound);
}
