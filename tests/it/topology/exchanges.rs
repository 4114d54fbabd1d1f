use harness::Rabbit;
use rabbit_listener::{Binding, Broker, Destination, ErrorKind, Exchange, Message, Queue};

use super::assert_fails;
use crate::support::setup;

/// The exchange is named `x`, and the binding leads to the queue `q`.
async fn bound(exchange: Exchange, binding: Binding) -> (Rabbit, Broker) {
    let (rabbit, broker) = setup().await;
    broker.declare(exchange).await.unwrap();
    broker.declare(Queue::classic("q")).await.unwrap();
    broker.declare(binding).await.unwrap();
    (rabbit, broker)
}

fn binding() -> Binding {
    Binding::queue("q", "x")
}

/// Sends each key as a body, and returns those that reach `q`.
async fn routed((rabbit, broker): &(Rabbit, Broker), keys: &[&str]) -> Vec<String> {
    for key in keys {
        let mut message = Message::text(*key);
        message.headers_mut().extend(key.split('.').map(|word| (word, true)));
        let destination = Destination::exchange("x", *key).allow_unroutable();
        broker.publisher().send(destination, message).await.unwrap();
    }
    rabbit.drain_text("q").await
}

#[tokio::test]
async fn each_exchange_type_routes_in_its_own_way() {
    let both = [("a", true), ("b", true)];
    for (exchange, binding, expected) in [
        (Exchange::direct("x"), binding().key("a.*"), &["a.*"][..]),
        (Exchange::topic("x"), binding().key("a.*"), &["a.*", "a.b"]),
        (Exchange::fanout("x"), binding().key("a.*"), &["a.*", "a.b", "b", "c"]),
        (Exchange::headers("x"), binding().match_all(both), &["a.b"]),
        (Exchange::headers("x"), binding().match_any(both), &["a.*", "a.b", "b"]),
        (Exchange::custom("x", "direct"), binding().key("c"), &["c"]),
    ] {
        let scene = bound(exchange, binding).await;
        assert_eq!(routed(&scene, &["a.*", "a.b", "b", "c"]).await, expected);
    }
}

#[tokio::test]
async fn an_unknown_exchange_type_is_refused_and_later_calls_work() {
    let (_rabbit, broker) = setup().await;
    for kind in ["x-no-such-plugin", "fanuot"] {
        assert_fails(broker.declare(Exchange::custom("x", kind)).await, ErrorKind::Refused, kind);
    }
    broker.declare(Exchange::fanout("x")).await.unwrap();
}

#[tokio::test]
async fn an_exchange_of_another_type_is_a_mismatch() {
    let (_rabbit, broker) = bound(Exchange::fanout("x"), binding()).await;
    assert_fails(broker.declare(Exchange::topic("x")).await, ErrorKind::Mismatch, "type");
}

#[tokio::test]
async fn a_removed_binding_routes_no_more() {
    let scene = bound(Exchange::direct("x"), binding().key("a")).await;
    scene.1.declare(Queue::from("q").bind("x", "b")).await.unwrap();
    scene.1.unbind(binding().key("a")).await.unwrap();
    assert_eq!(routed(&scene, &["a", "b"]).await, ["b"]);
}

#[tokio::test]
async fn an_internal_exchange_is_fed_only_by_another_exchange() {
    let scene = bound(Exchange::fanout("inner").internal(), Binding::queue("q", "inner")).await;
    let (broker, link) = (&scene.1, Binding::exchange("inner", "x").key("a"));
    broker.declare(Exchange::direct("x")).await.unwrap();
    broker.declare(link.clone()).await.unwrap();
    assert_eq!(routed(&scene, &["a", "b"]).await, ["a"]);

    let direct =
        broker.publisher().send(Destination::exchange("inner", ""), Message::text("")).await;
    assert_fails(direct.map_err(Into::into), ErrorKind::Refused, "internal");
    broker.unbind(link).await.unwrap();
    assert!(routed(&scene, &["a"]).await.is_empty());
}

#[tokio::test]
async fn an_alternate_exchange_takes_what_has_no_route() {
    let exchange = Exchange::direct("x").alternate("amq.fanout");
    let scene = bound(exchange, Binding::queue("q", "amq.fanout")).await;
    assert_eq!(routed(&scene, &["stray"]).await, ["stray"]);
}

#[tokio::test]
async fn an_exchange_goes_when_it_is_deleted_or_if_auto_delete_with_its_last_binding() {
    let (_rabbit, broker) = bound(Exchange::fanout("x").auto_delete(), binding()).await;
    broker.unbind(binding()).await.unwrap();
    assert_fails(broker.declare(binding()).await, ErrorKind::NotFound, "no exchange");

    broker.declare(Exchange::fanout("x")).await.unwrap();
    broker.delete_exchange("x").await.unwrap();
    assert_fails(broker.declare(binding()).await, ErrorKind::NotFound, "no exchange");
}
