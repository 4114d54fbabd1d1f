//! What only a database with many writers can get wrong.

use std::time::Duration;

use futures::future::join_all;
use harness::{Postgres, eventually, throughout};
use rabbit_listener::{
    Broker, Destination, Failure, FailureKind, Message, Queue, State,
    idempotency::Inbox,
    outbox::{Outbox, RelayState, sqlx},
};

use super::rig::*;
use crate::support::{builder, ms};

type Pg = sqlx::Postgres;

#[tokio::test]
async fn the_fixed_names_compile_and_work() {
    async fn example(
        pool: sqlx::PgPool,
        broker: Broker,
    ) -> Result<bool, Box<dyn std::error::Error>> {
        let outbox = Outbox::new(pool.clone());
        outbox.set_up().await?;
        let relay = outbox.relay(&broker).start().await?;

        let mut tx = pool.begin().await?;
        let placed = Message::text("placed").with_key("customer-7");
        outbox.send(&mut tx, Destination::queue("orders"), placed).await?;
        let (wait, expired) = (Duration::from_secs(900), Message::text("expired"));
        let id = outbox.send_after(&mut tx, wait, Destination::queue("orders"), expired).await?;
        tx.commit().await?;

        let mut tx = pool.begin().await?;
        let in_time: bool = outbox.cancel(&mut tx, &id).await?;
        tx.commit().await?;
        relay.stop().await;
        Ok(in_time)
    }
    let rig = Rig::<Pg>::new().await;
    rig.rabbit.declare_quorum("orders").await;
    assert!(example(rig.pool.clone(), rig.broker.clone()).await.unwrap());
    let _relay = rig.relay().await;
    assert_eq!(rig.rabbit.receive("orders").await.data, b"placed");
}

#[tokio::test]
async fn a_row_that_commits_late_is_not_skipped_and_holds_up_no_other() {
    let rig = Rig::<Pg>::new().await;
    let _relay = rig.relay().await;
    for round in 0..5 {
        let mut slow = rig.pool.begin().await.unwrap();
        rig.outbox.send(&mut slow, q(), keyed("slow", 2 * round)).await.unwrap();
        rig.commit(q(), [keyed("quick", round)]).await;
        rig.seen.at_least(3 * round + 1).await;
        slow.commit().await.unwrap();
        rig.commit(q(), [keyed("slow", 2 * round + 1)]).await;
        rig.assert_in_order(3 * round + 3).await;
    }
}

#[tokio::test]
async fn many_writers_and_relays_keep_each_keys_commit_order() {
    let rig = Rig::<Pg>::new().await;
    let _relays =
        (rig.relay().await, Outbox::new(rig.pool.clone()).relay(&rig.broker).start().await);
    // The counter is drawn last, so that its order is that of the commits.
    Pg::run(&rig.pool, "CREATE TABLE commits (key INT, id TEXT, turn BIGSERIAL)").await;
    let write = async |writer: usize| {
        for number in 0..60 {
            let (mut tx, key) = (rig.pool.begin().await.unwrap(), (writer + number) % 3);
            let id = rig.outbox.send(&mut tx, q(), keyed(key, 0)).await.unwrap();
            tokio::time::sleep(ms((writer * number % 3) as u64)).await;
            let note = sqlx::query("INSERT INTO commits (key, id) VALUES ($1, $2)");
            note.bind(key as i32).bind(id).execute(&mut *tx).await.unwrap();
            tx.commit().await.unwrap();
        }
    };
    join_all((0..6).map(write)).await;

    let seen = rig.seen.at_least(360).await;
    for key in 0..3 {
        let committed = sqlx::query_scalar("SELECT id FROM commits WHERE key = $1 ORDER BY turn");
        let committed: Vec<String> = committed.bind(key).fetch_all(&rig.pool).await.unwrap();
        let arrived = seen.iter().filter(|one| one.key() == Some(&key.to_string()));
        assert!(arrived.map(|one| one.id().unwrap()).eq(&committed));
    }
}

#[tokio::test]
async fn a_transaction_takes_a_bounded_number_of_locks_and_still_excludes_its_keys() {
    let rig = Rig::<Pg>::new().await;
    let mut large = rig.pool.begin().await.unwrap();
    for key in 0..1500 {
        rig.outbox.send(&mut large, q(), keyed(key, 0)).await.unwrap();
    }
    let locks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    assert_eq!(Pg::run(&rig.pool, locks).await, 1002);

    let waiting = format!("{locks} AND NOT granted");
    tokio::join!(rig.commit(q(), [keyed(1499, 1)]), async {
        eventually("the other waits", || async { Pg::run(&rig.pool, &waiting).await == 1 }).await;
        large.commit().await.unwrap();
    });
    let _relay = rig.relay().await;
    rig.assert_in_order(1501).await;
}

#[tokio::test]
async fn a_cancel_that_has_not_committed_holds_its_message_and_no_other() {
    let rig = Rig::<Pg>::new().await;
    let mut tx = rig.pool.begin().await.unwrap();
    let id = rig.outbox.send_after(&mut tx, ms(0), q(), Message::text("doubtful")).await.unwrap();
    rig.outbox.send_after(&mut tx, ms(0), q(), Message::text("certain")).await.unwrap();
    tx.commit().await.unwrap();
    let mut cancelling = rig.pool.begin().await.unwrap();
    assert!(rig.outbox.cancel(&mut cancelling, &id).await.unwrap());

    let _relay = rig.relay().await;
    assert_eq!(rig.texts(1).await, ["certain"]);
    throughout(ms(300), "the other waits", || async { rig.seen.len() == 1 }).await;
    cancelling.rollback().await.unwrap();
    assert_eq!(rig.texts(2).await[1], "doubtful");
}

#[tokio::test]
async fn a_listeners_follow_ups_commit_with_its_inbox() {
    async fn pay(
        tx: &mut sqlx::PgConnection,
        State(outbox): State<Outbox<Pg>>,
        delivery: rabbit_listener::Delivery,
    ) -> Result<(), Failure> {
        for number in 0..3 {
            outbox.send(tx, q(), keyed("k", number)).await?;
        }
        if delivery.attempt() == 1 { Err(Failure::retry("not yet")) } else { Ok(()) }
    }
    let rig = Rig::<Pg>::new().await;
    let (inbox, _relay) = (Inbox::new("payments", rig.pool.clone()), rig.relay().await);
    inbox.set_up().await.unwrap();
    let container =
        builder(&rig.broker).queue(Queue::classic("payments")).state(rig.outbox.clone());
    let _container = container.handler(inbox.handler(pay)).start().await.unwrap();

    rig.commit(Destination::queue("payments"), [(); 2].map(|()| Message::text("").with_id("1")))
        .await;

    rig.seen.at_least(3).await;
    eventually("both are acked", || async { rig.rabbit.unacked().await == 0 }).await;
    assert_eq!(rig.assert_in_order(3).await, 0);
}

#[tokio::test]
async fn a_database_outage_shows_in_health_makes_a_sender_wait_and_loses_nothing() {
    let server = Postgres::private().await;
    let rig = Rig::on(sqlx::PgPool::connect(&server.url()).await.unwrap(), Box::new(())).await;
    rig.commit(q(), (0..2000).map(|number| keyed(number % 4, number / 4))).await;
    let mut connection = rig.pool.acquire().await.unwrap();
    let relay = rig.relay().await;
    rig.seen.at_least(1).await;

    server.stop().await;
    let error = rig.outbox.send(&mut connection, q(), Message::default()).await.unwrap_err();
    assert_eq!(Failure::from(error).kind(), FailureKind::Unavailable);
    eventually("it is stalled", || async { relay.health().state == RelayState::Stalled }).await;
    server.start().await;

    rig.assert_in_order(2000).await;
    eventually("it is ready", || async { relay.health().is_ready() }).await;
}
