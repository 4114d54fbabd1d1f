//! What holds with every store, and with the inbox on both databases.

use harness::throughout;
use rabbit_listener::{
    Destination, Message, RetryPolicy,
    testing::{self, Fate},
};

use super::rig::{Desk, Options, PLAIN, Rig, fate, message, on_each};
use crate::support::ms;

on_each! {
    [
        a_finished_duplicate_is_acked_without_a_call,
        a_failure_or_a_panic_frees_the_key,
        a_call_that_times_out_frees_the_key,
        a_duplicate_of_a_running_call_waits_and_is_acked_when_that_succeeds,
        a_duplicate_of_a_running_call_waits_and_runs_when_that_fails,
        many_copies_at_once_make_one_call,
        a_duplicate_request_gets_the_first_reply,
        consumers_do_not_share_keys,
        a_key_function_replaces_the_id_and_may_give_any_bytes,
        a_message_without_a_key_is_parked_unless_allowed,
    ]
    memory = super::Rig::memory();
    #[cfg(feature = "redis")]
    redis = crate::idempotency::redis::rig();
    #[cfg(feature = "postgres")]
    postgres = crate::idempotency::postgres::rig();
    #[cfg(feature = "sqlite")]
    sqlite = crate::idempotency::sqlite::rig();
}

const BY_HEADER: Options = Options { optional_header: Some("order"), ..PLAIN };

async fn a_finished_duplicate_is_acked_without_a_call(rig: Rig) {
    for (id, body) in [("a", "first"), ("a", "again"), ("b", "other")] {
        rig.desk(PLAIN).ack(message(id, body)).await;
    }
    assert_eq!(rig.probe.calls.all(), ["first", "other"]);
}

async fn a_failure_or_a_panic_frees_the_key(rig: Rig) {
    let desk = Desk::new(rig.builder(PLAIN, testing::builder().retry(RetryPolicy::no_retries())));
    for body in ["fail", "panic"] {
        assert_eq!(desk.deliver(message("a", body)).await.fate, Fate::Parked);
    }
    desk.ack(message("a", "fine")).await;
    assert_eq!(rig.probe.calls.all(), ["fail", "panic", "fine"]);
}

async fn a_call_that_times_out_frees_the_key(rig: Rig) {
    let hasty = testing::builder().call_timeout(ms(500)).retry(RetryPolicy::no_retries());
    let report = Desk::new(rig.builder(PLAIN, hasty)).deliver(message("a", "hold")).await;
    assert_eq!(report.fate, Fate::Parked);
    rig.desk(PLAIN).ack(message("a", "fine")).await;
    assert_eq!(rig.probe.calls.all(), ["hold", "fine"]);
}

/// Returns the first call's fate.
async fn overlap(rig: &Rig, first: &str) -> Fate {
    let first = rig.desk(PLAIN).start(message("a", first));
    rig.probe.calls.at_least(1).await;
    let second = rig.desk(PLAIN).start(message("a", "second"));
    throughout(ms(500), "the duplicate waits", || async {
        !second.is_finished() && rig.probe.calls.len() == 1
    })
    .await;
    rig.probe.let_go();
    assert_eq!(fate(second).await, Fate::Acked);
    fate(first).await
}

async fn a_duplicate_of_a_running_call_waits_and_is_acked_when_that_succeeds(rig: Rig) {
    assert_eq!(overlap(&rig, "hold").await, Fate::Acked);
    assert_eq!(rig.probe.calls.all(), ["hold"]);
}

async fn a_duplicate_of_a_running_call_waits_and_runs_when_that_fails(rig: Rig) {
    assert_eq!(overlap(&rig, "hold fail").await, Fate::Parked);
    assert_eq!(rig.probe.calls.all(), ["hold fail", "second"]);
}

async fn many_copies_at_once_make_one_call(rig: Rig) {
    let desks = [rig.desk(PLAIN), rig.desk(PLAIN)];
    let copies: Vec<_> = (0..16).map(|n| desks[n % 2].start(message("a", "copy"))).collect();
    for copy in copies {
        assert_eq!(fate(copy).await, Fate::Acked);
    }
    assert_eq!(rig.probe.calls.len(), 1);
}

async fn a_duplicate_request_gets_the_first_reply(rig: Rig) {
    let mut ids = Vec::new();
    for (body, correlation) in [("reply first", "one"), ("reply again", "two")] {
        let request = message("a", body)
            .with_reply_to(Destination::queue("replies"))
            .with_correlation_id(correlation);
        let reply = rig.desk(PLAIN).deliver(request).await.reply.unwrap();
        assert_eq!(reply.to_text().unwrap(), "reply first");
        assert_eq!(reply.headers().get_int("n"), Some(7));
        assert_eq!(reply.correlation_id(), Some(correlation));
        ids.push(reply.id().unwrap().to_owned());
    }
    assert_eq!(ids[0], ids[1]);
}

async fn consumers_do_not_share_keys(rig: Rig) {
    // The last two would be one key if the name and the id were only joined.
    for (consumer, id) in [("'\0", "x"), ("a", "x"), ("a:id:b", "c"), ("a", "b:id:c")] {
        rig.desk(Options { consumer, ..PLAIN }).ack(message(id, "")).await;
    }
    assert_eq!(rig.probe.calls.len(), 4);
}

async fn a_key_function_replaces_the_id_and_may_give_any_bytes(rig: Rig) {
    // PostgreSQL would compress a long key that repeats itself.
    let mut random = fastrand::Rng::with_seed(1);
    let long: String = (0..20_000).map(|_| random.alphanumeric()).collect();
    let keys = ["a", "a\0", "a\0b", "'); DROP TABLE x; --", &long, &format!("{long}.")];
    let desk = rig.desk(BY_HEADER);
    for (id, key) in ["one", "two"].into_iter().flat_map(|id| keys.map(|key| (id, key))) {
        desk.ack(message(id, id).with_header("order", key)).await;
    }
    assert_eq!(rig.probe.calls.all(), ["one"; 6]);
}

async fn a_message_without_a_key_is_parked_unless_allowed(rig: Rig) {
    let report = rig.desk(PLAIN).deliver(message("", "parked")).await;
    assert_eq!((report.fate, report.attempts), (Fate::Parked, 1));
    assert!(report.error.unwrap().contains("the message has no id"));

    let keyless = Message::text("let through");
    for message in [keyless.clone(), keyless.with_header("order", "")] {
        rig.desk(BY_HEADER).ack(message.clone()).await;
        rig.desk(BY_HEADER).ack(message).await;
    }
    assert_eq!(rig.probe.calls.all(), ["let through"; 4]);
}
