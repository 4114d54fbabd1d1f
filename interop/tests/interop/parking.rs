use harness::eventually;
use rabbit_listener::{Destination, Failure, ListenerContainer};
use serde_json::json;

use crate::peer::Peers;

/// Our counterpart of the Java service `Republishing`.
pub(crate) async fn refuse() -> Result<(), Failure> {
    Err(Failure::permanent("out of stock"))
}

/// Starts Spring's failing service, and has it republish one message to `spring.errors`.
async fn fail_in_spring(peers: &Peers) {
    peers.rabbit.declare_classic("spring.errors").await;
    peers.rabbit.bind("spring", "amq.direct", "orders").await;
    peers.spring("listen", json!("Republishing")).await;
    let message = json!({"to": "amq.direct/orders", "id": "order-1", "payloads": ["grüße"]});
    peers.spring("send", message).await;
}

#[tokio::test]
async fn a_message_parked_by_us_reads_like_one_that_spring_republished() {
    let peers = Peers::new().await;
    peers.rabbit.declare_classic("rust.dlq").await;
    peers.rabbit.bind("rust", "amq.direct", "orders").await;
    let _container = peers.builder().handler(refuse).start().await.unwrap();
    fail_in_spring(&peers).await;

    let theirs = peers.spring("receive", json!({"from": "spring.errors"})).await;
    let mut ours = peers.spring("receive", json!({"from": "rust.dlq"})).await;
    let expected = json!({
        "x-exception-message": "out of stock",
        "x-original-exchange": "amq.direct",
        "x-original-routingKey": "orders",
    });
    assert_eq!(theirs["headers"], expected);

    // What we add: where and when it failed, and the attempts, which Spring reads as its own count.
    let headers = ours["headers"].as_object_mut().unwrap();
    assert_eq!(headers.remove("x-failed-queue"), Some(json!("rust")));
    assert_eq!(headers.remove("x-failed-at").unwrap()[0], "Date");
    assert_eq!(std::mem::replace(&mut ours["properties"]["retryCount"], json!(0)), 1);
    assert_eq!(ours, theirs);
}

#[tokio::test]
async fn our_replay_returns_what_spring_republished() {
    let peers = Peers::new().await;
    fail_in_spring(&peers).await;
    eventually("it is republished", || async { peers.rabbit.ready("spring.errors").await == 1 })
        .await;
    // The Rust service takes the Spring one's place.
    peers.spring("stop", json!(null)).await;

    let parked = peers.broker.parked("spring").in_queue("spring.errors").including_unmarked();
    assert_eq!(parked.with_error("out of stock").replay().await.unwrap().matched, 1);

    let delivery = peers.inbox("spring").await.next().await;
    assert_eq!((delivery.id(), &*delivery.to_text().unwrap()), (Some("order-1"), "grüße"));
    assert_eq!(delivery.destination(), &Destination::exchange("amq.direct", "orders"));
    assert_eq!((delivery.attempt(), delivery.headers().get("x-exception-message")), (1, None));
    assert_eq!(peers.rabbit.ready("spring.errors").await, 0);
}

#[tokio::test]
async fn a_spring_listener_handles_what_we_parked_and_replayed() {
    let peers = Peers::new().await;
    peers.rabbit.declare_classic("replies").await;
    let builder = ListenerContainer::builder(&peers.broker).queue("spring");
    let container = builder.handler(refuse).start().await.unwrap();
    peers
        .spring("send", json!({"to": "spring", "replyTo": "replies", "payloads": ["hello"]}))
        .await;
    eventually("it is parked", || async { peers.rabbit.ready("spring.dlq").await == 1 }).await;
    container.stop().await;

    peers.spring("listen", json!("Shouting")).await;
    peers.broker.parked("spring").replay().await.unwrap();
    assert_eq!(peers.rabbit.receive("replies").await.data, b"HELLO");
}
