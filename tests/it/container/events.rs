//! The container's events.

use futures::StreamExt;
use harness::{PATIENCE, lapin::BasicProperties, within};
use rabbit_listener::{Event, Queue};

use super::script::*;
use crate::support::{ms, setup};

#[tokio::test]
async fn a_consumer_is_reported_started_failed_and_recovered() {
    let (_rabbit, proxy, broker) = proxied().await;
    let events = broker.events();
    let _container = Script::new().start(&broker, Queue::classic("q")).await;
    proxy.cut();

    let names = events.filter_map(async |event| match event {
        Event::ConsumerStarted { queue, .. } => Some(format!("{queue} started")),
        Event::ConsumerFailed { queue, .. } => Some(format!("{queue} failed")),
        Event::ConsumerRecovered { queue, .. } => Some(format!("{queue} recovered")),
        _ => None,
    });
    let names: Vec<_> = within(PATIENCE, names.take(3).collect()).await;
    assert_eq!(names, ["q started", "q failed", "q recovered"]);
    assert_eq!(proxy.received("basic.consume-ok").len(), 2);
}

#[tokio::test]
async fn a_parked_message_is_reported_with_its_id_and_its_error() {
    let (rabbit, broker) = setup().await;
    let mut events = broker.events();
    let builder = Script::new().on(&broker, Queue::classic("q")).name("billing");
    let _container = builder.start().await.unwrap();
    let properties = BasicProperties::default().with_message_id("order-1".into());
    rabbit.publish_with("", "q", "permanent", properties).await;

    let parked = next_event(&mut events, |event| match event {
        Event::Parked { container, queue, message_id, error, .. } => {
            Some([container, queue, message_id?, error])
        }
        _ => None,
    });
    assert_eq!(parked.await, ["billing", "q", "order-1", "it is hopeless"]);
    assert_eq!(rabbit.ready("q.dlq").await, 1);
}

#[tokio::test]
async fn only_a_silent_queue_is_reported_idle_and_again_while_it_stays_so() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("busy"), ["hold"]).await;
    let builder = script.on(&broker, "busy").queue(Queue::classic("silent")).idle_time(ms(200));
    let _container = builder.start().await.unwrap();
    script.calls.at_least(1).await;

    let mut events = broker.events();
    let idle = |event| match event {
        Event::Idle { queue, duration, .. } => Some((queue, duration)),
        _ => None,
    };
    let (first, second) =
        (next_event(&mut events, idle).await, next_event(&mut events, idle).await);
    assert_eq!([first.0, second.0], ["silent", "silent"]);
    assert!(first.1 >= ms(200) && second.1 >= first.1 + ms(200));
}

#[tokio::test]
async fn a_pool_that_grows_is_reported_scaled() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["hold"; 5]).await;
    let mut events = broker.events();
    let _container = script.on(&broker, "q").consumers(1..=2).start().await.unwrap();
    let scaled = next_event(&mut events, |event| match event {
        Event::Scaled { from, to, .. } => Some((from, to)),
        _ => None,
    });
    assert_eq!(scaled.await, (1, 2));
    script.calls.at_least(2).await;
}

#[tokio::test]
async fn a_subscriber_that_never_reads_slows_nothing_and_learns_what_it_missed() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q.dlq").await;
    fill(&rabbit, &broker, Queue::classic("q"), ["permanent"; 400]).await;
    let mut unread = broker.events();
    let container = Script::new().start(&broker, "q").await;
    until_ready(&rabbit, "q.dlq", 400).await;
    container.stop().await;
    assert!(matches!(unread.next().await, Some(Event::Missed(1..))));
}
