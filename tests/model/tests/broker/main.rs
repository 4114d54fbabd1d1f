//! Plays seeded operations to the model and to a real broker, and compares what comes out.

mod comparison;
mod operations;
mod real;

use std::{env, ops::Range};

use harness::Rabbit;
use model::{Kind, Rules, Version};

use crate::comparison::{Comparison, Coverage};

/// `MODEL_SEEDS=40` plays the first 40, and `MODEL_SEEDS=7..8` only one.
fn seeds() -> Range<u64> {
    let Ok(text) = env::var("MODEL_SEEDS") else { return 0..3 };
    let number = |text: &str| text.parse().expect("MODEL_SEEDS is a number or a range");
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    number(start)..number(end)
}

async fn compare(kind: Kind, single_active: bool, delivery_limit: Option<u32>) {
    let rabbit = Rabbit::shared().await;
    let version = match rabbit.version().await {
        (3, ..) => Version::V3_13,
        (4, 0..=2, _) => Version::V4_2,
        _ => Version::V4_3,
    };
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
