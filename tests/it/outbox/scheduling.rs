//! Messages that are sent later, unless they are cancelled.

use std::time::{Duration, SystemTime};

use rabbit_listener::{ErrorKind, Message, outbox::sqlx};

use super::rig::*;
use crate::support::ms;

on_each_database!(
    scheduled_messages_go_in_the_order_of_their_times_and_never_early,
    a_cancel_says_whether_it_was_in_time_and_counts_only_if_it_commits,
    of_many_that_race_their_cancels_exactly_the_uncancelled_are_sent,
);

async fn scheduled_messages_go_in_the_order_of_their_times_and_never_early<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let (outbox, _relay) = (&rig.outbox, rig.relay().await);
    let (mut tx, began) = (rig.pool.begin().await.unwrap(), SystemTime::now());
    outbox.send_after(&mut tx, ms(3_600_000), q(), keyed("k", "in an hour")).await.unwrap();
    outbox.send_at(&mut tx, SystemTime::UNIX_EPOCH, q(), keyed("k", 0)).await.unwrap();
    outbox.send_after(&mut tx, ms(1500), q(), keyed("k", 1500)).await.unwrap();
    outbox.send_at(&mut tx, began + ms(900), q(), keyed("k", 900)).await.unwrap();
    let never = outbox.send_after(&mut tx, Duration::MAX, q(), Message::default()).await;
    assert_eq!(never.unwrap_err().kind(), ErrorKind::InvalidInput);
    tx.commit().await.unwrap();

    for (count, wait) in [(1, 0), (2, 900), (3, 1500)] {
        assert_eq!(rig.texts(count).await[count - 1], wait.to_string());
        assert!(began.elapsed().unwrap() >= ms(wait));
    }
    assert_eq!(rig.rows("_scheduled").await, 1);
}

async fn a_cancel_says_whether_it_was_in_time_and_counts_only_if_it_commits<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let outbox = &rig.outbox;
    let mut tx = rig.pool.begin().await.unwrap();
    let cancelled = outbox.send_after(&mut tx, ms(0), q(), keyed("k", "cancelled")).await.unwrap();
    let kept = outbox.send_after(&mut tx, ms(0), q(), keyed("k", "kept")).await.unwrap();
    assert!(outbox.cancel(&mut tx, &cancelled).await.unwrap());
    tx.commit().await.unwrap();
    let mut tx = rig.pool.begin().await.unwrap();
    assert!(outbox.cancel(&mut tx, &kept).await.unwrap());
    tx.rollback().await.unwrap();

    let _relay = rig.relay().await;

    assert_eq!(rig.texts(1).await, ["kept"]);
    let mut tx = rig.pool.begin().await.unwrap();
    for id in [&cancelled, &kept, "unknown\0"] {
        assert!(!outbox.cancel(&mut tx, id).await.unwrap());
    }
}

async fn of_many_that_race_their_cancels_exactly_the_uncancelled_are_sent<DB: Database>() {
    let rig = Rig::<DB>::new().await;
    let _relay = rig.relay().await;
    let mut tx = rig.pool.begin().await.unwrap();
    for number in 0..200 {
        let message = Message::text(number.to_string()).with_id(number.to_string());
        rig.outbox.send_after(&mut tx, ms(number * 2), q(), message).await.unwrap();
    }
    tx.commit().await.unwrap();
    rig.texts(1).await;

    let mut too_late = Vec::new();
    for id in (0..200).rev().map(|number| number.to_string()) {
        let mut connection = rig.pool.acquire().await.unwrap();
        too_late.extend((!rig.outbox.cancel(&mut connection, &id).await.unwrap()).then_some(id));
    }

    rig.until_empty().await;
    let mut sent = rig.texts(too_late.len()).await;
    sent.sort();
    too_late.sort();
    assert_eq!(sent, too_late);
}
