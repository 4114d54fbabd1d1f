//! The JMS headers, the AMQP properties and the bodies.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use harness::{Rabbit, eventually, json, lapin::BasicProperties};
use rabbit_listener::{
    Delivery, DeliveryMode, Destination, ErrorKind, Message, Priority, Publisher, Queue,
};

use super::round_trip;
use crate::support::{Seen, builder, connect, ms, record, setup};

const HOUR: Duration = Duration::from_secs(3600);

/// A publisher whose destination is the classic queue `q`.
async fn sender() -> (Rabbit, Publisher) {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q").await;
    (rabbit, broker.publisher().with_destination(Destination::queue("q")))
}

/// The delivery mode, the priority and the expiration that another client sees.
async fn quality(rabbit: &Rabbit) -> (Option<u8>, Option<u8>, Option<String>) {
    let properties = rabbit.receive("q").await.properties;
    let expiration = properties.expiration().as_ref().map(ToString::to_string);
    (*properties.delivery_mode(), *properties.priority(), expiration)
}

#[tokio::test]
async fn a_sends_destination_wins_over_the_messages_which_wins_over_the_publishers() {
    let (rabbit, publisher) = sender().await;
    rabbit.declare_classic("of-message").await;
    rabbit.declare_classic("of-send").await;
    let addressed = |text| Message::text(text).with_destination(Destination::queue("of-message"));

    publisher.send(None, Message::text("1")).await.unwrap();
    publisher.send(None, addressed("2")).await.unwrap();
    publisher.send(Destination::queue("of-send"), addressed("3")).await.unwrap();

    for (queue, text) in [("q", "1"), ("of-message", "2"), ("of-send", "3")] {
        assert_eq!(rabbit.drain_text(queue).await, [text]);
    }
}

#[tokio::test]
async fn by_default_a_message_is_persistent_has_priority_four_and_never_expires() {
    let (rabbit, publisher) = sender().await;
    publisher.send(None, Message::text("")).await.unwrap();
    assert_eq!(quality(&rabbit).await, (Some(2), Some(4), None));
}

#[tokio::test]
async fn a_publishers_defaults_apply_unless_the_message_has_its_own() {
    let (rabbit, publisher) = sender().await;
    let publisher = publisher
        .with_delivery_mode(DeliveryMode::Transient)
        .with_priority(Priority::HIGHEST)
        .with_ttl(HOUR);
    publisher.send(None, Message::text("")).await.unwrap();
    assert_eq!(quality(&rabbit).await, (Some(1), Some(9), Some("3600000".into())));

    let own = Message::text("")
        .with_delivery_mode(DeliveryMode::Persistent)
        .with_priority(Priority::LOWEST)
        .with_ttl(2 * HOUR);
    publisher.send(None, own).await.unwrap();
    assert_eq!(quality(&rabbit).await, (Some(2), Some(0), Some("7200000".into())));
}

#[tokio::test]
async fn a_persistent_message_survives_a_restart_and_a_transient_one_does_not() {
    let rabbit = Rabbit::exclusive().await;
    rabbit.declare_classic("q").await;
    let publisher = connect(rabbit.url()).await.publisher();
    let publisher = publisher.with_destination(Destination::queue("q"));
    let transient = Message::text("transient").with_delivery_mode(DeliveryMode::Transient);
    publisher.send(None, transient).await.unwrap();
    publisher.send(None, Message::text("persistent")).await.unwrap();
    assert_eq!(rabbit.ready("q").await, 2);

    rabbit.restart().await;
    publisher.send(None, Message::text("later")).await.unwrap();
    assert_eq!(rabbit.drain_text("q").await, ["persistent", "later"]);
}

#[tokio::test]
async fn a_time_to_live_of_zero_means_never_whatever_the_publishers_default() {
    let (rabbit, publisher) = sender().await;
    publisher.with_ttl(ms(1)).send(None, Message::text("").with_ttl(ms(0))).await.unwrap();
    assert_eq!(quality(&rabbit).await.2, None);
}

#[tokio::test]
async fn an_unconsumed_message_expires_and_a_tiny_time_to_live_is_rounded_up() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("expired").await;
    let queue = Queue::classic("q").dead_letter_to(Destination::queue("expired"));
    broker.declare(queue).await.unwrap();

    for (ttl, on_the_wire) in [(Duration::from_nanos(1), "1"), (ms(300), "300")] {
        let (sent, message) = (std::time::Instant::now(), Message::text("").with_ttl(ttl));
        broker.publisher().send(Destination::queue("q"), message).await.unwrap();
        eventually("the message expires", || async { rabbit.ready("expired").await == 1 }).await;
        assert!(sent.elapsed() >= ttl);

        let headers = rabbit.raw().await.get("expired").await.unwrap().properties.headers();
        let field = harness::RawTable::new().string("original-expiration", on_the_wire);
        assert!(super::foreign::holds(&headers, &field), "{headers:?}");
    }
    assert_eq!(rabbit.ready("q").await, 0);
}

#[test]
fn priorities_run_from_zero_to_nine_and_five_is_the_first_expedited() {
    for level in 0..=9 {
        assert_eq!(Priority::new(level).unwrap().is_expedited(), level >= 5);
    }
    assert_eq!(Priority::new(10).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_priority_queue_delivers_expedited_messages_before_normal_ones() {
    let (_rabbit, broker) = setup().await;
    broker.declare(Queue::classic("q").priorities()).await.unwrap();
    for level in [Some(0), None, Some(5), Some(3), Some(9), Some(8)] {
        let mut message = Message::text("");
        if let Some(level) = level {
            message = message.with_priority(Priority::new(level).unwrap());
        }
        broker.publisher().send(Destination::queue("q"), message).await.unwrap();
    }

    let seen = Seen::new();
    let container = builder(&broker).queue("q").state(seen.clone()).handler(record::<Message>);
    let _container = container.start().await.unwrap();
    let levels: Vec<_> = seen.at_least(6).await.iter().map(|m| m.priority().level()).collect();
    assert_eq!(levels, [9, 8, 5, 4, 3, 0]);
}

#[tokio::test]
async fn from_rabbitmq_4_a_quorum_queue_favours_expedited_messages() {
    let (rabbit, broker) = setup().await;
    broker.declare(Queue::quorum("q")).await.unwrap();
    for message in
        [Message::text("normal"), Message::text("urgent").with_priority(Priority::EXPEDITED)]
    {
        broker.publisher().send(Destination::queue("q"), message).await.unwrap();
    }
    let first = if rabbit.version().await >= (4, 0, 0) { "urgent" } else { "normal" };
    assert_eq!(rabbit.drain_text("q").await[0], first);
}

#[tokio::test]
async fn each_send_generates_a_unique_id_and_returns_it() {
    let (rabbit, publisher) = sender().await;
    let results = publisher.send_all(None, vec![Message::text("same"); 50]).await;
    let ids: Vec<_> = results.into_iter().map(Result::unwrap).collect();

    assert_eq!(ids.iter().collect::<HashSet<_>>().len(), 50);
    assert_eq!(ids[0].parse::<uuid::Uuid>().unwrap().get_version_num(), 7);
    assert_eq!(crate::publisher::stored_ids(&rabbit, "q").await, ids);
}

#[tokio::test]
async fn a_send_stamps_the_time() {
    let (_rabbit, broker) = setup().await;
    let before = SystemTime::now() - Duration::from_secs(1);
    let stamped = round_trip(&broker, Message::text("")).await.timestamp().unwrap();
    assert!((before..=SystemTime::now()).contains(&stamped));
}

fn properties() -> BasicProperties {
    BasicProperties::default()
        .with_message_id("id".into())
        .with_correlation_id("correlation".into())
        .with_reply_to("answers/key".into())
        .with_type("type".into())
        .with_app_id("app".into())
        .with_user_id("guest".into())
        .with_content_type("text/csv".into())
        .with_content_encoding("ISO-8859-1".into())
        .with_timestamp(3600)
        .with_expiration("3600000".into())
        .with_delivery_mode(1)
        .with_priority(5)
}

/// The same as [`properties`], with the body "é".
fn message() -> Message {
    Message::bytes(vec![0xE9])
        .with_id("id")
        .with_correlation_id("correlation")
        .with_reply_to(Destination::exchange("answers", "key"))
        .with_message_type("type")
        .with_app_id("app")
        .with_user_id("guest")
        .with_content_type("text/csv")
        .with_content_encoding("ISO-8859-1")
        .with_timestamp(SystemTime::UNIX_EPOCH + HOUR)
        .with_ttl(HOUR)
        .with_delivery_mode(DeliveryMode::Transient)
        .with_priority(Priority::EXPEDITED)
}

#[tokio::test]
async fn another_client_reads_every_property_as_it_was_set() {
    let (rabbit, publisher) = sender().await;
    assert_eq!(publisher.send(None, message()).await.unwrap(), "id");
    let stored = rabbit.receive("q").await;
    assert_eq!((stored.properties, stored.data), (properties(), vec![0xE9]));
}

#[tokio::test]
async fn a_listener_reads_every_property_that_another_client_set() {
    let (rabbit, broker) = setup().await;
    let seen = Seen::new();
    let container = builder(&broker).queue(Queue::classic("q")).state(seen.clone());
    let _container = container.handler(record::<Delivery>).start().await.unwrap();
    rabbit.publish_with("", "q", [0xE9], properties()).await;

    let delivery = seen.at_least(1).await.remove(0);
    assert_eq!(delivery.message(), &message());
    assert_eq!(delivery.to_text().unwrap(), "é");
    assert_eq!(delivery.reply_to(), Some(Destination::exchange("answers", "key")));
    assert_eq!(delivery.destination(), &Destination::queue("q"));
}

#[tokio::test]
async fn only_a_message_that_was_delivered_before_is_marked_redelivered() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q").await;
    rabbit.publish_many("q", ["returned", "fresh"]).await;
    let channel = rabbit.channel().await;
    channel.basic_get("q".into(), Default::default()).await.unwrap().unwrap();
    channel.close(200, "".into()).await.unwrap();
    eventually("the message is back", || async { rabbit.ready("q").await == 2 }).await;

    let seen = Seen::new();
    let container = builder(&broker).queue("q").state(seen.clone()).handler(record::<Delivery>);
    let _container = container.start().await.unwrap();
    let flags: Vec<_> = seen.at_least(2).await.iter().map(Delivery::redelivered).collect();
    assert_eq!(flags, [true, false]);
}

#[tokio::test]
async fn text_and_json_bodies_arrive_with_their_content_types() {
    let (_rabbit, broker) = setup().await;
    let text = round_trip(&broker, Message::text("grüß")).await;
    assert_eq!((text.content_type(), &*text.to_text().unwrap()), (Some("text/plain"), "grüß"));

    let order = json!({ "id": 7, "lines": ["é"] });
    let json = round_trip(&broker, Message::json(&order).unwrap()).await;
    assert_eq!(json.content_type(), Some("application/json"));
    assert_eq!(json.to_json::<serde_json::Value>().unwrap(), order);
}

#[tokio::test]
async fn bytes_arrive_whole_at_every_frame_boundary() {
    let (_rabbit, broker) = setup().await;
    let frame = harness::FRAME_MAX - 8;
    for size in [0, 1, frame - 1, frame, frame + 1, 3 * frame] {
        let body: Vec<u8> = (0..size).map(|n| (n % 251) as u8).collect();
        let delivery = round_trip(&broker, Message::bytes(body.clone())).await;
        assert!(delivery.body() == body, "{size} bytes");
        assert_eq!(delivery.content_type(), Some("application/octet-stream"));
    }
}

#[tokio::test]
async fn a_nul_in_a_key_an_id_or_a_header_name_is_carried() {
    let (rabbit, publisher) = sender().await;
    rabbit.bind("q", "amq.fanout", "").await;
    let message = Message::text("").with_id("a\0b").with_header("a\0b", "");
    publisher.send(Destination::exchange("amq.fanout", "a\0b"), message).await.unwrap();

    let stored = rabbit.raw().await.get("q").await.unwrap();
    assert_eq!(stored.routing_key, b"a\0b");
    assert_eq!(stored.properties.message_id().unwrap(), b"a\0b");
    assert_eq!(stored.properties.headers(), harness::RawTable::new().string("a\0b", ""));
}
