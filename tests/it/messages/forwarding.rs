//! A received message that is sent on, or returned as a reply.

use std::time::Duration;

use harness::{
    Permissions, Rabbit, json,
    lapin::{BasicProperties, message::Delivery as Stored},
    table,
};
use rabbit_listener::{
    Broker, Delivery, Destination, Failure, HeaderValue, Message, Queue, RetryPolicy, State,
    idempotency::{Idempotent, MemoryStore},
};

use crate::support::{Seen, builder, connect, ms, record, setup};

const HOUR: Duration = Duration::from_secs(3600);

/// All that can act on a message's way, and one header that cannot.
fn loaded() -> BasicProperties {
    let headers = json!({
        "CC": ["copied"], "x-delay": 5000, "x-acquired-count": 3, "x-delivery-count": 3,
        "x-death": [{"queue": "old", "reason": "expired", "count": 1}],
        "x-first-death-queue": "old", "x-last-death-queue": "old",
        "x-failed-queue": "next", "retry-count": 3, "x-delayed-retries": 2,
        "tenant": "acme",
    });
    BasicProperties::default()
        .with_headers(table(headers))
        .with_message_id("m-1".into())
        .with_user_id("guest".into())
        .with_expiration("600000".into())
        .with_reply_to("next".into())
}

fn header_names(stored: &Stored) -> Vec<&str> {
    let headers = stored.properties.headers().iter().flat_map(|table| table.inner().keys());
    headers.map(|name| name.as_str()).collect()
}

#[track_caller]
fn assert_inert(stored: &Stored) {
    assert_eq!(header_names(stored), ["tenant"]);
    assert_eq!((stored.properties.user_id(), stored.properties.expiration()), (&None, &None));
}

/// The queues `in`, `copied` and `next`, and a user other than the sender.
async fn scene() -> (Rabbit, Broker) {
    let rabbit = Rabbit::shared().await;
    for queue in ["in", "copied", "next"] {
        rabbit.declare_classic(queue).await;
    }
    let broker = connect(rabbit.add_user("relay", "secret", Permissions::ALL).await.url).await;
    (rabbit, broker)
}

async fn received(rabbit: &Rabbit, broker: &Broker) -> Message {
    let seen = Seen::new();
    let container = builder(broker).queue("in").state(seen.clone()).handler(record::<Message>);
    let container = container.start().await.unwrap();
    rabbit.publish_with("", "in", "body", loaded()).await;
    let message = seen.at_least(1).await.remove(0);
    container.stop().await;
    assert_eq!(rabbit.drain("copied").await.len(), 1);
    message
}

#[tokio::test]
async fn a_forward_leaves_out_what_acted_on_the_way_in() {
    let (rabbit, broker) = scene().await;
    let message = received(&rabbit, &broker).await;
    assert_eq!((message.user_id(), message.ttl()), (Some("guest"), Some(ms(600_000))));
    assert!(message.headers().get("CC").is_some(), "the listener sees all that came");
    let mut rebuilt = Message::text("new");
    *rebuilt.headers_mut() = message.headers().clone();

    let publisher = broker.publisher().with_destination(Destination::queue("next"));
    publisher.send(None, message.clone()).await.unwrap();
    for result in publisher.send_all(None, [message.with_body("other").gzip(), rebuilt]).await {
        result.unwrap();
    }

    let [same, compressed, rebuilt] = &rabbit.drain("next").await[..] else { panic!("not three") };
    assert_inert(same);
    assert_inert(rebuilt);
    assert_eq!(header_names(compressed), ["springAutoDecompress", "tenant"]);
    assert_eq!(same.properties.message_id(), loaded().message_id());
    assert_eq!(same.properties.reply_to(), loaded().reply_to(), "the next listener may answer");
    assert_eq!(rabbit.ready("copied").await, 0);
}

#[tokio::test]
async fn what_the_caller_sets_on_a_forward_acts_even_if_it_is_what_came() {
    let (rabbit, broker) = scene().await;
    let message = (received(&rabbit, &broker).await)
        .with_header("CC", vec![HeaderValue::from("copied")])
        .with_user_id("guest")
        .with_ttl(ms(600_000));
    let guest = connect(rabbit.url()).await.publisher();
    guest.send(Destination::queue("next"), message).await.unwrap();

    let copy = rabbit.receive("copied").await;
    assert_eq!(header_names(&copy), ["CC", "tenant"]);
    assert_eq!(copy.properties.user_id(), loaded().user_id());
    assert_eq!(copy.properties.expiration(), loaded().expiration());
}

#[tokio::test]
async fn a_forward_gets_its_publishers_time_to_live() {
    let (rabbit, broker) = scene().await;
    let (message, publisher) = (received(&rabbit, &broker).await, broker.publisher());
    publisher.with_ttl(HOUR).send(Destination::queue("next"), message).await.unwrap();
    assert_eq!(rabbit.receive("next").await.properties.expiration(), &Some("3600000".into()));
}

#[tokio::test]
async fn a_reply_made_from_the_request_is_inert_and_so_is_its_stored_duplicate() {
    let (rabbit, broker) = scene().await;
    let container =
        builder(&broker).queue("in").middleware(Idempotent::new("relay", MemoryStore::new()));
    let container = container.handler(async |request: Message| request.with_body("answer"));
    let _container = container.start().await.unwrap();
    for _ in 0..2 {
        rabbit.publish_with("", "in", "question", loaded()).await;
        let reply = rabbit.receive("next").await;
        assert_inert(&reply);
        assert_eq!(reply.properties.reply_to(), &None);
        assert_eq!(rabbit.drain_text("copied").await, ["question"]);
    }
}

#[tokio::test]
async fn a_retried_message_that_its_listener_sends_back_starts_afresh() {
    let ((_rabbit, broker), seen) = (setup().await, Seen::new());
    let publisher = broker.publisher().with_destination(Destination::queue("q"));
    let sender = publisher.clone();
    let listener = move |State(seen): State<Seen<u32>>, delivery: Delivery| {
        seen.push(delivery.attempt());
        let sender = sender.clone();
        async move {
            match seen.len() {
                1 => return Err(Failure::retry("no")),
                2 => drop(sender.send(None, delivery.message().clone()).await?),
                _ => {}
            }
            Ok(())
        }
    };
    let container = builder(&broker).queue(Queue::classic("q")).state(seen.clone());
    let container = container.retry(RetryPolicy::no_retries().delayed([ms(20)]));
    let _container = container.handler(listener).start().await.unwrap();
    publisher.send(None, Message::text("")).await.unwrap();
    assert_eq!(seen.at_least(3).await, [1, 2, 1]);
}
