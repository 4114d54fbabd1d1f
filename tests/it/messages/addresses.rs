//! Reply addresses, as each protocol writes them.

use harness::{Permissions, Rabbit, json, lapin::BasicProperties};
use rabbit_listener::{Broker, Destination, ListenerContainer, Message};

use crate::support::{builder, connect, setup};

async fn echo(rabbit: &Rabbit, broker: &Broker) -> ListenerContainer {
    for queue in ["q", "q.dlq"] {
        rabbit.declare_classic(queue).await;
    }
    builder(broker).queue("q").handler(async |text: String| text).start().await.unwrap()
}

async fn ask(rabbit: &Rabbit, address: &str) {
    let properties = BasicProperties::default().with_reply_to(address.into());
    rabbit.publish_with("", "q", address, properties).await;
}

async fn assert_answered(rabbit: &Rabbit, address: &str, queue: &str) {
    ask(rabbit, address).await;
    assert_eq!(String::from_utf8(rabbit.receive(queue).await.data).unwrap(), address);
}

#[tokio::test]
async fn a_reply_reaches_an_address_in_any_protocols_form() {
    let (rabbit, broker) = setup().await;
    let _container = echo(&rabbit, &broker).await;
    rabbit.declare_classic("r/c").await;
    rabbit.declare_exchange("e/x", "fanout").await;
    for (exchange, key) in [("amq.direct", "k/1"), ("amq.topic", "a.*"), ("e/x", "")] {
        rabbit.bind("r/c", exchange, key).await;
    }
    for address in [
        "/queue/r%2Fc",
        "/amq/queue/r%2Fc",
        "/reply-queue/r/c",
        "/exchange/amq.direct/k%2F1",
        "/exchange/e%2Fx",
        "/topic/a.b",
        "/queues/r%2fc",
        "/exchanges/amq.direct/k%2F1",
        "/exchanges/e%2Fx",
        "/r/c",
        "amq.direct/k/1",
        "amq.topic/a.b",
        "direct://amq.direct/k/1",
    ] {
        assert_answered(&rabbit, address, "r/c").await;
    }
}

#[tokio::test]
async fn a_reply_reaches_an_existing_queue_whatever_its_name_looks_like() {
    let (rabbit, broker) = setup().await;
    let _container = echo(&rabbit, &broker).await;
    rabbit.declare_classic("strangers").await;
    rabbit.declare_exchange("orders", "fanout").await;
    rabbit.bind("strangers", "orders", "").await;
    for name in
        ["app/rd", "orders/replies", "/a", "/queue/b", "/topic/c", "/exchange/d/e", "https://f/g"]
    {
        rabbit.declare_classic(name).await;
        assert_answered(&rabbit, name, name).await;
        assert_answered(&rabbit, name, name).await;
    }
    assert_eq!((rabbit.ready("strangers").await, rabbit.ready("q.dlq").await), (0, 0));
}

#[tokio::test]
async fn an_address_that_we_wrote_reaches_its_destination_and_not_its_double() {
    let (rabbit, broker) = setup().await;
    let _container = echo(&rabbit, &broker).await;
    for queue in ["queue/rc", "rc"] {
        rabbit.declare_classic(queue).await;
    }
    rabbit.declare_exchange("e/x", "direct").await;
    rabbit.bind("queue/rc", "e/x", "k").await;
    for destination in [Destination::queue("queue/rc"), Destination::exchange("e/x", "k")] {
        let request = Message::text("").with_reply_to(destination);
        broker.publisher().send(Destination::queue("q"), request).await.unwrap();
        rabbit.receive("queue/rc").await;
    }
    // As release 0.1.0 wrote it.
    rabbit.delete_queue("rc").await;
    assert_answered(&rabbit, "/queue/rc", "queue/rc").await;
}

#[tokio::test]
async fn an_address_is_worked_out_once() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let _container = echo(&rabbit, &connect(proxy.url()).await).await;
    rabbit.declare_classic("answers").await;
    rabbit.bind("answers", "amq.direct", "key").await;
    for _ in 0..5 {
        assert_answered(&rabbit, "amq.direct/key", "answers").await;
    }
    assert_eq!(proxy.sent("basic.publish").len(), 1 + 5);
}

#[tokio::test]
async fn a_user_who_may_write_only_to_the_reply_exchange_is_refused_once() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let url = rabbit.add_user("narrow", "secret", Permissions::ALL).await.url;
    let url = url.replace(&rabbit.address().to_string(), &proxy.address().to_string());
    let _container = echo(&rabbit, &connect(url).await).await;
    let permissions = Permissions { write: r"^amq\.fanout$", ..Permissions::ALL };
    rabbit.set_permissions("narrow", permissions).await;
    rabbit.declare_classic("answers").await;
    rabbit.bind("answers", "amq.fanout", "").await;
    for key in 0..5 {
        assert_answered(&rabbit, &format!("amq.fanout/{key}"), "answers").await;
    }
    assert_eq!(proxy.sent("basic.publish").len(), 1 + 5);
}

#[tokio::test]
async fn a_reply_that_a_full_queue_refuses_goes_to_no_other_reading() {
    let (rabbit, broker) = setup().await;
    let _container = echo(&rabbit, &broker).await;
    rabbit.declare("orders/full", json!({"x-max-length": 0, "x-overflow": "reject-publish"})).await;
    rabbit.declare_classic("strangers").await;
    rabbit.declare_exchange("orders", "fanout").await;
    rabbit.bind("strangers", "orders", "").await;
    assert_answered(&rabbit, "orders/full", "q.dlq").await;
    assert_eq!(rabbit.ready("strangers").await, 0);
}

#[tokio::test]
async fn a_request_whose_reply_queue_is_gone_is_acked_whatever_its_name_looks_like() {
    let (rabbit, broker) = setup().await;
    let container = echo(&rabbit, &broker).await;
    rabbit.declare_classic("answers").await;
    for address in ["gone", "app/gone", "/exchange/app/gone"] {
        ask(&rabbit, address).await;
    }
    assert_answered(&rabbit, "answers", "answers").await;
    assert!(container.stop().await.is_clean());
    assert_eq!((rabbit.ready("q").await, rabbit.ready("q.dlq").await), (0, 0));
}
