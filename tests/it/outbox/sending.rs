//! A message goes out, whole, if and only if its transaction commits.

use futures::future::join_all;
use rabbit_listener::{
    Destination, ErrorKind, Message, Priority,
    outbox::{Outbox, sqlx},
};

use super::rig::*;
use crate::support::ms;

on_each_database!(
    only_what_commits_is_sent,
    a_message_keeps_all_that_it_has,
    what_can_never_be_sent_is_refused_and_the_transaction_goes_on,
    a_backlog_of_small_and_large_messages_keeps_each_keys_order,
    set_up_is_safe_from_many_at_once_and_a_relay_needs_it,
    a_row_in_the_documented_format_is_sent,
);

async fn only_what_commits_is_sent<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let _relay = rig.relay().await;
    // Each finds the table empty, where a database could hand out the same id again.
    for (round, text) in ["first", "second", "third"].into_iter().enumerate() {
        let mut tx = rig.pool.begin().await.unwrap();
        rig.outbox.send(&mut tx, q(), keyed("k", "rolled back")).await.unwrap();
        tx.rollback().await.unwrap();
        rig.commit(q(), [keyed("k", text)]).await;
        rig.texts(round + 1).await;
        rig.until_empty().await;
    }
    assert_eq!(rig.texts(3).await, ["first", "second", "third"]);
}

async fn a_message_keeps_all_that_it_has<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    rig.rabbit.bind("q", "amq.direct", "eu").await;
    let message = Message::bytes(vec![0, 255, b'\'', b'\\'])
        .with_destination(Destination::exchange("amq.direct", "eu"))
        .with_header("count", 7_u8)
        .with_key("'); DROP TABLE --\0é")
        .with_correlation_id("talk")
        .with_priority(Priority::EXPEDITED)
        .with_ttl(ms(600_000));
    let mut tx = rig.pool.begin().await.unwrap();
    let id = rig.outbox.send(&mut tx, None, message.clone()).await.unwrap();
    tx.commit().await.unwrap();

    let _relay = rig.relay().await;

    let got = rig.seen.at_least(1).await.remove(0);
    assert_eq!((got.id(), got.correlation_id()), (Some(&*id), Some("talk")));
    assert_eq!((got.body(), got.headers()), (message.body(), message.headers()));
    assert_eq!((got.priority(), got.ttl()), (message.priority(), message.ttl()));
    assert_eq!(got.destination(), message.destination().unwrap());
    assert!(got.timestamp().is_some() && got.delivery_mode() == Some(Default::default()));
}

async fn what_can_never_be_sent_is_refused_and_the_transaction_goes_on<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let (mut tx, long) = (rig.pool.begin().await.unwrap(), "x".repeat(200_000));
    let direct_reply = Destination::queue("amq.rabbitmq.reply-to");
    for (destination, message, kind) in [
        (None, Message::default(), ErrorKind::InvalidInput),
        (Some(Destination::queue(&long)), Message::default(), ErrorKind::InvalidInput),
        (Some(q()), Message::default().with_id(&long), ErrorKind::InvalidInput),
        (Some(q()), Message::default().with_reply_to(direct_reply), ErrorKind::InvalidInput),
        (Some(q()), Message::default().with_header("h", &long), ErrorKind::TooLarge),
    ] {
        let error = rig.outbox.send(&mut tx, destination, message).await.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
    }
    rig.outbox.send(&mut tx, q(), Message::default()).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(rig.rows("").await, 1);
}

async fn a_backlog_of_small_and_large_messages_keeps_each_keys_order<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    // More keys than PostgreSQL has room to lock, and more bytes than one read takes.
    let large = |number: usize| keyed("large", "0".repeat(3 << 20) + &number.to_string());
    let small = (0..5000).map(|number| keyed(number % 2500, number / 2500));
    let hot = (0..300).map(|number| keyed("hot", number));
    rig.commit(q(), (0..8).map(large).chain(hot).chain(small)).await;

    let _relay = rig.relay().await;

    assert_eq!(rig.assert_in_order(5308).await, 0);
}

async fn set_up_is_safe_from_many_at_once_and_a_relay_needs_it<DB: Database>() {
    let ((pool, _database), (_rabbit, broker)) = (DB::empty().await, crate::support::setup().await);
    let outbox = || Outbox::new(pool.clone());
    let error = outbox().relay(&broker).start().await.unwrap_err();
    assert!(
        error.to_string().contains("set_up") && error.find::<sqlx::Error>().is_some(),
        "{error}"
    );

    let results = join_all((0..8).map(|_| async { outbox().set_up().await })).await;

    assert!(results.iter().all(Result::is_ok), "{results:?}");
    DB::run(&pool, Outbox::<DB>::SCHEMA).await;
    assert!(outbox().relay(&broker).start().await.unwrap().health().is_ready());
}

async fn a_row_in_the_documented_format_is_sent<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    rig.commit(q(), [keyed("customer-7", "new")]).await;
    let key = DB::run(&rig.pool, "SELECT key FROM rabbit_listener_outbox").await;
    assert_eq!(key, -294_413_839_869_940_184);
    let record = "0101000171008001726f6c64";
    let record =
        if DB::NAME == "SQLite" { format!("X'{record}'") } else { format!("'\\x{record}'") };
    let insert = "INSERT INTO rabbit_listener_outbox (key, message)";
    DB::run(&rig.pool, &format!("{insert} VALUES ({key}, {record})")).await;

    let _relay = rig.relay().await;

    assert_eq!(rig.texts(2).await, ["new", "old"]);
    assert_eq!(rig.seen.all()[1].id(), Some("r"));
}
