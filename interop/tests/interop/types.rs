use rabbit_listener::{Json, Message, Router};
use serde_json::json;

use crate::peer::{Order, Peers, order};

#[tokio::test]
async fn the_router_dispatches_on_springs_type_id() {
    let peers = Peers::new().await;
    let router = Router::by_type()
        .route("interop.Order", async |order: Json<Order>| Json(format!("order {}", order.id)))
        .route("interop.Refund", async |refund: Json<Order>| Json(format!("refund {}", refund.id)));
    let _container = peers.builder().handler(router).start().await.unwrap();

    let payloads = [("Refund", order(1)), ("Order", order(2))];
    let replies =
        peers.spring("request", json!({"to": "rust", "json": true, "payloads": payloads}));
    assert_eq!(replies.await, json!(["refund 1", "order 2"]));
}

#[tokio::test]
async fn a_type_id_that_the_user_sets_reaches_the_right_rabbit_handler() {
    let peers = Peers::new().await;
    peers.spring("listen", json!("Dispatching")).await;
    let message = Message::json(&order(1)).unwrap();
    for (request, handler) in [
        (message.clone().with_header("__TypeId__", "interop.Order"), "order 1"),
        (message.clone().with_header("__TypeId__", "refund"), "refund 1"),
        (message, "other"),
    ] {
        assert_eq!(peers.ask_spring(request).await.to_json::<String>().unwrap(), handler);
    }
}

#[tokio::test]
async fn a_type_id_on_a_reply_gives_springs_caller_that_class() {
    let peers = Peers::new().await;
    let refund = async |Json(order): Json<Order>| {
        Message::json(&order).map(|reply| reply.with_header("__TypeId__", "interop.Refund"))
    };
    let _container = peers.builder().handler(refund).start().await.unwrap();
    let request = json!({"to": "rust", "json": true, "payloads": [("Order", order(1))]});
    assert_eq!(peers.spring("request", request).await, json!([("Refund", order(1))]));
}

#[tokio::test]
async fn no_rust_type_name_is_sent_unasked() {
    let message = Message::json(&order(1)).unwrap();
    let read = Peers::new().await.spring_reads(message, json!({"json": true})).await;
    assert_eq!(read["headers"], json!({}));
    assert_eq!(read["properties"]["type"], json!(null));
    assert_eq!(read["payload"], json!(["Map", {"id": ["Integer", "1"], "item": order(1).item}]));
}
