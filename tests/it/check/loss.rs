//! How a consumed queue loses messages.

use harness::{
    NodeConfig, Rabbit, eventually, json,
    lapin::options::{BasicRejectOptions, QueueDeclareOptions},
    table, throughout,
};

use super::{bodies, command, cure, declare, output, risks, stays_ready, until_ready};
use crate::support::{connect, ms};

async fn reject(rabbit: &Rabbit, body: &str) {
    rabbit.publish("orders", body).await;
    let channel = rabbit.channel().await;
    let got = channel.basic_get("orders".into(), Default::default()).await.unwrap().unwrap();
    got.delivery.acker.reject(BasicRejectOptions { requeue: false }).await.unwrap();
    channel.close(200, "".into()).await.unwrap();
}

#[tokio::test]
async fn the_default_delivery_limit_deletes_a_message_except_before_4_0() {
    let rabbit = Rabbit::shared().await;
    declare(&rabbit, "orders", json!({ "x-delivery-limit": null })).await;
    rabbit.publish("orders", "tea").await;
    rabbit.return_messages("orders", 1, 21).await;

    if rabbit.version().await >= (4, 0, 0) {
        stays_ready(&rabbit, "orders", 0).await;
        cure(&rabbit, &["orders"], &["orders lose delivery-limit"]).await;
        rabbit.publish("orders", "tea").await;
        rabbit.return_messages("orders", 1, 22).await;
    }

    assert_eq!(risks(&rabbit, &["orders", "--allow", "no-delivery-limit"]).await, [""; 0]);
    assert_eq!(bodies(&rabbit, "orders", 1).await, ["tea"]);
}

#[tokio::test]
async fn a_limit_in_the_arguments_is_cured_by_dead_lettering_to_the_parking_queue() {
    let rabbit = Rabbit::shared().await;
    declare(&rabbit, "orders", json!({ "x-delivery-limit": 1 })).await;
    let wear_out = async || {
        rabbit.publish("orders", "tea").await;
        rabbit.return_messages("orders", 1, 2).await;
        stays_ready(&rabbit, "orders", 0).await;
    };
    wear_out().await;

    cure(&rabbit, &["orders"], &["orders lose delivery-limit"]).await;

    wear_out().await;
    until_ready(&rabbit, "orders.dlq", 1).await;
    let broker = connect(rabbit.url()).await;
    assert_eq!(broker.parked("orders").replay().await.unwrap().matched, 1);
}

#[tokio::test]
async fn a_dead_letter_exchange_that_is_missing_deletes_what_is_rejected() {
    let rabbit = Rabbit::shared().await;
    declare(&rabbit, "orders", json!({ "x-dead-letter-exchange": "gone" })).await;
    declare(&rabbit, "orders.dlq", json!({})).await;
    reject(&rabbit, "lost").await;
    stays_ready(&rabbit, "orders.dlq", 0).await;

    cure(&rabbit, &["orders"], &["orders lose dead-letter-route"]).await;

    reject(&rabbit, "kept").await;
    assert_eq!(bodies(&rabbit, "orders.dlq", 1).await, ["kept"]);
}

#[tokio::test]
async fn a_dead_letter_exchange_that_is_bound_with_another_key_deletes_what_is_rejected() {
    let rabbit = Rabbit::shared().await;
    declare(&rabbit, "orders", json!({})).await;
    declare(&rabbit, "orders.dlq", json!({})).await;
    rabbit.bind("orders.dlq", "amq.direct", "dead").await;
    rabbit.set_policy("dead", "^orders$", json!({ "dead-letter-exchange": "amq.direct" })).await;
    reject(&rabbit, "lost").await;
    stays_ready(&rabbit, "orders.dlq", 0).await;

    cure(&rabbit, &["orders"], &["orders lose dead-letter-route"]).await;

    reject(&rabbit, "kept").await;
    assert_eq!(bodies(&rabbit, "orders.dlq", 1).await, ["kept"]);
}

#[tokio::test]
async fn dead_letters_are_followed_through_exchanges_to_the_queue_that_takes_them() {
    let rabbit = Rabbit::shared().await;
    let exchange = json!({ "type": "topic", "arguments": { "alternate-exchange": "amq.fanout" } });
    rabbit.node().api("PUT", &format!("exchanges/{}/dead", rabbit.vhost()), exchange).await;
    declare(&rabbit, "orders", json!({ "x-dead-letter-exchange": "dead" })).await;
    declare(&rabbit, "graves", json!({})).await;
    rabbit.bind("graves", "amq.fanout", "").await;
    reject(&rabbit, "kept").await;
    until_ready(&rabbit, "graves", 1).await;
    assert_eq!(risks(&rabbit, &["orders"]).await, [""; 0]);

    rabbit.set_policy("short", "^graves$", json!({ "max-length": 0 })).await;

    until_ready(&rabbit, "graves", 0).await;
    assert_eq!(risks(&rabbit, &["orders"]).await, ["graves lose max-length"]);
}

#[tokio::test]
async fn a_time_to_live_deletes_what_waits() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("orders").await;
    rabbit.declare("quotes", json!({ "x-message-ttl": 100 })).await;
    rabbit.set_policy("brief", "^orders$", json!({ "message-ttl": 100 })).await;
    for queue in ["orders", "quotes"] {
        rabbit.publish(queue, "lost").await;
        until_ready(&rabbit, queue, 0).await;
    }
    assert_eq!(risks(&rabbit, &["--allow", "message-ttl"]).await, [""; 0]);

    cure(&rabbit, &[], &["orders lose message-ttl", "quotes lose message-ttl"]).await;

    for (queue, kept_in) in [("orders", "orders"), ("quotes", "quotes.dlq")] {
        rabbit.publish(queue, "kept").await;
        stays_ready(&rabbit, kept_in, 1).await;
    }
}

#[tokio::test]
async fn a_full_queue_drops_its_oldest_until_it_refuses_the_newest() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare("orders", json!({ "x-max-length-bytes": 3 })).await;
    rabbit.publish_many("orders", ["old", "new"]).await;
    assert_eq!(bodies(&rabbit, "orders", 1).await, ["new"]);

    cure(&rabbit, &["orders"], &["orders lose max-length"]).await;

    rabbit.publish("orders", "old").await;
    assert!(!is_taken(&rabbit, "orders", "new").await);
    assert_eq!(bodies(&rabbit, "orders", 1).await, ["old"]);
}

/// Whether the broker confirms a message.
async fn is_taken(rabbit: &Rabbit, queue: &str, body: &str) -> bool {
    let channel = rabbit.channel().await;
    channel.confirm_select(Default::default()).await.unwrap();
    let (options, properties) = Default::default();
    let sent = channel.basic_publish("".into(), queue.into(), options, body.as_bytes(), properties);
    sent.await.unwrap().await.unwrap().is_ack()
}

#[tokio::test]
async fn a_queue_that_expires_takes_its_messages_along() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("orders").await;
    rabbit.publish("orders", "lost").await;
    let tidy = || rabbit.set_policy("tidy", "^orders$", json!({ "expires": 300 }));
    tidy().await;
    eventually("the queue expires", || async { !rabbit.exists("orders").await }).await;

    rabbit.clear_policy("tidy").await;
    rabbit.declare_classic("orders").await;
    let keeping_it_in_use = rabbit.dead_consumer("orders", 1).await;
    tidy().await;
    cure(&rabbit, &["orders"], &["orders lose expires"]).await;
    keeping_it_in_use.close().await;

    rabbit.publish("orders", "kept").await;
    throughout(ms(1000), "the queue stays", || rabbit.exists("orders")).await;
}

#[tokio::test]
async fn a_transient_queue_is_found_on_a_broker_that_keeps_no_statistics() {
    let config = NodeConfig::new()
        .set("deprecated_features.permit.transient_nonexcl_queues", true)
        .set("management_agent.disable_metrics_collector", true);
    let rabbit = Rabbit::private(config).await;
    let auto_delete = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::durable() };
    for (queue, options) in [("brief", auto_delete), ("orders", Default::default())] {
        let channel = rabbit.channel().await;
        channel.queue_declare(queue.into(), options, table(json!({}))).await.unwrap();
        rabbit.publish(queue, "lost").await;
    }
    assert_eq!(risks(&rabbit, &[]).await, ["brief lose transient", "orders lose transient"]);
    let (_, report, _) = output(command(&rabbit, &["orders"])).await;
    assert!(report.contains("declare it as a `Queue::quorum`") && !report.contains("rabbitmqctl"));

    rabbit.dead_consumer("brief", 1).await.close().await;
    eventually("the queue goes", || async { !rabbit.exists("brief").await }).await;
    let broker = connect(rabbit.url()).await;
    broker.declare(rabbit_listener::Queue::quorum("brief")).await.unwrap();
    broker.close().await;
    rabbit.publish("brief", "kept").await;
    rabbit.dead_consumer("brief", 1).await.close().await;
    rabbit.restart().await;

    assert!(!rabbit.exists("orders").await);
    assert_eq!(bodies(&rabbit, "brief", 1).await, ["kept"]);
    assert_eq!(risks(&rabbit, &[]).await, [""; 0]);
    rabbit.set_policy("short", "^brief$", json!({ "max-length": 1 })).await;
    assert_eq!(risks(&rabbit, &[]).await, ["brief lose max-length"]);
}
