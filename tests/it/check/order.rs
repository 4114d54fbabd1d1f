//! How the broker reorders and holds returned messages. Each test asserts the opposite on a broker
//! that lacks the feature.

use harness::{
    Cluster, Rabbit, eventually, json,
    lapin::{Connection, options::BasicNackOptions},
    throughout,
};

use super::{bodies, cure, declare, risks};
use crate::support::ms;

/// Hands the first of two messages back, and gives the order in which they come then.
async fn order_after_a_return(rabbit: &Rabbit) -> Vec<String> {
    rabbit.publish_many("orders", ["1", "2"]).await;
    let channel = rabbit.channel().await;
    let got = channel.basic_get("orders".into(), Default::default()).await.unwrap().unwrap();
    got.delivery.acker.nack(BasicNackOptions { requeue: true, multiple: false }).await.unwrap();
    // On the same channel, so that it follows the return.
    let next = channel.basic_get("orders".into(), Default::default()).await.unwrap().unwrap();
    next.delivery.acker.ack(Default::default()).await.unwrap();
    [vec![String::from_utf8(next.delivery.data).unwrap()], bodies(rabbit, "orders", 1).await]
        .concat()
}

#[tokio::test]
async fn before_4_3_a_return_goes_to_the_back_of_a_queue_with_no_delivery_limit() {
    let rabbit = Rabbit::shared().await;
    let version = rabbit.version().await;
    let none = (version >= (4, 0, 0)).then_some(-1);
    declare(&rabbit, "orders", json!({ "x-delivery-limit": none })).await;

    if version < (4, 3, 0) {
        assert_eq!(order_after_a_return(&rabbit).await, ["2", "1"]);
        cure(&rabbit, &["orders"], &["orders reorder no-delivery-limit"]).await;
    }

    assert_eq!(risks(&rabbit, &["orders"]).await, [""; 0]);
    assert_eq!(order_after_a_return(&rabbit).await, ["1", "2"]);
}

#[tokio::test]
async fn from_4_3_a_delayed_retry_lets_later_messages_overtake() {
    let rabbit = Rabbit::shared().await;
    let arguments = json!({ "x-delayed-retry-type": "all", "x-delayed-retry-min": 1000 });
    declare(&rabbit, "orders", arguments).await;

    if rabbit.version().await >= (4, 3, 0) {
        assert_eq!(order_after_a_return(&rabbit).await, ["2", "1"]);
        cure(&rabbit, &["orders"], &["orders reorder delayed-retry"]).await;
    }

    assert_eq!(risks(&rabbit, &["orders"]).await, [""; 0]);
    assert_eq!(order_after_a_return(&rabbit).await, ["1", "2"]);
}

#[tokio::test]
async fn from_4_3_the_messages_of_a_dead_nodes_consumer_are_held() {
    let rabbit = Rabbit::shared().await;
    let unset = json!({ "x-consumer-disconnected-timeout": null });
    if rabbit.version().await < (4, 3, 0) {
        declare(&rabbit, "orders", unset).await;
        return assert_eq!(risks(&rabbit, &["orders"]).await, [""; 0]);
    }
    let cluster = Cluster::start(3).await;
    let consumer = Connection::connect(&cluster.urls()[2], Default::default()).await.unwrap();
    let channel = consumer.create_channel().await.unwrap();
    let mut held = Vec::new();
    for queue in ["cured", "orders"] {
        declare(&cluster, queue, unset.clone()).await;
        cluster.publish(queue, "tea").await;
        let (options, arguments) = Default::default();
        held.push(
            channel.basic_consume(queue.into(), "".into(), options, arguments).await.unwrap(),
        );
    }
    eventually("both are delivered", || async {
        cluster.ready("cured").await + cluster.ready("orders").await == 0
    })
    .await;
    cure(&cluster, &["cured"], &["cured stall disconnected-timeout"]).await;
    assert_eq!(risks(&cluster, &[]).await, ["orders stall disconnected-timeout"]);

    cluster.node(2).kill().await;

    assert_eq!(bodies(&cluster, "cured", 1).await, ["tea"]);
    throughout(ms(3000), "the other is held", || async { cluster.ready("orders").await == 0 })
        .await;
}
