use futures::StreamExt;
use harness::{PATIENCE, eventually, within};
use rabbit_listener::{Event, Failure, Queue};

use crate::support::{builder, setup};

#[tokio::test]
async fn a_subscriber_that_does_not_read_holds_nothing_up_and_learns_what_it_missed() {
    const COUNT: u32 = 400;
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q.dlq").await;
    let container = builder(&broker).queue(Queue::classic("q"));
    let container = container.handler(|| async { Err::<(), _>(Failure::permanent("no")) });
    let container = container.start().await.unwrap();
    let mut unread = broker.events();

    rabbit.publish_many("q", [""; COUNT as usize]).await;
    eventually("all are parked", || async { rabbit.ready("q.dlq").await == COUNT }).await;
    container.stop().await;

    let first = within(PATIENCE, unread.next()).await;
    assert!(matches!(first, Some(Event::Missed(100..))), "{first:?}");
    assert!(matches!(unread.next().await, Some(Event::Parked { .. })));
}

#[tokio::test]
async fn the_stream_ends_when_the_broker_handle_is_closed() {
    let (_rabbit, broker) = setup().await;
    let events = broker.events();
    let _container =
        builder(&broker).queue(Queue::classic("q")).handler(async || ()).start().await.unwrap();
    broker.close().await;
    let events: Vec<_> = within(PATIENCE, events.collect()).await;
    assert!(matches!(events[..], [Event::ConsumerStarted { .. }]), "{events:?}");
}
