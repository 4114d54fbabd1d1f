//! Correcting a parked message on its way back.

use futures::TryStreamExt;
use harness::json;
use rabbit_listener::{
    Delivery, Destination, ErrorKind, Failure, Message, Partitioned, Queue, State,
    idempotency::{Idempotent, MemoryStore},
};

use super::{bodies, listed, numbers, park, text, until_ready};
use crate::support::{Seen, builder, setup};

/// Takes only bodies that start with `good`.
async fn picky(State(seen): State<Seen<Delivery>>, delivery: Delivery) -> Result<(), Failure> {
    if !text(&delivery).starts_with("good") {
        return Err(Failure::permanent("a bad body"));
    }
    seen.push(delivery);
    Ok(())
}

#[tokio::test]
async fn a_corrected_message_keeps_its_id_and_is_handled_once_by_an_idempotent_listener() {
    let ((rabbit, broker), seen) = (setup().await, Seen::<Delivery>::new());
    let container = builder(&broker).queue(Queue::quorum("orders").bind("amq.direct", "eu"));
    let container = container.middleware(Idempotent::new("billing", MemoryStore::new()));
    let _container = container.state(seen.clone()).handler(picky).start().await.unwrap();
    let origin = Destination::exchange("amq.direct", "eu");
    let bad = Message::text("bad tea").with_id("o-1").with_key("k").gzip();
    for _ in 0..2 {
        broker.publisher().send(origin.clone(), bad.clone()).await.unwrap();
    }
    until_ready(&rabbit, "orders.dlq", 2).await;
    let corrected = broker
        .parked("orders")
        .corrected(|message| Ok(Message::text(message.to_text()?.replace("bad", "good"))));

    let preview: Vec<_> = corrected.preview().try_collect().await.unwrap();
    assert_eq!(preview[1].message().content_encoding(), Some("gzip, UTF-8"));
    assert_eq!(preview[1].message().clone().decompressed().unwrap().body(), b"good tea");
    assert_eq!(listed(&broker.parked("orders")).await[1].message().body(), bad.body());
    assert_eq!(corrected.replay().await.unwrap().matched, 2);

    rabbit.publish_with("", "orders", "good end", with_id("end")).await;
    let seen = seen.at_least(2).await;
    assert_eq!(seen.iter().map(text).collect::<Vec<_>>(), ["good tea", "good end"]);
    assert_eq!((seen[0].id(), seen[0].key()), (Some("o-1"), Some("k")));
    assert_eq!((seen[0].attempt(), seen[0].destination()), (1, &origin));
    until_ready(&rabbit, "orders.dlq", 0).await;
}

fn with_id(id: &str) -> harness::lapin::BasicProperties {
    harness::lapin::BasicProperties::default().with_message_id(id.into())
}

#[tokio::test]
async fn a_correction_that_fails_leaves_that_message_and_the_rest_parked_in_order() {
    type Fault = fn(Message) -> Result<Message, Box<dyn std::error::Error + Send + Sync>>;
    let faults: [(Fault, _); 3] = [
        (|_| Err("no price".into()), "failed: no price"),
        (|_| panic!("no price"), "panicked: no price"),
        (|it| Ok(it.with_destination(Destination::queue("other"))), "names a destination"),
    ];
    let (rabbit, broker) = setup().await;
    park(&rabbit, 30).await;
    for (done, (fault, why)) in faults.into_iter().enumerate() {
        let (first, next) = (done.to_string(), (done + 1).to_string());
        let good = first.clone();
        let corrected = broker.parked("orders").corrected(move |message| {
            let is_good = message.id() == Some(&good);
            let message = message.with_body(format!("fixed {good}"));
            if is_good { Ok(message) } else { fault(message) }
        });

        let error = corrected.replay().await.unwrap_err();

        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        let expected = format!("message \"{next}\" stays parked: its correction {why}");
        assert!(error.to_string().contains(&expected), "{error}");
        assert_eq!(rabbit.drain_text("orders").await, [format!("fixed {first}")]);
        assert_eq!(bodies(&broker.parked("orders")).await, numbers(done + 1..30));
    }
}

#[tokio::test]
async fn the_original_stays_parked_unless_its_corrected_copy_is_confirmed() {
    let (rabbit, broker) = setup().await;
    park(&rabbit, 1).await;
    rabbit.delete_queue("orders").await;
    rabbit.declare("orders", json!({ "x-max-length": 0, "x-overflow": "reject-publish" })).await;
    let corrected = broker.parked("orders").corrected(|message| Ok(message.with_body("fixed")));

    // The second scan replaces what it has read with a fresh copy.
    for _ in 0..2 {
        assert!(corrected.replay().await.is_err());
    }

    assert_eq!(rabbit.drain_text("orders.dlq").await, ["0"]);
}

#[tokio::test]
async fn a_body_that_cannot_be_decompressed_can_be_replaced() {
    let (rabbit, broker) = setup().await;
    park(&rabbit, 0).await;
    for id in ["replaced", "untouched"] {
        let corrupt = with_id(id).with_content_encoding("gzip".into());
        rabbit.publish_with("", "orders.dlq", "not gzip", corrupt).await;
    }

    let corrected = broker.parked("orders").corrected(|message| {
        Ok(if message.id() == Some("replaced") { message.with_body("good") } else { message })
    });
    corrected.replay().await.unwrap();

    let encoding = |it: &harness::lapin::message::Delivery| {
        (it.data.clone(), it.properties.content_encoding().as_ref().map(ToString::to_string))
    };
    let sent: Vec<_> = rabbit.drain("orders").await.iter().map(encoding).collect();
    assert_eq!(sent, [(b"good".into(), None), (b"not gzip".into(), Some("gzip".into()))]);
}

#[tokio::test]
async fn a_correction_returns_to_its_partition_and_cannot_change_its_key() {
    let ((rabbit, broker), seen) = (setup().await, Seen::<Delivery>::new());
    let accounts = Partitioned::new("accounts", 2);
    if rabbit.version().await < (4, 0, 0) {
        return assert!(broker.declare(accounts.group("billing")).await.is_err());
    }
    let container = builder(&broker).partitions(accounts.group("billing")).state(seen.clone());
    let _container = container.handler(picky).start().await.unwrap();
    let bad = Message::text("bad").with_key("customer-7");
    broker.publisher().send(accounts.destination(), bad).await.unwrap();
    until_ready(&rabbit, "accounts.billing.dlq", 1).await;
    let parked = broker.parked("accounts.billing");
    let partition = listed(&parked).await[0].queue().to_owned();

    let moved = parked.clone().corrected(|it| Ok(it.with_body("good").with_key("customer-8")));
    let error = moved.replay().await.unwrap_err();
    assert!(error.to_string().contains("changes the key"), "{error}");
    parked.corrected(|it| Ok(it.with_body("good"))).replay().await.unwrap();

    let handled = seen.at_least(1).await.remove(0);
    assert_eq!((handled.key(), handled.queue()), (Some("customer-7"), &*partition));
}
