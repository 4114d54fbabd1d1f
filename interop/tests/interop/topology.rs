use std::time::Duration;

use rabbit_listener::{
    Binding, Declaration, Destination, ErrorKind, Exchange, Message, Overflow, Queue,
};
use serde_json::json;

use crate::peer::Peers;

fn limited(queue: Queue) -> Queue {
    queue
        .message_ttl(Duration::from_secs(60))
        .expires(Duration::from_secs(600))
        .max_length(1000)
        .max_length_bytes(1 << 20)
        .overflow(Overflow::RejectPublish)
        .dead_letter_to(Destination::exchange("dead", "letters"))
        .single_active_consumer()
}

/// Our counterparts of what `Topology.java` declares under these names.
fn declarations() -> Vec<(String, Declaration)> {
    let queues = [
        Queue::classic("plain"),
        Queue::classic("classic"),
        Queue::quorum("quorum").plain(),
        Queue::classic("priorities").priorities(),
        Queue::classic("other-arguments")
            .argument("x-max-priority", 5)
            .argument("x-queue-mode", "lazy"),
        limited(Queue::classic("limited-classic")),
        limited(Queue::quorum("limited-quorum").plain()).delivery_limit(30),
    ];
    let exchanges = [
        Exchange::direct("direct"),
        Exchange::fanout("fanout").auto_delete(),
        Exchange::topic("topic").internal().alternate("direct"),
        Exchange::headers("headers"),
    ];
    let queues = queues.map(|queue| (queue.name().to_owned(), queue.into()));
    let exchanges = exchanges.map(|exchange| (exchange.name().to_owned(), exchange.into()));
    queues.into_iter().chain(exchanges).collect()
}

#[tokio::test]
async fn we_can_declare_what_spring_has_declared() {
    let peers = Peers::new().await;
    for (name, declaration) in declarations() {
        peers.spring("declare", json!(name)).await;
        peers.broker.declare(declaration).await.unwrap();
    }
}

#[tokio::test]
async fn spring_can_declare_what_we_have_declared() {
    let peers = Peers::new().await;
    for (name, declaration) in declarations() {
        peers.broker.declare(declaration).await.unwrap();
        peers.spring("declare", json!(name)).await;
    }
}

#[tokio::test]
async fn a_quorum_queue_that_is_not_plain_conflicts_only_if_we_create_it() {
    let peers = Peers::new().await;
    peers.spring("declare", json!("quorum")).await;
    peers.broker.declare(Queue::quorum("quorum")).await.unwrap();
    peers.spring("declare", json!("quorum")).await;

    peers.broker.delete_queue("quorum").await.unwrap();
    peers.broker.declare(Queue::quorum("quorum")).await.unwrap();
    let theirs = peers.try_spring("declare", json!("quorum")).await.unwrap_err();
    assert!(theirs.contains("inequivalent arg 'x-delivery-limit'"), "{theirs}");
}

#[tokio::test]
async fn other_settings_conflict_on_both_sides() {
    let peers = Peers::new().await;
    peers.spring("declare", json!("plain")).await;
    let ours = peers.broker.declare(Queue::classic("plain").priorities()).await.unwrap_err();
    assert_eq!(ours.kind(), ErrorKind::Mismatch, "{ours}");

    peers.broker.declare(Queue::classic("priorities")).await.unwrap();
    let theirs = peers.try_spring("declare", json!("priorities")).await.unwrap_err();
    assert!(theirs.contains("inequivalent arg 'x-max-priority'"), "{theirs}");
}

#[tokio::test]
async fn our_bindings_are_the_same_bindings_as_springs() {
    let peers = Peers::new().await;
    peers.spring("declare", json!("plain")).await;
    peers.spring("declare", json!("bindings")).await;
    let report = Message::text("").with_header("format", "pdf").with_header("kind", "report");
    let by_headers = Binding::queue("plain", "amq.headers");
    for (exchange, binding) in [
        ("amq.topic", Binding::queue("plain", "amq.topic").key("orders.*")),
        ("amq.headers", by_headers.match_all([("kind", "report"), ("format", "pdf")])),
    ] {
        let (publisher, to) =
            (peers.broker.publisher(), Destination::exchange(exchange, "orders.eu"));
        publisher.send(to.clone(), report.clone()).await.unwrap();
        // The broker removes a binding only if it is equal.
        peers.broker.unbind(binding).await.unwrap();
        let error = publisher.send(to, report.clone()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unroutable);
    }
}
