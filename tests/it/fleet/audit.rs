//! Judging what was handled, in which order, and what was parked.

use std::collections::HashSet;

use harness::{Rabbit, eventually};

use crate::container::script::text_header;

/// Removes what is parked for `queue`, and returns each body with its error.
pub(super) async fn take_parked(rabbit: &Rabbit, queue: &str) -> Vec<(String, String)> {
    let parking = format!("{queue}.dlq");
    if rabbit.ready(&parking).await == 0 {
        return Vec::new();
    }
    let describe = |message: harness::lapin::message::Delivery| {
        let error = text_header(&message, "x-exception-message");
        (String::from_utf8(message.data).unwrap(), error)
    };
    rabbit.drain(&parking).await.into_iter().map(describe).collect()
}

pub(super) async fn assert_none_parked(rabbit: &Rabbit, queue: &str) {
    let parked = take_parked(rabbit, queue).await;
    assert!(parked.is_empty(), "{} parked from {queue}, such as {:?}", parked.len(), parked[0]);
}

/// Waits for `condition`, and fails as soon as anything is parked.
pub(super) async fn until_with_none_parked(
    rabbit: &Rabbit,
    what: &str,
    condition: impl Fn() -> bool,
) {
    eventually(what, || async {
        let holds = condition();
        assert_none_parked(rabbit, "q").await;
        holds
    })
    .await;
}

/// Those of `bodies` that are not among `found`.
pub(super) fn missing(bodies: &[String], found: &[String]) -> Vec<String> {
    let found: HashSet<_> = found.iter().collect();
    bodies.iter().filter(|body| !found.contains(body)).cloned().collect()
}

/// Waits until all of `bodies` are handled and none is parked. Only a halt runs out of patience, so
/// a busy machine may take as long as it needs.
pub(super) async fn until_all_handled(
    rabbit: &Rabbit,
    bodies: &[String],
    handled: impl Fn() -> Vec<String>,
) {
    loop {
        let left = missing(bodies, &handled());
        let Some(first) = left.first() else { return assert_none_parked(rabbit, "q").await };
        let what = format!("one of {} more is handled, such as {first:?}", left.len());
        let advanced = || missing(&left, &handled()).len() < left.len();
        until_with_none_parked(rabbit, &what, advanced).await;
    }
}

/// A redelivery may step back, so only the first success of each body counts.
#[track_caller]
pub(super) fn assert_in_order(bodies: &[String], handled: &[String]) {
    let mut known = HashSet::new();
    let firsts: Vec<_> = handled.iter().filter(|body| known.insert(*body)).collect();
    for (due, came) in bodies.iter().zip(&firsts) {
        assert!(due == *came, "{came:?} was handled ahead of {due:?}");
    }
    assert_eq!(firsts.len(), bodies.len());
}

/// The last word of a body.
pub(super) fn key(body: &str) -> &str {
    body.rsplit(' ').next().unwrap_or_default()
}

/// Bodies that take turns among `keys` keys.
pub(super) fn keyed(count: usize, keys: usize) -> Vec<String> {
    (0..count).map(|number| format!("n {number} key-{}", number % keys)).collect()
}

#[track_caller]
pub(super) fn assert_in_key_order(bodies: &[String], handled: &[String]) {
    for wanted in bodies.iter().map(|body| key(body)).collect::<HashSet<_>>() {
        let of_key = |all: &[String]| -> Vec<_> {
            all.iter().filter(|body| key(body) == wanted).cloned().collect()
        };
        assert_in_order(&of_key(bodies), &of_key(handled));
    }
}
