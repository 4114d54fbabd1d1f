//! Channels on a real broker.

use std::{net::SocketAddr, sync::Arc};

use futures::FutureExt;
use harness::{PATIENCE, Rabbit, eventually, json, within};

use super::*;
use crate::ErrorKind;

pub(super) const TUNING: Tuning =
    Tuning { heartbeat: PATIENCE, frame_max: None, channel_max: None, call_limit: PATIENCE };

pub(super) async fn connect(rabbit: &Rabbit, tuning: Tuning) -> Connection {
    connect_at(rabbit.address(), rabbit, tuning).await
}

pub(super) async fn connect_at(address: SocketAddr, rabbit: &Rabbit, tuning: Tuning) -> Connection {
    let endpoint = Endpoint { host: address.ip().to_string(), port: address.port() };
    let login = Login {
        username: "guest",
        password: "guest",
        vhost: rabbit.vhost(),
        external: false,
        connection_name: "test",
    };
    let open = Connection::open(&endpoint, None, login, tuning, Arc::new(|_| {}), Arc::default());
    within(PATIENCE, open).await.unwrap()
}

async fn setup() -> (Rabbit, Connection) {
    let rabbit = Rabbit::shared().await;
    let connection = connect(&rabbit, TUNING).await;
    rabbit.declare_classic("classic").await;
    rabbit.declare_quorum("quorum").await;
    (rabbit, connection)
}

fn options(queue: &str) -> ConsumeOptions<'_> {
    let quorum = queue == "quorum";
    ConsumeOptions {
        queue,
        quorum,
        tag: "test",
        number: 1,
        prefetch: Some(10),
        ..Default::default()
    }
}

async fn delivery(inbox: &mut Inbox) -> Inbound {
    match within(PATIENCE, inbox.next()).await.unwrap() {
        ChannelEvent::Delivered(inbound) => *inbound,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn bodies_past_half_the_budget_wait_in_files() {
    const SIZE: usize = 300_000;
    let (rabbit, connection) = setup().await;
    rabbit.publish_many("classic", (0..4).map(|byte| vec![byte; SIZE])).await;
    let (channel, mut inbox) = connection.channel(10).await.unwrap();
    let budget = Budget::new(3 * SIZE);
    channel.limit_bytes(&budget);
    channel.consume(options("classic")).await.unwrap();

    let first = delivery(&mut inbox).await;
    assert_eq!(first.message.body, vec![0; SIZE]);
    for byte in 1..4 {
        let spilled = delivery(&mut inbox).await.spilled.unwrap();
        assert_eq!(spilled.read().await.unwrap(), vec![byte; SIZE]);
    }
    assert!((SIZE..SIZE + 1000).contains(&budget.used()));
    drop(first);
    assert_eq!(budget.used(), 0);
}

#[tokio::test]
async fn a_fetched_message_comes_back_unless_it_is_acked() {
    let (rabbit, connection) = setup().await;
    for queue in ["classic", "quorum"] {
        rabbit.publish_many(queue, ["acked", ""]).await;
        let (channel, mut inbox) = connection.channel(1).await.unwrap();
        let first = channel.get(&mut inbox, queue).await.unwrap().unwrap();
        assert_eq!(first.message.body, "acked");
        channel.write(|frames| frames.ack(first.envelope.tag, false));
        let second = channel.get(&mut inbox, queue).await.unwrap().unwrap();
        assert_eq!((second.envelope.tag, second.envelope.redelivered), (2, false));
        assert_eq!(channel.get(&mut inbox, queue).await.unwrap(), None);
        channel.close().await.unwrap();
        eventually("it is back", || async { rabbit.ready(queue).await == 1 }).await;
        assert_eq!(rabbit.drain_text(queue).await, [""]);
    }
}

#[tokio::test]
async fn fetching_leaves_a_consumers_deliveries_in_the_inbox() {
    let (rabbit, connection) = setup().await;
    rabbit.publish_many("classic", ["one", "two"]).await;
    rabbit.publish("quorum", "fetched").await;
    let (channel, mut inbox) = connection.channel(10).await.unwrap();
    channel.consume(options("classic")).await.unwrap();
    eventually("both are delivered", || async { rabbit.ready("classic").await == 0 }).await;
    assert_eq!(channel.get(&mut inbox, "quorum").await.unwrap().unwrap().message.body, "fetched");
    assert_eq!(delivery(&mut inbox).await.message.body, "one");
    assert_eq!(delivery(&mut inbox).await.message.body, "two");
}

#[tokio::test]
async fn giving_up_on_a_fetch_ends_the_channel_and_returns_the_message() {
    let (rabbit, connection) = setup().await;
    rabbit.publish("classic", "held").await;
    let (channel, mut inbox) = connection.channel(1).await.unwrap();
    channel.get(&mut inbox, "classic").await.unwrap().unwrap();
    // Its answer cannot reach an inbox of another channel.
    let (_other, mut silent) = connection.channel(1).await.unwrap();
    assert!(channel.get(&mut silent, "classic").now_or_never().is_none());
    assert_eq!(channel.check().unwrap_err().kind(), ErrorKind::Connection);
    assert_eq!(rabbit.receive("classic").await.data, b"held");
    drop(channel);
    connection.channel(1).await.unwrap();
}

#[tokio::test]
async fn a_single_active_quorum_queue_refuses_a_fetch_as_in_use() {
    let (rabbit, connection) = setup().await;
    let arguments = json!({"x-queue-type": "quorum", "x-single-active-consumer": true});
    rabbit.declare("single", arguments).await;
    rabbit.publish("single", "kept").await;
    let (channel, mut inbox) = connection.channel(1).await.unwrap();
    let error = channel.get(&mut inbox, "single").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InUse, "{error}");
    assert_eq!(channel.check().unwrap_err().kind(), ErrorKind::InUse);
    connection.channel(1).await.unwrap();
}

#[tokio::test]
async fn every_kind_of_queue_delivers_to_a_consumer_with_the_longest_timeout() {
    let (rabbit, connection) = setup().await;
    for queue in ["classic", "quorum"] {
        let (channel, mut inbox) = connection.channel(10).await.unwrap();
        channel
            .consume(ConsumeOptions { timeout: Some(u32::MAX), ..options(queue) })
            .await
            .unwrap();
        rabbit.publish(queue, "hello").await;
        assert_eq!(delivery(&mut inbox).await.message.body, "hello");
    }
}

#[tokio::test]
async fn only_a_quorum_queue_on_4_3_cancels_a_consumer_at_its_own_timeout() {
    let (rabbit, connection) = setup().await;
    for queue in ["classic", "quorum"] {
        let (channel, mut inbox) = connection.channel(10).await.unwrap();
        channel.consume(ConsumeOptions { timeout: Some(200), ..options(queue) }).await.unwrap();
        rabbit.publish(queue, "held").await;
        assert_eq!(delivery(&mut inbox).await.message.body, "held");
        if queue == "quorum" && channel.broker_version() >= (4, 3) {
            assert_eq!(within(PATIENCE, inbox.next()).await.unwrap(), ChannelEvent::Cancelled);
        }
    }
}
