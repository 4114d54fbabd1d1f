//! What the migration page says about Spring.

use harness::eventually;
use rabbit_listener::{Destination, Message};
use serde_json::json;

use crate::peer::{Order, Peers, order};

const PAGE: &str = include_str!("../../../docs/spring.md");

#[tokio::test]
async fn the_java_listener_on_the_migration_page_replies_and_parks() {
    let words = |code: &str| code.split_whitespace().collect::<Vec<_>>().join(" ");
    let listing = PAGE.split("```").find_map(|block| block.strip_prefix("java")).unwrap();
    let source = include_str!("../../src/main/java/interop/Shipping.java");
    assert!(words(source).contains(&words(listing)), "the page shows the code that runs");

    let peers = Peers::new().await;
    peers.spring("ship", json!(null)).await;
    let orders = peers.broker.publisher().with_destination(Destination::queue("orders"));
    let receipt = orders.request(None, Message::json(&order(1)).unwrap()).await.unwrap();
    assert_eq!(receipt.to_text().unwrap(), r#"{"id":1}"#);

    let empty = Message::json(&Order { id: 2, item: String::new() }).unwrap();
    orders.send(None, empty.clone()).await.unwrap();
    assert_eq!(peers.rabbit.receive("orders.dlq").await.data, empty.body());
}

#[tokio::test]
async fn the_migration_page_names_every_container_setting() {
    let settings = Peers::new().await.spring("containerSettings", json!(null)).await;
    let mut settings: Vec<String> = serde_json::from_value(settings).unwrap();
    assert!(settings.iter().any(|name| name == "prefetchCount"));
    settings.retain(|name| !PAGE.contains(&format!("`{name}`")));
    assert!(settings.is_empty(), "the page lacks {settings:?}");
}

#[tokio::test]
async fn springs_defaults_are_those_on_the_migration_page() {
    let defaults = json!({
        "acknowledgeMode": "AUTO",
        "afterReceivePostProcessors": null,
        "batchSize": 1,
        "concurrentConsumers": 1,
        "confirmType": "NONE",
        "defaultRequeueRejected": true,
        "deliveryMode": "PERSISTENT",
        "errorHandler.discardFatalsWithXDeath": true,
        "forceStop": false,
        "idleEventInterval": 0,
        "messageId": null,
        "mismatchedQueuesFatal": false,
        "missingQueuesFatal": true,
        "possibleAuthenticationFailureFatal": true,
        "prefetchCount": 250,
        "priority": 0,
        "publisherReturns": false,
        "rabbitConnectionFactory.requestedHeartbeat": 60,
        "receiveTimeout": 1000,
        "recoveryBackOff.interval": 5000,
        "replyTimeout": 5000,
        "shutdownTimeout": 5000,
        "timestamp": null,
        "usePublisherConnection": false,
    });
    assert_eq!(Peers::new().await.spring("defaults", json!(null)).await, defaults);
}

#[tokio::test]
async fn spring_by_default_requeues_a_failure_again_and_again() {
    let peers = Peers::new().await;
    peers.spring("listen", json!("Failing")).await;
    assert_eq!(peers.ask_spring(Message::text("done")).await.to_text().unwrap(), "done at call 10");
}

#[tokio::test]
async fn spring_by_default_rejects_a_body_that_does_not_convert() {
    let peers = Peers::new().await;
    peers.rabbit.delete_queue("spring").await;
    let dead_letters = json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "rust"});
    peers.rabbit.declare("spring", dead_letters).await;
    peers.spring("listen", json!("Typed")).await;
    let broken = Message::json(&()).unwrap().with_body("{");
    peers.broker.publisher().send(Destination::queue("spring"), broken).await.unwrap();
    eventually("it is dead-lettered", || async { peers.rabbit.ready("rust").await == 1 }).await;
}
