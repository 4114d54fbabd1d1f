//! A message that the broker refuses holds its own key, and no other.

use futures::{StreamExt, TryStreamExt};
use harness::{eventually, json};
use rabbit_listener::{
    Destination, Event, Message,
    outbox::{RefusedMessage, sqlx},
};

use super::rig::*;

on_each_database!(
    a_refused_message_shows_in_health_and_its_key_goes_on_in_order_once_it_is_taken,
    a_message_that_is_discarded_lets_the_next_of_its_key_go,
    a_discard_lets_no_message_overtake_one_that_has_just_been_read,
    a_missing_exchange_is_asked_for_rarely_and_holds_up_no_other,
    a_full_queue_takes_a_keys_messages_in_order,
    a_damaged_row_is_held_and_stops_no_other,
);

async fn until_refused<DB: Database>(rig: &Rig<DB>, count: usize) -> Vec<RefusedMessage> {
    let list = || async { rig.outbox.refused().list().try_collect::<Vec<_>>().await.unwrap() };
    eventually("they are refused", || async { list().await.len() == count }).await;
    list().await
}

async fn a_refused_message_shows_in_health_and_its_key_goes_on_in_order_once_it_is_taken<
    DB: Database,
>() {
    let rig = Rig::<DB>::new().await;
    let (mut events, relay) = (rig.broker.events(), rig.relay().await);
    let missing = Destination::exchange("it's missing", "");
    rig.commit(missing.clone(), [keyed("stuck", 0).with_id("first")]).await;
    rig.commit(q(), (1..1500).map(|number| keyed("stuck", number))).await;
    let refused = until_refused(&rig, 1).await.remove(0);
    rig.commit(q(), [keyed("stuck", 1500), keyed("free", 0)]).await;

    assert_eq!(rig.seen.at_least(1).await[0].key(), Some("free"));
    assert_eq!((refused.message.id(), &refused.destination), (Some("first"), &Some(missing)));
    assert!(refused.error.contains("it's missing") && refused.attempts > 0, "{refused:?}");
    let Some(Event::Refused { message_id, .. }) = events.next().await else { panic!() };
    assert_eq!(message_id.unwrap(), "first");
    eventually("health counts them", || async { relay.health().backlog == 1501 }).await;
    let health = relay.health();
    assert!(health.is_ready() && health.refused == 1 && health.oldest.is_some(), "{health:?}");
    assert!(health.last_error.unwrap().error.contains("it's missing"));

    rig.rabbit.declare_exchange("it's missing", "fanout").await;
    rig.rabbit.bind("q", "it's missing", "").await;
    assert!(rig.outbox.refused().retry().await.unwrap() <= 1);
    rig.commit(q(), (1501..1600).map(|number| keyed("stuck", number))).await;
    assert_eq!(rig.assert_in_order(1601).await, 0);
    eventually("health counts none", || async { relay.health().backlog == 0 }).await;
}

async fn a_message_that_is_discarded_lets_the_next_of_its_key_go<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let _relay = rig.relay().await;
    let lost = |key: &str| keyed(key, "lost").with_id(key);
    rig.commit(Destination::queue("typo"), [lost("a"), lost("b"), Message::text("no key")]).await;
    rig.commit(q(), [keyed("a", "after a"), keyed("b", "after b")]).await;
    until_refused(&rig, 3).await;

    assert_eq!(rig.outbox.refused().with_ids(["b", "unknown"]).discard().await.unwrap(), 1);
    assert_eq!(rig.texts(1).await, ["after b"]);
    assert_eq!(rig.outbox.refused().discard().await.unwrap(), 2);
    assert_eq!(rig.texts(2).await, ["after b", "after a"]);
    rig.until_empty().await;
}

async fn a_discard_lets_no_message_overtake_one_that_has_just_been_read<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let _relay = rig.relay().await;
    for key in 0..8 {
        rig.commit(Destination::queue("typo"), [keyed(key, "lost")]).await;
        until_refused(&rig, 1).await;
        rig.commit(q(), [keyed(key, 0)]).await;
        tokio::time::sleep(crate::support::ms(2 * key)).await;
        rig.outbox.refused().discard().await.unwrap();
        rig.commit(q(), [keyed(key, 1)]).await;
        rig.assert_in_order(2 * (key as usize + 1)).await;
    }
}

async fn a_missing_exchange_is_asked_for_rarely_and_holds_up_no_other<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let proxy = rig.rabbit.proxy();
    rig.commit(Destination::exchange("missing", ""), vec![Message::default(); 5000]).await;
    rig.commit(q(), [Message::text("healthy")]).await;

    let broker = crate::support::connect(proxy.url()).await;
    let _relay = rig.outbox.relay(&broker).start().await.unwrap();

    assert_eq!(rig.texts(1).await, ["healthy"]);
    assert!(proxy.sent("basic.publish").len() < 100);
}

async fn a_full_queue_takes_a_keys_messages_in_order<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    rig.rabbit.declare("small", json!({ "x-max-length": 3, "x-overflow": "reject-publish" })).await;
    rig.commit(Destination::queue("small"), (0..20).map(|number| keyed("k", number))).await;
    let _relay = rig.relay().await;
    until_refused(&rig, 1).await;

    for number in 0..20 {
        assert_eq!(rig.rabbit.receive("small").await.data, number.to_string().into_bytes());
    }
    rig.until_empty().await;
}

async fn a_damaged_row_is_held_and_stops_no_other<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    DB::run(&rig.pool, "INSERT INTO rabbit_listener_outbox (key, message) VALUES (1, 'x')").await;
    rig.commit(q(), [Message::text("whole")]).await;
    let _relay = rig.relay().await;

    assert_eq!(rig.texts(1).await, ["whole"]);
    let refused = until_refused(&rig, 1).await.remove(0);
    assert!(refused.error.contains("damaged") && refused.destination.is_none(), "{refused:?}");
    assert_eq!(rig.outbox.refused().with_ids(["row-1"]).discard().await.unwrap(), 1);
}
