//! A fault that silently did not happen would let the library's tests pass for nothing.

use std::time::Duration;

use harness::{
    FRAME_MAX, Fields, PATIENCE, Proxy, Rabbit, RawProperties, RawTable, eventually,
    lapin::{self, Channel, Confirmation, Connection},
    within,
};
use tokio::time::timeout;

const A_WHILE: Duration = Duration::from_millis(300);

async fn connect(proxy: &Proxy) -> lapin::Result<(Connection, Channel)> {
    let connection = Connection::connect(&proxy.url(), Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    Ok((connection, channel))
}

/// The body spans several frames.
async fn publish(channel: &Channel) -> lapin::Result<Confirmation> {
    let (options, properties) = Default::default();
    let body = vec![0; 3 * FRAME_MAX];
    channel.basic_publish("".into(), "q".into(), options, &body, properties).await?.await
}

#[tokio::test]
async fn a_cut_falls_on_the_chosen_side_of_a_publish() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("q").await;
    let proxy = rabbit.proxy();

    let (_connection, channel) = connect(&proxy).await.unwrap();
    let trigger = proxy.cut_before("basic.publish");
    assert!(within(PATIENCE, publish(&channel)).await.is_err());
    assert!(trigger.has_fired());
    assert_eq!(rabbit.ready("q").await, 0);

    let (_connection, channel) = connect(&proxy).await.unwrap();
    proxy.cut_after("basic.publish");
    assert!(within(PATIENCE, publish(&channel)).await.is_err());
    eventually("the message", || async { rabbit.ready("q").await == 1 }).await;

    let (_connection, channel) = connect(&proxy).await.unwrap();
    proxy.cut_before_receiving("basic.ack");
    assert!(within(PATIENCE, publish(&channel)).await.is_err());
    assert_eq!(rabbit.ready("q").await, 2);
    assert_eq!((proxy.total_connections(), proxy.open_connections()), (3, 0));
}

#[tokio::test]
async fn a_stall_holds_frames_back_and_dropped_confirms_never_arrive() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("q").await;
    let proxy = rabbit.proxy();
    let (_connection, channel) = connect(&proxy).await.unwrap();

    let trigger = proxy.stall_before("basic.publish");
    assert!(timeout(A_WHILE, publish(&channel)).await.is_err());
    trigger.fired().await;
    assert_eq!(rabbit.ready("q").await, 0);

    proxy.drop_confirms(true);
    proxy.resume();
    assert!(timeout(A_WHILE, publish(&channel)).await.is_err());
    eventually("both messages", || async { rabbit.ready("q").await == 2 }).await;
    assert_eq!(proxy.sent("basic.publish").len(), 2);
    assert!(proxy.received("basic.ack").is_empty());
}

#[tokio::test]
async fn new_connections_are_refused_silenced_or_forwarded() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();

    proxy.refuse_new();
    assert!(within(PATIENCE, connect(&proxy)).await.is_err());
    proxy.silence_new();
    assert!(timeout(A_WHILE, connect(&proxy)).await.is_err());
    proxy.cut();
    proxy.accept_new();
    let (_connection, channel) = connect(&proxy).await.unwrap();

    channel.basic_qos(7, Default::default()).await.unwrap();
    let qos = &proxy.sent("basic.qos")[0];
    assert_eq!(qos.fields, Fields::Qos { prefetch: 7, global: false });
    proxy.cut_connection(qos.connection);
    eventually("the cut", || async { !channel.status().connected() }).await;
}

#[tokio::test]
async fn odd_bytes_pass_through_the_broker_unchanged() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("q").await;
    rabbit.bind("q", "amq.fanout", "").await;
    let headers = RawTable::new()
        .table("deep", RawTable::nested(100))
        .string("nul\0name", "value")
        .string(b"odd\xff", b"\xfe");
    let properties = RawProperties::new()
        .with_correlation_id(b"\xff\xfe")
        .with_headers(headers)
        .padded_to(FRAME_MAX);

    let mut raw = rabbit.raw().await;
    raw.publish("amq.fanout", b"\xff", &properties, "body").await;

    let message = raw.get("q").await.unwrap();
    assert_eq!(message.routing_key, b"\xff");
    assert!(message.properties == properties);
    assert_eq!(message.body, b"body");
    assert!(raw.get("q").await.is_none());
}
