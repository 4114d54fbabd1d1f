//! Scanning messages that were dead-lettered at a delivery limit. From RabbitMQ 4.3 they keep their
//! count, so that one more return deletes them.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use harness::{PATIENCE, Rabbit, eventually, json, within};

use super::{bodies, declare_our_parking_queue, distinct, fill, numbers, until_ready};
use crate::support::{Seen, connect};

/// The messages at the front that were never returned. A scan has widened by the time it has read
/// them, if it is going to.
const FRESH: usize = 9;
const ALL: usize = 60;

/// Fills `orders.dlq`, which has the same limit as `orders`.
async fn dead_letter() -> Rabbit {
    let rabbit = Rabbit::shared().await;
    let mut arguments = json!({ "x-queue-type": "quorum", "x-delivery-limit": 2 });
    rabbit.declare("orders.dlq", arguments.clone()).await;
    fill(&rabbit, FRESH).await;
    arguments["x-dead-letter-exchange"] = "".into();
    arguments["x-dead-letter-routing-key"] = "orders.dlq".into();
    rabbit.declare("orders", arguments).await;
    rabbit.publish_many("orders", numbers(FRESH..ALL)).await;
    for _ in 0..3 {
        let (channel, (options, arguments)) = (rabbit.channel().await, Default::default());
        let consumer = channel.basic_consume("orders".into(), "".into(), options, arguments).await;
        let mut consumer = consumer.unwrap();
        within(PATIENCE, consumer.by_ref().take(ALL - FRESH).count()).await;
        channel.close(200, "unacked".into()).await.unwrap();
    }
    until_ready(&rabbit, "orders.dlq", ALL).await;
    rabbit
}

/// Takes messages from both queues until it has `count` different ones.
async fn until_found(rabbit: &Rabbit, count: usize) {
    let found = Seen::new();
    eventually(&format!("{count} messages are found"), || async {
        for queue in ["orders", "orders.dlq"] {
            rabbit.drain_text(queue).await.into_iter().for_each(|body| found.push(body));
        }
        distinct(found.all()).len() >= count
    })
    .await;
}

#[tokio::test]
async fn a_scan_that_is_killed_loses_one_message_at_most() {
    for job in ["list", "replay", "purge"] {
        let rabbit = dead_letter().await;
        let (proxy, armed) = (Arc::new(rabbit.proxy()), Seen::new());
        let (broker, trap, triggers) = (connect(proxy.url()).await, proxy.clone(), armed.clone());
        let parked = broker.parked("orders").on_progress(move |progress| {
            if progress.scanned == FRESH as u64 {
                // A page ends with a cancel.
                triggers.push(Arc::new(trap.cut_before("basic.cancel")));
            }
        });
        let outcome = match job {
            "list" => parked.list().try_collect::<Vec<_>>().await.map(drop),
            "replay" => parked.replay().await.map(drop),
            _ => parked.with_ids(["no such id"]).purge().await.map(drop),
        };
        armed.all()[0].fired().await;
        assert!(outcome.is_err(), "{job}");
        until_found(&rabbit, ALL - 1).await;
    }
}

#[tokio::test]
async fn a_listing_that_is_dropped_or_runs_to_its_end_loses_none() {
    let rabbit = dead_letter().await;
    for taken in [FRESH + 1, 1, FRESH + 5] {
        let broker = connect(rabbit.url()).await;
        broker.parked("orders").list().take(taken).try_collect::<Vec<_>>().await.unwrap();
        broker.close().await;
    }
    let listing = bodies(&connect(rabbit.url()).await.parked("orders")).await;
    assert_eq!(distinct(listing), numbers(0..ALL));
    until_found(&rabbit, ALL).await;
}

#[tokio::test]
async fn a_parking_queue_of_ours_is_read_in_wide_pages_and_without_a_refusal() {
    let rabbit = Rabbit::shared().await;
    declare_our_parking_queue(&rabbit).await;
    fill(&rabbit, 500).await;
    let proxy = rabbit.proxy();

    assert_eq!(bodies(&connect(proxy.url()).await.parked("orders")).await, numbers(0..500));
    assert!(proxy.sent("basic.consume").len() < 10);
    assert!(proxy.received("channel.close").is_empty());
}
