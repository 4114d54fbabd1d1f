//! Routing by key, and changing the count.

use harness::{eventually, json};
use rabbit_listener::{Delivery, Destination, Message, Partitioned};

use super::rig::Rig;
use crate::support::{Seen, builder, ms, record};

#[tokio::test]
async fn a_group_has_the_documented_names_and_routes() {
    let rig = Rig::new(12).await;
    rig.broker.declare(rig.group()).await.unwrap();

    let message = Message::text("").with_key("customer-7");
    rig.broker.publisher().send(rig.accounts.destination(), message).await.unwrap();

    let seen = Seen::<Delivery>::new();
    let reader = builder(&rig.broker).queue("accounts.billing.8").state(seen.clone());
    let _reader = reader.handler(record::<Delivery>).start().await.unwrap();
    let got = seen.at_least(1).await.remove(0);
    assert_eq!(*got.destination(), Destination::exchange("accounts", "8-of-12"));
    rig.rabbit.declare_exchange("accounts", "direct").await;
    let count = json!({"x-queue-type": "quorum", "x-max-length": 12});
    assert!(rig.rabbit.exists("accounts.partitions").await);
    rig.rabbit.declare("accounts.partitions", count).await;
    let replica = rig.replica(0, ms(0)).await;
    let seated = || async {
        rig.rabbit.list_queues().await.iter().any(|queue| queue.name == "accounts.billing.seat.0")
    };
    assert!(seated().await);
    replica.container.pause().await;
    eventually("the seat is free", || async { !seated().await }).await;
}

#[tokio::test]
async fn messages_with_no_key_go_to_every_partition() {
    let rig = Rig::new(4).await;
    rig.broker.declare(rig.group()).await.unwrap();

    let publisher = rig.broker.publisher().with_destination(rig.accounts.destination());
    let sent = publisher.send_all(None, vec![Message::default(); 200]).await;

    assert!(sent.iter().all(Result::is_ok));
    for queue in rig.group().queues() {
        assert!(rig.rabbit.ready(queue.name()).await > 0);
    }
}

/// The steps of the manual.
#[tokio::test]
async fn the_count_changes_with_no_message_out_of_order() {
    let (rig, wider) = (Rig::new(2).await, Partitioned::new("accounts-2", 5));
    let old = rig.replica(0, ms(5)).await;
    rig.broker.declare(wider.group("billing")).await.unwrap();
    rig.send(20, 20).await;

    rig.send_keys(wider.destination(), 0..20, 20).await;

    eventually("the old partitions are empty", || async {
        let mut ready = 0;
        for queue in rig.group().queues() {
            ready += rig.rabbit.ready(queue.name()).await;
        }
        ready == 0 && rig.rabbit.unacked().await == 0
    })
    .await;
    old.container.stop().await;
    let new = builder(&rig.broker).partitions(wider.group("billing")).in_flight(8);
    let _new = rig.journal.listen(new, 1, ms(0)).start().await.unwrap();

    assert_eq!(rig.until_handled().await, 0);
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn an_outbox_routes_by_key_and_names_both_counts_if_they_differ() {
    use futures::TryStreamExt;
    use rabbit_listener::outbox::{Outbox, sqlx};
    let rig = Rig::new(12).await;
    rig.broker.declare(rig.group()).await.unwrap();
    let (pool, _folder) = <sqlx::Sqlite as crate::outbox::rig::Database>::empty().await;
    let outbox = Outbox::new(pool.clone());
    outbox.set_up().await.unwrap();
    let mut connection = pool.acquire().await.unwrap();
    for count in [12, 6] {
        let to = Partitioned::new("accounts", count).destination();
        outbox.send(&mut connection, to, Message::text("").with_key("customer-7")).await.unwrap();
    }

    let relay = outbox.relay(&rig.broker).start().await.unwrap();

    eventually("one is refused", || async { relay.health().refused == 1 }).await;
    assert_eq!(rig.rabbit.ready("accounts.billing.8").await, 1);
    let refused = outbox.refused().list().try_next().await.unwrap().unwrap();
    assert!(refused.error.contains("12 partitions on the broker, but 6 here"), "{refused:?}");
}
