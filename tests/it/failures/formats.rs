//! What the library leaves on the broker. Other versions and other tools read it, so it must not
//! change.

use harness::{FRAME_MAX, RawProperties, RawTable, json, lapin::types::AMQPValue};
use rabbit_listener::RetryPolicy;

use super::{failing, until_ready};
use crate::support::{ms, setup};

#[tokio::test]
async fn the_queues_have_their_names_and_arguments() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("orders").await;
    let (container, _) = failing(&broker, RetryPolicy::no_retries()).await;
    rabbit.publish("orders", "tea").await;
    until_ready(&rabbit, "orders.dlq", 1).await;
    container.stop().await;
    let _running = failing(&broker, RetryPolicy::default().delayed([ms(1500), ms(60_000)])).await;

    let delay = |ttl: u64| {
        json!({
            "x-queue-type": "quorum",
            "x-message-ttl": ttl,
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": "orders",
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        })
    };
    let parking = json!({
        "x-queue-type": "quorum",
        "x-delivery-limit": 2_147_483_647,
        "x-overflow": "reject-publish",
    });
    let queues = rabbit.list_queues().await;
    assert!(queues.iter().all(|queue| queue.durable));
    assert_eq!(
        queues[1..].iter().map(|queue| (&*queue.name, queue.arguments.clone())).collect::<Vec<_>>(),
        [
            ("orders.delay.1500ms", delay(1500)),
            ("orders.delay.60s", delay(60_000)),
            ("orders.dlq", parking),
        ]
    );
}

#[tokio::test]
async fn parked_and_replayed_copies_have_their_header_names_and_types() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("orders").await;
    rabbit.bind("orders", "amq.direct", "eu").await;
    let (container, _) = failing(&broker, RetryPolicy::no_retries().delayed([ms(1)])).await;
    let active = json!({
        "CC": ["nowhere"], "x-delay": 5, "x-delivery-count": 2,
        "x-acquired-count": 3,
    });
    let properties = harness::lapin::BasicProperties::default()
        .with_headers(harness::table(active))
        .with_user_id("guest".into())
        .with_expiration("600000".into());
    rabbit.publish_with("amq.direct", "eu", "tea", properties).await;
    until_ready(&rabbit, "orders.dlq", 1).await;
    container.stop().await;

    let parked = rabbit.receive("orders.dlq").await.properties;
    assert_eq!((parked.user_id(), parked.expiration()), (&None, &None));
    assert_eq!(parked.delivery_mode(), &Some(2));
    let lasting = json!({
        "x-failed-queue": "orders",
        "x-original-exchange": "amq.direct",
        "x-original-routingKey": "eu",
        "x-original-cc": ["nowhere"],
        "x-original-delay": 5,
        "x-original-delivery-count": 2,
        "x-original-acquired-count": 3,
        "x-original-user-id": "guest",
        "x-original-expiration": "600000",
    });
    let failure =
        json!({ "x-exception-message": "out of stock", "retry-count": 2, "x-delayed-retries": 1 });
    let headers = parked.headers().as_ref().unwrap().inner();
    for (name, value) in
        harness::table(lasting.clone()).inner().iter().chain(harness::table(failure).inner())
    {
        assert_eq!(headers.get(name), Some(value), "{name}");
    }
    assert!(matches!(headers["x-failed-at"], AMQPValue::Timestamp(_)));

    rabbit.publish_with("", "orders.dlq", "tea", parked).await;
    broker.parked("orders").replay().await.unwrap();
    let replayed = rabbit.receive("orders").await.properties;
    let headers = replayed.headers().as_ref().unwrap().inner();
    for (name, value) in harness::table(lasting).inner() {
        assert_eq!(headers.get(name), Some(value), "{name}");
    }
    assert!(matches!(headers["x-parked-scan"], AMQPValue::LongString(_)));
}

#[tokio::test]
async fn headers_that_do_not_fit_lead_the_body_as_a_field_table() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("orders").await;
    let _running = failing(&broker, RetryPolicy::no_retries()).await;
    let padding = vec![b'x'; FRAME_MAX - 60];
    let properties = RawProperties::new().with_headers(RawTable::new().string("p", &padding));

    rabbit.raw().await.publish("", "orders", &properties, b"tea").await;

    let parked = rabbit.receive("orders.dlq").await;
    let length = |extra: u32| (padding.len() as u32 + extra).to_be_bytes();
    assert!(parked.data == [&length(7)[..], b"\x01pS", &length(0), &padding, b"tea"].concat());
    let headers = parked.properties.headers().as_ref().unwrap().inner();
    assert_eq!(headers["x-headers-in-body"], AMQPValue::Boolean(true));
    assert_eq!(headers["x-failed-queue"], AMQPValue::LongString("orders".into()));
}
