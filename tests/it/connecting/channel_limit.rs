//! More calls or workers than a connection may have channels.

use futures::future::join_all;
use harness::{PATIENCE, Rabbit, within};
use rabbit_listener::{Destination, ErrorKind, Message, Queue};

use crate::{
    support::{builder, connect},
    topology::assert_fails,
};

#[tokio::test]
async fn calls_beyond_the_limit_wait_for_a_channel_even_when_the_broker_closes_some() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("q").await;
    let proxy = rabbit.proxy();
    let broker = connect(format!("{}?channel_max=4", proxy.url())).await;
    let calls = ["q", "q", "missing"].repeat(100).into_iter().map(async |queue| {
        let expected = if queue == "q" { Ok(0) } else { Err(ErrorKind::NotFound) };
        let info = broker.queue_info(queue).await;
        let counted = info.as_ref().map(|info| info.messages).map_err(|error| error.kind());
        assert_eq!(counted, expected, "{info:?}");
    });
    join_all(calls).await;
    assert_eq!(proxy.total_connections(), 1);
}

#[tokio::test]
async fn a_publishers_idle_channels_make_room_for_one_that_is_needed() {
    let rabbit = Rabbit::shared().await;
    let publisher = connect(format!("{}?channel_max=2", rabbit.url())).await.publisher();
    // Requests keep a channel for each exchange.
    for exchange in ["amq.direct", "amq.fanout", "amq.topic", "amq.headers"] {
        let reply = publisher.request(Destination::exchange(exchange, "key"), Message::text(""));
        assert_fails(reply.await, ErrorKind::Unroutable, "no queue takes the message");
    }
    publisher.send(Destination::topic("t"), Message::text("")).await.unwrap();
}

#[tokio::test]
async fn a_container_with_more_workers_than_channels_is_told_the_limit_and_a_remedy() {
    let rabbit = Rabbit::shared().await;
    let broker = connect(format!("{}?channel_max=6", rabbit.url())).await;
    let start = |consumers| {
        let queues = builder(&broker).queue(Queue::classic("a")).queue(Queue::classic("b"));
        within(PATIENCE / 2, queues.consumers(consumers).handler(async |_: String| {}).start())
    };
    let refused = start(4).await;
    let text = refused.as_ref().unwrap_err().to_string();
    assert!(text.contains("fewer `consumers`"), "{text}");
    assert_fails(refused, ErrorKind::InvalidSettings, "limit of 6 channels (channel_max)");
    let _container = start(3).await.unwrap();
    assert_eq!(rabbit.consumers("a").await + rabbit.consumers("b").await, 6);
}
