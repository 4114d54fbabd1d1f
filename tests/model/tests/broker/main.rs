//! Plays seeded operations to the model and to a real broker, and compares what comes out.

mod comparison;
mod operations;
mod real;

use std::{env, ops::Range};

use harness::Rabbit;
use model::{Kind, Rules, Version};

use crate::{
    comparison::{Comparison, Coverage},
    operations::Operation,
};

/// `MODEL_SEEDS=40` plays the first 40, and `MODEL_SEEDS=7..8` only one.
fn seeds() -> Range<u64> {
    let Ok(text) = env::var("MODEL_SEEDS") else { return 0..6 };
    let number = |text: &str| text.parse().expect("MODEL_SEEDS is a number or a range");
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    number(start)..number(end)
}

async fn version(rabbit: &Rabbit) -> Version {
    match rabbit.version().await {
        (3, ..) => Version::V3_13,
        (4, 0..=2, _) => Version::V4_2,
        _ => Version::V4_3,
    }
}

async fn compare(kind: Kind, single_active: bool, delivery_limit: Option<u32>) {
    let rabbit = Rabbit::shared().await;
    let version = version(&rabbit).await;
    let rules = Rules { kind, version, single_active, delivery_limit };
    let mut coverage = Coverage::default();
    for seed in seeds() {
        Comparison::start(&rabbit, rules, seed, &mut coverage).await.run().await;
    }
    println!("{rules:?}: {coverage:?}");

    // Agreement would mean little if the operations never reached these.
    if seeds().start == 0 && seeds().end >= 3 {
        let limited = delivery_limit.map_or(version > Version::V3_13, |limit| limit < 100);
        assert!(coverage.redeliveries > 0 && coverage.dead_lettered > 0);
        assert_eq!(coverage.deletions > 0, kind == Kind::Quorum && limited);
    }
}

#[tokio::test]
async fn a_classic_queue_agrees() {
    compare(Kind::Classic, false, None).await;
}

#[tokio::test]
async fn a_single_active_classic_queue_agrees() {
    compare(Kind::Classic, true, None).await;
}

#[tokio::test]
async fn a_quorum_queue_with_a_small_limit_agrees() {
    compare(Kind::Quorum, false, Some(2)).await;
}

#[tokio::test]
async fn a_quorum_queue_with_the_default_limit_agrees() {
    compare(Kind::Quorum, false, None).await;
}

#[tokio::test]
async fn a_quorum_queue_with_a_huge_limit_agrees() {
    compare(Kind::Quorum, false, Some(2_147_483_647)).await;
}

#[tokio::test]
async fn a_single_active_quorum_queue_with_a_small_limit_agrees() {
    compare(Kind::Quorum, true, Some(2)).await;
}

#[tokio::test]
async fn a_single_active_quorum_queue_with_the_default_limit_agrees() {
    compare(Kind::Quorum, true, None).await;
}

#[tokio::test]
async fn a_single_active_quorum_queue_with_a_huge_limit_agrees() {
    compare(Kind::Quorum, true, Some(2_147_483_647)).await;
}

#[tokio::test]
async fn both_agree_on_whether_a_new_message_overtakes_after_a_classic_handover() {
    let rabbit = Rabbit::shared().await;
    let version = version(&rabbit).await;
    let rules = Rules { kind: Kind::Classic, version, single_active: true, delivery_limit: None };
    let mut coverage = Coverage::default();
    let mut both = Comparison::start(&rabbit, rules, 0, &mut coverage).await;
    both.step(Operation::Consume { slot: 0, consumer: 0, prefetch: 1 }).await;
    both.step(Operation::Consume { slot: 1, consumer: 1, prefetch: 1 }).await;
    both.step(Operation::Publish(0..3)).await;
    both.step(Operation::Cancel { slot: 0, consumer: 0 }).await;
    both.step(Operation::Publish(3..4)).await;
    both.finish().await;
}

/// The seeded tests accept either end of the race, so they would pass if nothing ever came back.
#[tokio::test]
async fn a_quorum_queue_takes_back_what_is_in_transit_at_a_cancel() {
    const WANTED: usize = 10;
    let rabbit = Rabbit::shared().await;
    let version = version(&rabbit).await;
    let rules = Rules { kind: Kind::Quorum, version, single_active: false, delivery_limit: None };
    let mut coverage = Coverage::default();
    let mut both = Comparison::start(&rabbit, rules, 0, &mut coverage).await;
    both.step(Operation::Publish(0..4)).await;
    for consumer in 0..500 {
        let next = 4 * (consumer + 1);
        both.step(Operation::Publish(next..next + 4)).await;
        both.step(Operation::Consume { slot: 0, consumer, prefetch: 4 }).await;
        both.step(Operation::AckAndCancel { slot: 0, tag: both.last_tag(0), consumer }).await;
        both.step(Operation::Reopen { slot: 0 }).await;
        if both.coverage.cancels_returning == WANTED {
            break;
        }
    }
    both.finish().await;
    assert_eq!(coverage.cancels_returning, WANTED, "{coverage:?}");
}
