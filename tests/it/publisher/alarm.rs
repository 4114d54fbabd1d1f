//! Sends while a resource alarm makes the broker block publishers.

use futures::{Stream, StreamExt};
use harness::{PATIENCE, Rabbit, eventually, within};
use rabbit_listener::{ErrorKind, Event, Message};

use super::{Scene, failure};
use crate::support::{Seen, builder, ms, record};

async fn next_block_event(events: &mut (impl Stream<Item = Event> + Unpin)) -> Option<String> {
    loop {
        match within(PATIENCE, events.next()).await.unwrap() {
            Event::Blocked { reason, .. } => return Some(reason),
            Event::Unblocked => return None,
            _ => {}
        }
    }
}

#[tokio::test]
async fn an_alarm_is_reported_and_holds_up_sends_but_not_consumers() {
    let scene = Scene::on(Rabbit::exclusive().await).await;
    let (rabbit, mut events, seen) = (&scene.rabbit, scene.broker.events(), Seen::new());
    rabbit.declare_classic("work").await;
    rabbit.publish_many("work", ["job"; 20]).await;
    rabbit.memory_alarm(true).await;
    let send = scene.spawn_send(Message::text("held"));
    assert!(next_block_event(&mut events).await.unwrap().contains("memory"));

    let container = builder(&scene.broker).queue("work").prefetch(1).state(seen.clone());
    let container = container.handler(record::<String>).start().await.unwrap();
    seen.at_least(20).await;
    eventually("all are acked", || async { rabbit.unacked().await == 0 }).await;
    assert!(container.health().publishing_blocked.unwrap().contains("memory"));

    rabbit.memory_alarm(false).await;
    assert_eq!(next_block_event(&mut events).await, None);
    send.await.unwrap().unwrap();
    assert_eq!(container.health().publishing_blocked, None);
    assert_eq!(rabbit.drain_text("q").await, ["held"]);
}

#[tokio::test]
async fn in_an_alarm_sends_time_out_with_the_reason_and_closing_does_not_hang() {
    let mut scene = Scene::on(Rabbit::exclusive().await).await;
    scene.publisher = scene.publisher.with_timeout(ms(1000));
    let mut events = scene.broker.events();
    scene.rabbit.memory_alarm(true).await;
    let written = scene.spawn_send(Message::text("written"));
    next_block_event(&mut events).await.unwrap();

    let error = scene.publisher.send(None, Message::text("kept back")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotSent);
    assert!(error.to_string().contains("memory"), "{error}");
    assert_eq!(failure(&written.await.unwrap()), Some(ErrorKind::Unknown));

    within(PATIENCE / 2, scene.broker.close()).await;
    assert_eq!(scene.published(), 1);
}
