//! A copy keeps all that its original carried, and nothing in it acts again.

use harness::{
    FRAME_MAX, Permissions, Rabbit, RawProperties, RawTable, json,
    lapin::{
        BasicProperties,
        types::{AMQPValue, DecimalValue},
    },
    table,
};
use rabbit_listener::{Destination, Failure, Queue, RetryPolicy};

use super::script::*;
use crate::support::{builder, connect, ms, setup};

fn one_delayed_retry(millis: u64) -> RetryPolicy {
    RetryPolicy::no_retries().delayed([ms(millis)])
}

fn holds(whole: &[u8], part: &[u8]) -> bool {
    whole.windows(part.len()).any(|window| window == part)
}

#[tokio::test]
async fn a_parked_copy_of_a_transient_message_survives_a_restart_field_by_field() {
    let rabbit = Rabbit::exclusive().await;
    let broker = connect(rabbit.url()).await;
    // Unlike a quorum queue, a classic one forgets transient messages.
    rabbit.declare_classic("q.dlq").await;
    let container = Script::new().start(&broker, Queue::classic("q")).await;
    let mut headers = table(json!({
        "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
        "nested": { "list": [1, "two", null, true, 0.5] },
    }));
    for (name, value) in [
        ("i8", AMQPValue::ShortShortInt(-1)),
        ("i16", AMQPValue::ShortInt(-2)),
        ("i32", AMQPValue::LongInt(-3)),
        ("f32", AMQPValue::Float(1.5)),
        ("decimal", AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 314 })),
        ("time", AMQPValue::Timestamp(1_700_000_000)),
        ("bytes", AMQPValue::ByteArray(vec![0, 255].into())),
    ] {
        headers.insert(name.into(), value);
    }
    let properties = BasicProperties::default()
        .with_delivery_mode(1)
        .with_content_type("text/plain".into())
        .with_content_encoding("utf-8".into())
        .with_priority(7)
        .with_correlation_id("request-1".into())
        .with_reply_to("answers".into())
        .with_message_id("order-1".into())
        .with_timestamp(1_600_000_000)
        .with_type("order".into())
        .with_app_id("shop".into())
        .with_headers(headers.clone());
    rabbit.publish_with("", "q", "permanent", properties.clone()).await;
    until_ready(&rabbit, "q.dlq", 1).await;
    container.stop().await;
    rabbit.restart().await;

    let copy = rabbit.receive("q.dlq").await;
    assert_eq!(copy.data, b"permanent");
    for (name, value) in headers.inner() {
        assert_eq!(header(&copy, name.as_str()).as_ref(), Some(value), "{name}");
    }
    assert_eq!(copy.properties.with_headers(headers), properties.with_delivery_mode(2));
}

#[tokio::test]
async fn bytes_that_are_not_text_survive_in_a_copy() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q.dlq").await;
    let _container = Script::new().start(&broker, Queue::classic("q")).await;
    let headers = RawTable::new().string(b"\xff name", b"\xfe value");
    let properties =
        RawProperties::new().with_correlation_id(b"\xff\x00").with_headers(headers.clone());
    let mut raw = rabbit.raw().await;
    raw.publish("", "q", &properties, "permanent").await;

    until_ready(&rabbit, "q.dlq", 1).await;
    let copy = raw.get("q.dlq").await.unwrap().properties;
    assert_eq!(copy.correlation_id(), properties.correlation_id());
    assert!(holds(copy.headers().as_bytes(), headers.as_bytes()));
}

#[tokio::test]
async fn copies_reach_neither_a_sibling_queue_nor_the_one_in_cc() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    broker.declare(Queue::classic("sibling").bind("amq.fanout", "")).await.unwrap();
    let builder = script.on(&broker, Queue::classic("q").bind("amq.fanout", ""));
    let _container = builder.retry(one_delayed_retry(20)).start().await.unwrap();
    let headers = table(json!({ "CC": ["sibling"] }));
    let properties = BasicProperties::default().with_headers(headers.clone());
    rabbit.publish_with("amq.fanout", "", "fail", properties).await;

    let copy = rabbit.receive("q.dlq").await;
    assert_eq!((script.calls.len(), rabbit.ready("sibling").await), (2, 1));
    assert_eq!(header(&copy, "CC"), None);
    assert_eq!(header(&copy, "x-original-cc").as_ref(), headers.inner().get("CC"));
    assert_eq!(text_header(&copy, "x-original-exchange"), "amq.fanout");
}

#[tokio::test]
async fn another_users_id_and_an_expiration_move_to_headers() {
    let (rabbit, script) = (Rabbit::shared().await, Script::new());
    let broker = connect(rabbit.add_user("app", "pw", Permissions::ALL).await.url).await;
    let builder = script.on(&broker, Queue::classic("q")).retry(one_delayed_retry(700));
    let _container = builder.start().await.unwrap();
    // An idle consumer gets a message before it can expire.
    let properties =
        BasicProperties::default().with_user_id("guest".into()).with_expiration("200".into());
    rabbit.publish_with("", "q", "fail", properties).await;

    let copy = rabbit.receive("q.dlq").await;
    let calls = script.calls.all();
    assert!(calls[1].at - calls[0].at >= ms(690), "the expiration cut the delay short");
    assert_eq!((copy.properties.user_id(), copy.properties.expiration()), (&None, &None));
    assert_eq!(text_header(&copy, "x-original-user-id"), "guest");
    assert_eq!(text_header(&copy, "x-original-expiration"), "200");
}

#[tokio::test]
async fn the_brokers_history_of_a_message_moves_to_inert_headers() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    rabbit.declare_classic("q.dlq").await;
    let _container = script.start(&broker, Queue::quorum("q")).await;
    let upstream = Queue::classic("upstream").max_length(0).dead_letter_to(Destination::queue("q"));
    fill(&rabbit, &broker, upstream, ["permanent"]).await;

    let copy = rabbit.receive("q.dlq").await;
    assert_eq!((header(&copy, "x-death"), header(&copy, "x-delivery-count")), (None, None));
    assert!(matches!(header(&copy, "x-original-death"), Some(AMQPValue::FieldArray(_))));
}

#[tokio::test]
async fn a_huge_error_on_headers_that_fill_a_frame_is_parked_and_costs_no_connection() {
    let (rabbit, proxy, broker) = proxied().await;
    rabbit.declare_classic("q.dlq").await;
    let listener = async || Err::<(), _>(Failure::permanent("€".repeat(350_000)));
    let container =
        builder(&broker).queue(Queue::classic("q")).handler(listener).start().await.unwrap();
    let mut raw = rabbit.raw().await;
    // With room for all of the text that is kept, for some of it, and for none.
    for room in [10_000, 3_000, 0] {
        let properties = RawProperties::new().padded_to(FRAME_MAX - room);
        raw.publish("", "q", &properties, "body").await;
        let copy = rabbit.receive("q.dlq").await;

        let error = text_header(&copy, "x-exception-message");
        assert!(!error.is_empty() && error.chars().all(|character| character == '€'));
        let padding = properties.headers();
        let kept = match header(&copy, "padding") {
            Some(_) => padding.as_bytes().ends_with(text_header(&copy, "padding").as_bytes()),
            None => holds(&copy.data, padding.as_bytes()),
        };
        assert!(kept && copy.data.ends_with(b"body"));
    }
    assert_eq!(proxy.open_connections(), proxy.total_connections());
    assert_eq!(left_by(&rabbit, &container).await, 0);
}
