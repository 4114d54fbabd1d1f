//! Runs each short program in `examples/`.

use harness::{Child, Rabbit};

use crate::support::example;

async fn output(name: &str) -> Vec<String> {
    let rabbit = Rabbit::shared().await;
    let mut child = Child::spawn(example(name).env("AMQP_URL", rabbit.url()));
    let lines = child.remaining_lines().await;
    assert!(child.wait().await.success(), "{name} failed after {lines:#?}");
    lines
}

fn starting_with<'a>(lines: &'a [String], prefix: &str) -> Vec<&'a str> {
    lines.iter().filter_map(|line| line.strip_prefix(prefix)).collect()
}

#[tokio::test]
async fn quickstart_ships_two_orders_and_parks_one() {
    let expected = [
        "shipped order 1",
        "shipped order 2",
        "parked in orders.dlq: order 3 is empty",
        "stopped cleanly: true",
        "orders.dlq holds 1",
    ];
    assert_eq!(output("quickstart").await, expected);
}

#[tokio::test]
async fn workers_grows_its_pool_and_finishes_every_job() {
    let lines = output("workers").await;
    assert_eq!(lines[0], "workers: 1 -> 2");
    assert_eq!(lines.last().unwrap(), "rendered 300 thumbnails");
}

#[tokio::test]
async fn topics_gives_each_subscriber_what_it_asked_for() {
    let lines = output("topics").await;
    assert_eq!(starting_with(&lines, "billing: "), ["charge A-1", "refund A-1"]);
    assert_eq!(
        starting_with(&lines, "audit: "),
        ["orders.eu.created", "users.registered", "orders.eu.cancelled"]
    );
}

#[tokio::test]
async fn keyed_order_keeps_each_account_in_order_through_a_retry() {
    let lines = output("keyed_order").await;
    assert_eq!(starting_with(&lines, "alice: "), ["open", "deposit failed", "deposit", "close"]);
    assert_eq!(starting_with(&lines, "bob: "), ["open", "deposit", "close"]);
}

#[tokio::test]
async fn batches_stores_all_but_the_bad_reading() {
    let lines = output("batches").await;
    let sizes = starting_with(&lines, "stored a batch of ");
    assert_eq!(sizes.iter().map(|size| size.parse::<u32>().unwrap()).sum::<u32>(), 24);
    assert!(sizes.len() < 24, "{lines:#?}");
    assert_eq!(lines.last().unwrap(), "readings.dlq holds 1");
}

#[tokio::test]
async fn request_reply_gets_its_quotes_and_an_error_for_a_missing_service() {
    let expected = ["1 for 250 cents", "10 for 2500 cents", "no such service: Unroutable"];
    assert_eq!(output("request_reply").await, expected);
}

#[tokio::test]
async fn protobuf_decodes_one_message_and_parks_the_other() {
    let lines = output("protobuf").await;
    assert_eq!(lines[0], "parcel 7 goes to Lisbon");
    assert!(lines[1].starts_with("parked: failed to decode Protobuf message"), "{lines:#?}");
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn orders_ships_what_is_paid_and_expires_what_is_not() {
    let lines = output("orders").await;
    assert_eq!(starting_with(&lines, "order 1: "), ["placed", "paid", "shipped"]);
    assert_eq!(starting_with(&lines, "order 2: "), ["placed", "declined", "expired"]);
    assert_eq!(lines.last().unwrap(), "1 shipped, 1 expired");
}

#[tokio::test]
async fn partitions_ends_with_half_for_each_of_two_replicas() {
    let lines = output("partitions").await;
    let last = ["a stops", "  b handles {6, 7, 8, 9, 10, 11}", "  c handles {0, 1, 2, 3, 4, 5}"];
    assert_eq!(lines[lines.len() - 3..], last);
}
