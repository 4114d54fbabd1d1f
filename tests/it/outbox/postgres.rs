//! What only a database with many writers can get wrong.

use std::time::Duration;

use futures::future::join_all;
use harness::{PATIENCE, Postgres, eventually, throughout, within};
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

/// Makes the table `commits`, each of whose new rows runs `block` when it commits.
async fn at_each_commit(rig: &Rig<Pg>, block: &str) {
    let sql = format!(
        "CREATE TABLE commits (key INT, id TEXT, turn BIGSERIAL);
        CREATE FUNCTION committing() RETURNS trigger LANGUAGE plpgsql AS $$ {block} $$;
        CREATE CONSTRAINT TRIGGER committing AFTER INSERT ON commits INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION committing()"
    );
    Pg::run(&rig.pool, &sql).await;
}

#[tokio::test]
async fn many_writers_and_relays_keep_each_keys_commit_order() {
    let rig = Rig::<Pg>::new().await;
    let _relays =
        (rig.relay().await, Outbox::new(rig.pool.clone()).relay(&rig.broker).start().await);
    // The turn is drawn as the last step of the commit.
    let turns = "BEGIN PERFORM pg_sleep(random() / 300);
        UPDATE commits SET turn = DEFAULT WHERE id = NEW.id; RETURN NULL; END";
    at_each_commit(&rig, turns).await;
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
async fn a_commit_takes_a_bounded_number_of_locks_and_still_excludes_its_keys() {
    let rig = Rig::<Pg>::new().await;
    at_each_commit(&rig, "BEGIN LOCK TABLE gate; RETURN NULL; END").await;
    Pg::run(&rig.pool, "CREATE TABLE gate ()").await;
    let (mut gate, mut large) = (rig.pool.begin().await.unwrap(), rig.pool.begin().await.unwrap());
    sqlx::query("LOCK TABLE gate").execute(&mut *gate).await.unwrap();
    for key in 0..1500 {
        rig.outbox.send(&mut large, q(), keyed(key, 0)).await.unwrap();
    }
    sqlx::query("INSERT INTO commits DEFAULT VALUES").execute(&mut *large).await.unwrap();
    let until = async |count, which| {
        let locks = format!(
            "SELECT count(*) FROM pg_locks WHERE {which} AND locktype = 'advisory'
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        );
        eventually(which, || async { Pg::run(&rig.pool, &locks).await == count }).await;
    };

    let other = async {
        until(1, "granted").await;
        rig.commit(q(), [keyed(1499, 1)]).await;
    };
    let (committed, ..) = tokio::join!(large.commit(), other, async {
        until(1, "NOT granted").await;
        gate.commit().await.unwrap();
    });

    committed.unwrap();
    let _relay = rig.relay().await;
    rig.assert_in_order(1501).await;
}

#[tokio::test]
async fn the_transaction_that_sends_first_and_commits_last_comes_last() {
    for keys in [2, 1200] {
        let rig = Rig::<Pg>::new().await;
        let mut slow = rig.pool.begin().await.unwrap();
        for key in 0..keys {
            rig.outbox.send(&mut slow, q(), keyed(key, 1)).await.unwrap();
        }
        within(PATIENCE, rig.commit(q(), (0..keys).rev().map(|key| keyed(key, 0)))).await;
        rig.outbox.send(&mut slow, q(), keyed(0, 2)).await.unwrap();
        slow.commit().await.unwrap();

        let _relay = rig.relay().await;
        assert_eq!(rig.assert_in_order(2 * keys + 1).await, 0);
    }
}

#[tokio::test]
async fn writers_that_cross_their_keys_never_fail_each_other_at_any_isolation() {
    let rig = Rig::<Pg>::new().await;
    let write = async |writer: u64| {
        let mut random = fastrand::Rng::with_seed(writer);
        for round in 0..40 {
            let level = ["BEGIN", "BEGIN ISOLATION LEVEL SERIALIZABLE"][round / 20];
            let mut tx = rig.pool.begin_with(level).await.unwrap();
            for _ in 0..if round % 10 == 0 { 250 } else { 4 } {
                rig.outbox
                    .send(
                        &mut tx,
                        q(),
                        keyed(random.u16(..if round % 10 == 0 { 2000 } else { 6 }), 0),
                    )
                    .await
                    .unwrap();
            }
            tx.commit().await.unwrap();
        }
    };
    join_all((0..6).map(write)).await;
    assert_eq!(rig.rows("").await, 6 * (4 * 250 + 36 * 4));
}

#[tokio::test]
async fn order_holds_through_savepoints_and_immediate_constraints() {
    let rig = Rig::<Pg>::new().await;
    let mut tx = rig.pool.begin().await.unwrap();
    let steps = ["SAVEPOINT s", "ROLLBACK TO s", "SET CONSTRAINTS ALL IMMEDIATE", "SELECT"];
    for (number, step) in [1, 9, 2, 3].into_iter().zip(steps) {
        rig.outbox.send(&mut tx, q(), keyed("k", number)).await.unwrap();
        if number == 2 {
            rig.commit(q(), [keyed("k", 0)]).await;
        }
        sqlx::query(step).execute(&mut *tx).await.unwrap();
    }
    tx.commit().await.unwrap();

    let _relay = rig.relay().await;
    assert_eq!(rig.assert_in_order(4).await, 0);
}

#[tokio::test]
async fn order_holds_when_a_transaction_changes_its_search_path() {
    let rig = Rig::<Pg>::new().await;
    let mut tx = rig.pool.begin().await.unwrap();
    rig.outbox.send(&mut tx, q(), keyed("k", 1)).await.unwrap();
    rig.commit(q(), [keyed("k", 0)]).await;
    sqlx::query("SET LOCAL search_path = elsewhere").execute(&mut *tx).await.unwrap();
    tx.commit().await.unwrap();

    let _relay = rig.relay().await;
    assert_eq!(rig.assert_in_order(2).await, 0);
}

#[tokio::test]
async fn a_relay_refuses_an_outbox_without_its_trigger_and_set_up_adds_that() {
    let rig = Rig::<Pg>::new().await;
    Pg::run(&rig.pool, "DROP TRIGGER rabbit_listener_outbox_order ON rabbit_listener_outbox").await;

    let error = rig.outbox.relay(&rig.broker).start().await.unwrap_err();

    assert!(error.to_string().contains("rabbit_listener_outbox_order"), "{error}");
    rig.outbox.set_up().await.unwrap();
    assert!(rig.relay().await.health().is_ready());
}

#[tokio::test]
async fn many_sends_with_one_key_lock_no_other() {
    let rig = Rig::<Pg>::new().await;
    let mut tx = rig.pool.begin().await.unwrap();
    for number in 0..300 {
        rig.outbox.send(&mut tx, q(), keyed("k", number)).await.unwrap();
    }
    sqlx::query("SET CONSTRAINTS ALL IMMEDIATE").execute(&mut *tx).await.unwrap();

    within(PATIENCE, rig.commit(q(), [keyed("other", 0)])).await;
}

#[tokio::test]
async fn a_scheduled_row_that_commits_after_its_time_is_not_skipped() {
    let rig = Rig::<Pg>::new().await;
    let _relay = rig.relay().await;
    for round in 0..5 {
        let mut slow = rig.pool.begin().await.unwrap();
        rig.outbox.send_after(&mut slow, ms(0), q(), keyed("slow", 2 * round)).await.unwrap();
        let mut quick = rig.pool.acquire().await.unwrap();
        rig.outbox.send_after(&mut quick, ms(100), q(), keyed("quick", round)).await.unwrap();
        rig.seen.at_least(3 * round + 1).await;
        rig.outbox.send_after(&mut slow, ms(0), q(), keyed("slow", 2 * round + 1)).await.unwrap();
        slow.commit().await.unwrap();
        rig.assert_in_order(3 * round + 3).await;
    }
}

#[tokio::test]
async fn a_relay_does_not_keep_passing_the_dead_rows_that_a_snapshot_holds() {
    const DEAD: i64 = 20_000;
    let rig = Rig::<Pg>::new().await;
    let mut snapshot = rig.pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
    sqlx::query("SELECT").execute(&mut *snapshot).await.unwrap();
    let bury = format!(
        "INSERT INTO rabbit_listener_outbox (key, message) SELECT n, '' FROM generate_series(1, {DEAD}) AS n;
        INSERT INTO rabbit_listener_outbox_scheduled (key, message, message_id, due_at)
        SELECT key, '', '', created_at FROM rabbit_listener_outbox;
        DELETE FROM rabbit_listener_outbox; DELETE FROM rabbit_listener_outbox_scheduled"
    );
    Pg::run(&rig.pool, &bury).await;

    let _relay = rig.relay().await;

    for index in ["pkey", "scheduled_due"] {
        let sql = |what| {
            format!(
                "SELECT {what} FROM pg_stat_user_indexes
                WHERE indexrelname = 'rabbit_listener_outbox_{index}'"
            )
        };
        eventually("it has polled", || async { Pg::run(&rig.pool, &sql("idx_scan")).await > 50 })
            .await;
        assert!(Pg::run(&rig.pool, &sql("idx_tup_read / idx_scan")).await < DEAD / 4, "{index}");
    }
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
