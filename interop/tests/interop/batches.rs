use rabbit_listener::{
    Failure, Json,
    idempotency::{Idempotent, MemoryStore},
};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::peer::{Inbox, Order, Peers, order, with};

fn three_orders() -> Value {
    let payloads = [1, 2, 3].map(|id| ("Order", order(id)));
    json!({"to": "rust", "json": true, "id": "batch-1", "payloads": payloads})
}

/// Has a `BatchingRabbitTemplate` send orders 1 to 3, which must make one message.
async fn send_batch(peers: &Peers, options: Value) {
    peers.spring("sendBatch", with(options, three_orders())).await;
    harness::eventually("the batch is queued", || async { peers.rabbit.ready("rust").await == 1 })
        .await;
}

async fn is_split(options: Value) {
    let peers = Peers::new().await;
    send_batch(&peers, options).await;
    let mut inbox = peers.inbox("rust").await;
    for id in 1..=3 {
        let fragment = inbox.next().await;
        assert_eq!(fragment.to_json::<Order>().unwrap(), order(id));
        assert_eq!(fragment.id(), Some("batch-1"));
        assert_eq!(fragment.headers().get_str("__TypeId__"), Some("interop.Order"));
    }
}

#[tokio::test]
async fn a_batch_is_split() {
    is_split(json!({})).await;
}

#[tokio::test]
async fn a_gzipped_batch_is_split() {
    is_split(json!({"compress": ["gzip"]})).await;
}

#[tokio::test]
async fn a_deflated_batch_is_split() {
    is_split(json!({"compress": ["deflate"]})).await;
}

#[tokio::test]
async fn a_batch_of_one_is_an_ordinary_message() {
    let peers = Peers::new().await;
    peers.spring("sendBatch", json!({"to": "rust", "payloads": ["alone"]})).await;
    assert_eq!(peers.inbox("rust").await.next().await.to_text().unwrap(), "alone");
}

#[tokio::test]
async fn a_failing_fragment_is_parked_alone_as_a_message_that_spring_reads() {
    let peers = Peers::new().await;
    peers.rabbit.declare_classic("rust.dlq").await;
    send_batch(&peers, json!({"compress": ["gzip"]})).await;
    let (sender, mut shipped) = mpsc::unbounded_channel();
    let ship = move |Json(order): Json<Order>| {
        std::future::ready(match order.id {
            2 => Err(Failure::permanent("out of stock")),
            id => sender.send(id).map_err(Failure::from),
        })
    };
    let container = peers.builder().handler(ship).start().await.unwrap();

    let parked = peers.spring("receive", json!({"from": "rust.dlq", "json": true})).await;
    assert_eq!(parked["payload"], json!(["Order", order(2)]));
    for id in [1, 3] {
        assert_eq!(harness::within(harness::PATIENCE, shipped.recv()).await, Some(id));
    }
    container.stop().await;
    assert_eq!((peers.rabbit.ready("rust").await, peers.rabbit.ready("rust.dlq").await), (0, 0));
}

#[tokio::test]
async fn the_idempotent_receiver_tells_fragments_apart_and_knows_a_repeated_batch() {
    let peers = Peers::new().await;
    send_batch(&peers, json!({})).await;
    let builder = peers.builder().middleware(Idempotent::new("shipping", MemoryStore::new()));
    let mut inbox = Inbox::of(builder).await;
    peers.spring("sendBatch", three_orders()).await;
    peers.spring_sends(("Order", order(4)), json!({"json": true, "id": "last"})).await;
    for id in 1..=4 {
        assert_eq!(inbox.next().await.to_json::<Order>().unwrap(), order(id));
    }
}
