//! The inbox with many messages in a transaction.

use std::any::Any;

use futures::future::try_join_all;
use harness::{PATIENCE, eventually, within};
use rabbit_listener::{
    BatchHandler, ContainerBuilder, Delivery, Destination, HasListener, Json, Message, RetryPolicy,
    idempotency::Inbox,
    testing::{self, Fate, Report},
};
use tokio::task::JoinHandle;

use super::{
    inbox::{Database, Sql, write},
    rig::{Desk, message, on_each},
};
use crate::support::{builder, ms, setup};

on_each! {
    [
        a_batch_commits_together_and_leaves_the_records_of_single_calls,
        a_failure_or_a_panic_parks_only_its_own_message,
        a_constraint_that_fails_at_commit_parks_only_its_own_message,
        copies_inside_a_batch_and_of_finished_messages_get_the_first_reply,
        a_copy_inside_a_batch_runs_if_the_first_fails,
        a_message_without_a_key_is_parked_alone_unless_allowed,
        a_message_that_does_not_decode_is_left_out_and_its_key_stays_free,
        keys_can_be_any_bytes_of_any_length,
        without_its_table_a_batch_waits_and_is_not_ready,
        replicas_whose_batches_overlap_apply_each_message_once,
    ]
    #[cfg(feature = "postgres")]
    postgres = crate::idempotency::postgres::database();
    #[cfg(feature = "sqlite")]
    sqlite = crate::idempotency::sqlite::database();
}

impl<DB: Sql, Server> Database<DB, Server> {
    /// With no retries, a neighbour that took any blame would be parked.
    fn batched(
        &self,
        inbox: &Inbox<DB>,
        builder: ContainerBuilder,
    ) -> ContainerBuilder<HasListener> {
        let builder = builder.retry(RetryPolicy::no_retries()).batch(200, ms(20));
        builder.state(self.probe.clone()).batch_handler(inbox.batch_handler(write::<DB>))
    }

    fn batch_desk_with(&self, inbox: &Inbox<DB>) -> Desk {
        Desk::new(self.batched(inbox, self.probe.watch(testing::builder())))
    }

    async fn batch_desk(&self) -> Desk {
        self.inbox().set_up().await.unwrap();
        self.batch_desk_with(&self.inbox())
    }
}

impl Desk {
    fn start_all(&self, messages: impl IntoIterator<Item = Message>) -> JoinHandle<Vec<Report>> {
        let (container, messages) = (self.0.clone(), Vec::from_iter(messages));
        tokio::spawn(async move { container.deliver_all(messages).await })
    }

    async fn fates(&self, messages: impl IntoIterator<Item = Message>) -> Vec<Fate> {
        fates(self.start_all(messages)).await
    }
}

async fn fates(started: JoinHandle<Vec<Report>>) -> Vec<Fate> {
    within(PATIENCE, started).await.unwrap().into_iter().map(|report| report.fate).collect()
}

/// Its id is its body.
fn named(name: &str) -> Message {
    message(name, name)
}

const MIDDLE_PARKED: [Fate; 3] = [Fate::Acked, Fate::Parked, Fate::Acked];

async fn a_batch_commits_together_and_leaves_the_records_of_single_calls(
    db: Database<impl Sql, impl Any>,
) {
    let batch = db.batch_desk().await.start_all(["a", "b", "hold"].map(named));
    assert_eq!(db.probe.calls.at_least(3).await, ["a", "b", "hold"]);
    assert!(db.effects().await.is_empty() && db.keys().await.is_empty());

    db.probe.let_go();
    assert_eq!(fates(batch).await, [Fate::Acked; 3]);
    assert_eq!(db.keys().await, ["1:c:id:a", "1:c:id:b", "1:c:id:hold"]);
    assert_eq!(db.text("SELECT record FROM rabbit_listener_inbox").await, ["\x01"; 3]);
    assert_eq!(db.inbox().prune().await.unwrap(), 0);
    db.desk().await.ack(message("b", "again")).await;
    assert_eq!(db.effects().await, ["a", "b", "hold"]);
}

async fn a_failure_or_a_panic_parks_only_its_own_message(db: Database<impl Sql, impl Any>) {
    let desk = db.batch_desk().await;
    assert_eq!(desk.fates(["a", "fail", "b"].map(named)).await, MIDDLE_PARKED);
    assert_eq!(desk.fates(["c", "panic", "d"].map(named)).await, MIDDLE_PARKED);
    assert_eq!(db.effects().await, ["a", "b", "c", "d"]);
    assert_eq!(db.keys().await.len(), 4);
}

async fn a_constraint_that_fails_at_commit_parks_only_its_own_message(
    db: Database<impl Sql, impl Any>,
) {
    db.run("CREATE TABLE notes (body TEXT REFERENCES effects DEFERRABLE INITIALLY DEFERRED)").await;
    let orphan = named("x").with_header("sql", "INSERT INTO notes VALUES ('nobody')");
    assert_eq!(db.batch_desk().await.fates([named("a"), orphan, named("b")]).await, MIDDLE_PARKED);
    assert_eq!(db.effects().await, ["a", "b"]);
}

async fn copies_inside_a_batch_and_of_finished_messages_get_the_first_reply<DB: Sql>(
    db: Database<DB, impl Any>,
) {
    db.inbox().set_up().await.unwrap();
    let probe = db.probe.clone();
    let call = move |_: &mut DB::Connection, delivery: Delivery| probe.call(delivery);
    let desk = Desk::new(testing::builder().batch_handler(db.inbox().batch_handler(call)));
    let replies = async |requests: &[(&str, &str)]| {
        let requests = requests
            .iter()
            .map(|(id, body)| message(id, body).with_reply_to(Destination::queue("back")));
        let reports = within(PATIENCE, desk.start_all(requests)).await.unwrap();
        reports.into_iter().map(|report| report.reply.unwrap()).collect::<Vec<_>>()
    };

    let mut all = replies(&[("a", "reply a"), ("b", "reply b"), ("a", "reply again")]).await;
    all.extend(replies(&[("b", "reply again"), ("c", "reply c"), ("b", "reply again")]).await);

    let bodies: Vec<_> = all.iter().map(|reply| reply.to_text().unwrap()).collect();
    assert_eq!(bodies, ["reply a", "reply b", "reply a", "reply b", "reply c", "reply b"]);
    assert_eq!((all[0].id(), all[1].id()), (all[2].id(), all[5].id()));
    assert_eq!(db.probe.calls.all(), ["reply a", "reply b", "reply c"]);
}

async fn a_copy_inside_a_batch_runs_if_the_first_fails(db: Database<impl Sql, impl Any>) {
    let batch = [named("a"), message("b", "fail"), message("b", "second")];
    assert_eq!(db.batch_desk().await.fates(batch).await, MIDDLE_PARKED);
    assert_eq!(db.effects().await, ["a", "second"]);
}

async fn a_message_without_a_key_is_parked_alone_unless_allowed(db: Database<impl Sql, impl Any>) {
    let batch = [named("a"), message("", "none"), named("b")];
    assert_eq!(db.batch_desk().await.fates(batch).await, MIDDLE_PARKED);
    assert_eq!(db.probe.calls.all(), ["a", "b"]);

    let desk = db.batch_desk_with(&db.inbox().allow_missing_key());
    let batch = [message("", "x"), named("a"), message("", "y")];
    assert_eq!(desk.fates(batch).await, [Fate::Acked; 3]);
    assert_eq!(db.effects().await, ["a", "b", "x", "y"]);
}

async fn a_message_that_does_not_decode_is_left_out_and_its_key_stays_free<DB: Sql>(
    db: Database<DB, impl Any>,
) {
    db.inbox().set_up().await.unwrap();
    let calls = db.probe.calls.clone();
    let call = move |_: &mut DB::Connection, Json(number): Json<u8>| {
        calls.push(number.to_string());
        async {}
    };
    let desk = Desk::new(testing::builder().batch_handler(db.inbox().batch_handler(call)));
    let batch = [1, 1000, 2].map(|n| Message::json(&n).unwrap().with_id(n.to_string()));
    assert_eq!(desk.fates(batch).await, MIDDLE_PARKED);
    assert_eq!(db.probe.calls.all(), ["1", "2"]);
    assert_eq!(db.keys().await, ["1:c:id:1", "1:c:id:2"]);
}

async fn keys_can_be_any_bytes_of_any_length(db: Database<impl Sql, impl Any>) {
    db.inbox().set_up().await.unwrap();
    let inbox =
        db.inbox().key_by(|delivery| Some(b"\0\xff'\\\"\xc3".repeat(delivery.id()?.parse().ok()?)));
    let ids = ["1", "2", "5000"];
    assert_eq!(db.batch_desk_with(&inbox).fates(ids.map(named)).await, [Fate::Acked; 3]);
    for id in ids {
        db.desk_with(&inbox).ack(message(id, "again")).await;
    }
    assert_eq!(db.probe.calls.all(), ids);
}

async fn without_its_table_a_batch_waits_and_is_not_ready<DB: Sql>(db: Database<DB, impl Any>) {
    let handler = db.inbox().batch_handler(|_: &mut DB::Connection| async {});
    let batch = db.batch_desk_with(&db.inbox()).start_all(["a", "b"].map(named));
    db.probe.until_held_for("rabbit_listener_inbox").await;
    assert!(BatchHandler::<_, ()>::ready(&handler).await.is_err());

    db.run(Inbox::<DB>::SCHEMA).await;
    assert!(BatchHandler::<_, ()>::ready(&handler).await.is_ok());
    assert_eq!(fates(batch).await, [Fate::Acked; 2]);
}

async fn replicas_whose_batches_overlap_apply_each_message_once(db: Database<impl Sql, impl Any>) {
    let (rabbit, broker) = setup().await;
    db.inbox().set_up().await.unwrap();
    let ids: Vec<_> = (0..120).map(|id| format!("{id:03}")).collect();
    let mut replicas = Vec::new();
    for queue in ["up", "down"] {
        rabbit.declare_quorum(queue).await;
        let replica = db.batched(&db.inbox(), builder(&broker).queue(queue));
        replicas.push(replica.start().await.unwrap());
    }
    let publisher = broker.publisher();
    let send = async |queue, ids: Vec<&String>| {
        let sends = ids.iter().map(|id| publisher.send(Destination::queue(queue), named(id)));
        try_join_all(sends).await.unwrap();
        publisher.send(Destination::queue(queue), named(queue)).await.unwrap();
    };
    tokio::join!(send("up", ids.iter().collect()), send("down", ids.iter().rev().collect()));

    eventually("all are applied", || async { db.effects().await.len() == 122 }).await;
    for (replica, queue) in replicas.iter().zip(["up.dlq", "down.dlq"]) {
        replica.stop().await;
        assert_eq!(rabbit.ready(queue).await, 0);
    }
    assert_eq!(db.probe.calls.len(), 122);
}

#[cfg(feature = "postgres")]
mod on_postgres {
    use harness::Proxy;

    use super::*;
    use crate::idempotency::{postgres::database, rig::fate};

    #[tokio::test]
    async fn a_duplicate_of_a_running_call_waits_while_its_neighbours_commit() {
        let db = database().await;
        let running = db.desk().await.start(message("b", "hold"));
        db.probe.calls.at_least(1).await;
        let batch = db.batch_desk().await.start_all(["a", "b", "c"].map(named));
        db.probe.until_held_for("still being handled").await;
        assert_eq!(db.effects().await, ["a", "c"]);

        db.probe.let_go();
        assert_eq!((fate(running).await, fates(batch).await), (Fate::Acked, vec![Fate::Acked; 3]));
        assert_eq!(db.effects().await, ["a", "c", "hold"]);
    }

    #[tokio::test]
    async fn a_listener_that_ignores_an_error_is_blamed_and_the_next_one_is_not() {
        let db = database().await;
        let desk = db.batch_desk().await;
        let careless = || named("x").with_header("ignore", "SELECT 1 / 0");
        assert_eq!(desk.fates([named("a"), careless(), named("b")]).await, MIDDLE_PARKED);
        assert_eq!(desk.fates([named("c"), careless()]).await, [Fate::Acked, Fate::Parked]);
        assert_eq!(db.effects().await, ["a", "b", "c"]);
    }

    #[tokio::test]
    async fn a_large_batch_holds_no_more_than_fifty_advisory_locks() {
        let db = database().await;
        let names = (0..180).map(|n| if n == 149 { "hold".to_owned() } else { n.to_string() });
        let batch = db.batch_desk().await.start_all(names.map(|name| named(&name)));
        db.probe.calls.at_least(150).await;
        let locks = "SELECT count(*)::text FROM pg_locks JOIN pg_database d ON d.oid = database
            WHERE locktype = 'advisory' AND datname = current_database()";
        assert_eq!(db.text(locks).await, ["50"]);

        db.probe.let_go();
        assert_eq!(fates(batch).await, [Fate::Acked; 180]);
        assert_eq!(db.text("SELECT count(DISTINCT xmin::text)::text FROM effects").await, ["4"]);
    }

    #[tokio::test]
    async fn batches_whose_listeners_deadlock_are_called_singly_and_park_nothing() {
        let db = database().await;
        db.run("CREATE TABLE sums (id INT, n INT); INSERT INTO sums VALUES (1, 0), (2, 0)").await;
        let add = |name, id| {
            named(name).with_header("sql", format!("UPDATE sums SET n = n + 1 WHERE id = {id}"))
        };
        let one = db.batch_desk().await.start_all([add("a", 1), add("hold b", 2)]);
        let other = db.batch_desk().await.start_all([add("c", 2), add("hold d", 1)]);
        db.probe.calls.at_least(4).await;
        db.probe.let_go();

        assert_eq!([fates(one).await, fates(other).await].concat(), [Fate::Acked; 4]);
        assert!(db.probe.failures.all()[0].contains("deadlock"));
        assert_eq!(db.text("SELECT n::text FROM sums").await, ["2", "2"]);
    }

    #[tokio::test]
    async fn a_batch_whose_connection_is_cut_uses_up_no_retry() {
        let db = database().await;
        db.desk().await;
        let proxy = Proxy::start(&db.server.url());
        let inbox = Inbox::new("c", sqlx::PgPool::connect_lazy(&proxy.url()).unwrap());
        let batch = db.batch_desk_with(&inbox).start_all(["a", "hold", "b"].map(named));
        db.probe.calls.at_least(2).await;
        proxy.cut();
        eventually("the connection is cut", || async { proxy.open_connections() == 0 }).await;
        db.probe.let_go();
        assert_eq!(fates(batch).await, [Fate::Acked; 3]);
        assert_eq!(db.effects().await, ["a", "b", "hold"]);
    }
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn no_call_follows_an_ignored_error_that_made_sqlite_roll_back() {
    let db = super::sqlite::database().await;
    let careless = named("x").with_header("ignore", "INSERT OR ROLLBACK INTO effects VALUES ('x')");
    assert_eq!(
        db.batch_desk().await.fates([named("a"), careless, named("b")]).await,
        MIDDLE_PARKED
    );
    assert_eq!(db.effects().await, ["a", "b"]);
    assert_eq!(db.probe.calls.all().iter().filter(|call| *call == "b").count(), 1);
}
