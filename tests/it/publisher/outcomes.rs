//! Each of many pipelined sends gets its own outcome.

use futures::{StreamExt, stream};
use harness::json;
use rabbit_listener::{Binding, Destination, ErrorKind, Message};

use super::{Scene, Sent, failure};

const COUNT: usize = 1500;
const FATES: [(&str, Option<ErrorKind>); 3] =
    [("q", None), ("nowhere", Some(ErrorKind::Unroutable)), ("full", Some(ErrorKind::Refused))];

#[derive(Clone, Copy)]
enum Pace {
    Window,
    All,
}

/// Sends a seeded mix, in which `build` makes a message for the queue that it is given.
async fn check_mix(pace: Pace, build: fn(&str) -> Message) {
    let Scene { rabbit, proxy, broker, publisher } = Scene::new().await;
    proxy.record(false);
    rabbit.declare("full", json!({ "x-max-length": 0, "x-overflow": "reject-publish" })).await;
    for queue in ["q", "full"] {
        broker
            .declare(Binding::queue(queue, "amq.match").match_all([("to", queue)]))
            .await
            .unwrap();
    }
    let mut random = fastrand::Rng::with_seed(7);
    let fates: Vec<_> = (0..COUNT).map(|_| FATES[random.usize(..3)]).collect();
    let messages = fates.iter().map(|(queue, _)| build(queue));

    let results: Vec<Sent> = match pace {
        Pace::All => publisher.send_all(None, messages).await,
        Pace::Window => {
            stream::iter(messages).map(|one| publisher.send(None, one)).buffered(32).collect().await
        }
    };

    assert_eq!(results.len(), COUNT);
    let wrong = results.iter().zip(&fates).filter(|(result, fate)| failure(result) != fate.1);
    assert_eq!(wrong.count(), 0);
    let stored = fates.iter().filter(|(_, failure)| failure.is_none()).count();
    assert_eq!(rabbit.ready("q").await as usize, stored);
}

fn by_key(queue: &str) -> Message {
    Message::text("").with_destination(Destination::queue(queue))
}

/// Only a header tells these apart.
fn lookalike(queue: &str) -> Message {
    let destination = Destination::exchange("amq.match", "");
    Message::text("").with_id("same").with_header("to", queue).with_destination(destination)
}

#[tokio::test]
async fn routable_unroutable_and_nacked_sends_are_told_apart_at_a_window_of_32() {
    check_mix(Pace::Window, by_key).await;
}

#[tokio::test]
async fn routable_unroutable_and_nacked_sends_are_told_apart_in_send_all() {
    check_mix(Pace::All, by_key).await;
}

#[tokio::test]
async fn sends_with_equal_ids_keys_and_bodies_are_told_apart_at_a_window_of_32() {
    check_mix(Pace::Window, lookalike).await;
}

#[tokio::test]
async fn sends_with_equal_ids_keys_and_bodies_are_told_apart_in_send_all() {
    check_mix(Pace::All, lookalike).await;
}

#[tokio::test]
async fn an_unroutable_send_names_its_destination_and_gives_the_message_back() {
    let scene = Scene::new().await;
    let sent = scene.publisher.send(Destination::queue("typo"), Message::text("mine")).await;
    let error = sent.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unroutable);
    assert!(error.to_string().contains(r#"queue "typo""#), "{error}");

    let id = error.message().id().unwrap().to_owned();
    assert_eq!(scene.publisher.send(None, error.into_message()).await.unwrap(), id);
    assert_eq!(scene.rabbit.drain_text("q").await, ["mine"]);
}

#[tokio::test]
async fn having_no_taker_is_no_error_for_a_topic_or_where_it_is_allowed() {
    let scene = Scene::new().await;
    for destination in [Destination::topic("a.b"), Destination::queue("typo").allow_unroutable()] {
        scene.publisher.send(destination, Message::text("")).await.unwrap();
    }
}

#[tokio::test]
async fn dropped_sends_do_not_disturb_the_outcomes_of_later_ones() {
    let scene = Scene::new().await;
    let stalled = scene.proxy.stall_before("basic.publish");
    let dropped: Vec<_> = (0..20).map(|_| scene.spawn_send(by_key("nowhere"))).collect();
    stalled.fired().await;
    dropped.iter().for_each(|send| send.abort());
    scene.proxy.resume();

    let results = scene.publisher.send_all(None, [by_key("q"), by_key("nowhere")]).await;
    assert_eq!(results.iter().map(failure).collect::<Vec<_>>(), [None, FATES[1].1]);
}
