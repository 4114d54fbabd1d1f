//! One bad send fails alone.

use std::{collections::BTreeSet, time::Duration};

use harness::{FRAME_MAX, Permissions};
use rabbit_listener::{Destination, ErrorKind, HeaderValue, Message};

use super::{Scene, failure};
use crate::support::connect;

const NEIGHBOURS: usize = 40;

/// Sends `bad` in the middle of good messages, and returns what the queue then holds.
async fn send_among_others(
    scene: &Scene,
    bad: Message,
    kind: ErrorKind,
    cause: &str,
) -> Vec<usize> {
    let mut messages: Vec<_> = (0..NEIGHBOURS).map(|n| Message::text(n.to_string())).collect();
    messages.insert(NEIGHBOURS / 2, bad);
    let mut results = scene.publisher.send_all(None, messages).await;

    let error = results.remove(NEIGHBOURS / 2).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
    assert!(results.iter().all(Result::is_ok), "{results:?}");
    assert_eq!(scene.proxy.open_connections(), scene.proxy.total_connections());
    scene.rabbit.drain_text("q").await.iter().map(|text| text.parse().unwrap()).collect()
}

/// The neighbours are stored once each, and in order.
async fn fails_alone(scene: &Scene, bad: Message, kind: ErrorKind, cause: &str) {
    let stored = send_among_others(scene, bad, kind, cause).await;
    assert_eq!(stored, Vec::from_iter(0..NEIGHBOURS));
}

fn to_exchange(name: &str) -> Message {
    Message::text("").with_destination(Destination::exchange(name, "").allow_unroutable())
}

#[tokio::test]
async fn a_send_to_a_missing_exchange_fails_alone() {
    fails_alone(&Scene::new().await, to_exchange("typo"), ErrorKind::Refused, "no exchange").await;
}

#[tokio::test]
async fn a_send_without_permission_fails_alone() {
    let mut scene = Scene::new().await;
    let rights = Permissions { write: "^amq.default$", ..Permissions::ALL };
    let user = scene.rabbit.add_user("limited", "password", rights).await;
    let limited = connect(scene.proxy.reroute(&user.url)).await;
    scene.publisher = limited.publisher().with_destination(Destination::queue("q"));
    fails_alone(&scene, to_exchange("amq.fanout"), ErrorKind::Refused, "ACCESS_REFUSED").await;
}

#[tokio::test]
async fn a_send_with_another_users_id_fails_alone() {
    let bad = Message::text("").with_user_id("someone-else");
    fails_alone(&Scene::new().await, bad, ErrorKind::Refused, "user_id").await;
}

#[tokio::test]
async fn an_oversized_body_fails_alone() {
    let scene = Scene::new().await;
    let limit = if scene.rabbit.version().await >= (4, 0, 0) { 16 << 20 } else { 128 << 20 };
    let bad = Message::bytes(vec![0; limit + 1]);
    fails_alone(&scene, bad, ErrorKind::TooLarge, "message size").await;
}

#[tokio::test]
async fn oversized_headers_fail_alone() {
    let bad = Message::text("").with_header("padding", "x".repeat(FRAME_MAX));
    fails_alone(&Scene::new().await, bad, ErrorKind::TooLarge, "frame").await;
}

#[tokio::test]
async fn headers_are_sent_up_to_the_last_byte_of_a_frame() {
    let scene = Scene::new().await;
    let padded = |size| Message::text("").with_header("padding", "x".repeat(size));
    let results =
        scene.publisher.send_all(None, (FRAME_MAX - 140..FRAME_MAX - 90).map(padded)).await;

    let mut kinds: Vec<_> = results.iter().map(failure).collect();
    kinds.dedup();
    assert_eq!(kinds, [None, Some(ErrorKind::TooLarge)]);
    let fitted = results.iter().flatten().count();
    let (mut client, mut size) = (scene.rabbit.raw().await, 0);
    for _ in 0..fitted {
        size = client.get("q").await.unwrap().properties.encode().len();
    }
    // The framing takes 8 bytes, and the class, the weight and the body's size 12.
    assert_eq!(size + 20, FRAME_MAX);
}

#[tokio::test]
async fn what_amqp_cannot_carry_fails_alone_and_names_the_field() {
    let scene = Scene::new().await;
    let (long, empty) = ("é".repeat(128), || Message::text(""));
    let deep = (0..100).fold(HeaderValue::Void, |inner, _| vec![inner].into());
    for (bad, cause) in [
        (empty().with_destination(Destination::queue(&long)), "queue name"),
        (empty().with_destination(Destination::topic(&long)), "routing key"),
        (to_exchange(&long), "exchange name"),
        (empty().with_id(&long), "message id"),
        (empty().with_correlation_id(&long), "correlation id"),
        (empty().with_header(&long, 1), "header name"),
        (empty().with_header("deep", deep), "nested"),
        (empty().with_ttl(Duration::MAX), "time to live"),
    ] {
        fails_alone(&scene, bad, ErrorKind::InvalidInput, cause).await;
    }
}

#[tokio::test]
async fn a_send_with_no_destination_says_so() {
    let error = Scene::new().await.broker.publisher().send(None, Message::text("")).await;
    assert_eq!(failure(&error), Some(ErrorKind::InvalidInput));
    assert!(error.unwrap_err().to_string().contains("no destination"));
}

/// Nothing foretells these refusals, so the neighbours that lost their confirms are sent again.
#[tokio::test]
async fn the_culprit_of_an_unforeseen_channel_error_is_found_and_no_neighbour_is_lost() {
    let scene = Scene::new().await;
    scene.rabbit.declare_exchange("gone", "fanout").await;
    scene.publisher.send(None, to_exchange("gone")).await.unwrap();
    scene.rabbit.delete_exchange("gone").await;

    for (bad, cause) in
        [(to_exchange("gone"), "no exchange"), (Message::text("").with_header("CC", 1), "header")]
    {
        let stored = send_among_others(&scene, bad, ErrorKind::Refused, cause).await;
        assert_eq!(BTreeSet::from_iter(stored), (0..NEIGHBOURS).collect());
    }
}
