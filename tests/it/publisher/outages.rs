//! Sends while the connection is lost or silent, and while the broker handle closes.

use std::collections::HashSet;

use futures::future::join_all;
use harness::{PATIENCE, eventually, throughout, within};
use rabbit_listener::{BrokerSettings, Destination, ErrorKind, Message};

use super::{Scene, failure, stored_ids};
use crate::support::{connect, ms};

#[tokio::test]
async fn a_send_waits_out_an_outage() {
    let scene = Scene::new().await;
    scene.proxy.refuse_new();
    scene.proxy.cut();
    let before = scene.proxy.total_connections();
    let send = scene.spawn_send(Message::text("patient"));
    eventually("two attempts fail", || async { scene.proxy.total_connections() >= before + 2 })
        .await;
    scene.proxy.accept_new();

    send.await.unwrap().unwrap();
    assert_eq!(scene.rabbit.drain_text("q").await, ["patient"]);
}

#[tokio::test]
async fn a_message_whose_confirm_was_lost_is_sent_again_with_the_same_id() {
    let scene = Scene::new().await;
    scene.proxy.cut_before_receiving("basic.ack");
    let id = scene.publisher.send(None, Message::text("")).await.unwrap();
    assert_eq!(stored_ids(&scene.rabbit, "q").await, [id.clone(), id]);
}

#[tokio::test]
async fn send_all_loses_nothing_and_keeps_its_order_through_a_cut() {
    let scene = Scene::new().await;
    scene.proxy.cut_before_receiving("basic.ack");
    let results = scene.publisher.send_all(None, vec![Message::text(""); 200]).await;
    let ids: Vec<_> = results.into_iter().map(Result::unwrap).collect();

    let (mut stored, mut known) = (stored_ids(&scene.rabbit, "q").await, HashSet::new());
    assert!(stored.len() > ids.len(), "the cut made some go again");
    stored.retain(|id| known.insert(id.clone()));
    assert_eq!(stored, ids);
}

#[tokio::test]
async fn a_send_that_never_had_a_connection_is_not_sent_and_stays_unsent() {
    let scene = Scene::new().await;
    let publisher = connect(scene.proxy.url()).await.publisher();
    let publisher = publisher.with_destination(Destination::queue("q"));
    scene.proxy.refuse_new();
    let late = publisher.clone().with_timeout(ms(300)).send(None, Message::text("late")).await;
    assert_eq!(failure(&late), Some(ErrorKind::NotSent));

    scene.proxy.accept_new();
    publisher.send(None, Message::text("next")).await.unwrap();
    assert_eq!(scene.rabbit.drain_text("q").await, ["next"]);
}

#[tokio::test]
async fn a_send_that_was_written_and_never_confirmed_is_unknown() {
    let scene = Scene::new().await;
    scene.proxy.drop_confirms(true);
    let hasty = scene.publisher.clone().with_timeout(ms(1000));
    let error = hasty.send(None, Message::text("stored")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unknown);
    assert_eq!(scene.rabbit.receive("q").await.data, b"stored");
}

#[tokio::test]
async fn send_all_gives_up_after_one_timeout_however_many_messages_are_left() {
    let scene = Scene::new().await;
    scene.proxy.stall();
    let hasty = scene.publisher.clone().with_timeout(ms(1000));
    let results = within(PATIENCE, hasty.send_all(None, vec![Message::text(""); 50_000])).await;

    let mut kinds: Vec<_> = results.iter().map(failure).collect();
    assert_eq!(kinds.len(), 50_000);
    kinds.dedup();
    assert_eq!(kinds, [Some(ErrorKind::Unknown), Some(ErrorKind::NotSent)]);
}

/// With no confirms, exactly `window` messages are written, and the rest follow later.
async fn check_window(message: Message, window: usize) {
    let scene = Scene::new().await;
    let message = message.with_destination(Destination::queue("nowhere").allow_unroutable());
    scene.proxy.drop_confirms(true);
    let sends: Vec<_> = (0..window + 10).map(|_| scene.spawn_send(message.clone())).collect();
    scene.until_published(window).await;
    throughout(ms(300), "the window is full", || async { scene.published() == window }).await;

    scene.proxy.drop_confirms(false);
    scene.proxy.cut();
    assert!(join_all(sends).await.into_iter().all(|sent| sent.unwrap().is_ok()));
}

#[tokio::test]
async fn at_most_2048_messages_are_unconfirmed() {
    check_window(Message::text(""), 2048).await;
}

#[tokio::test]
async fn at_most_32_mebibytes_are_unconfirmed() {
    check_window(Message::bytes(vec![0; (1 << 20) - 1000]), 32).await;
}

#[tokio::test]
async fn closing_waits_for_pending_sends_and_refuses_new_ones() {
    let scene = Scene::new().await;
    let stalled = scene.proxy.stall_before("basic.publish");
    let pending = scene.spawn_send(Message::text("pending"));
    stalled.fired().await;

    let mut closing = Box::pin(scene.broker.close());
    assert!(tokio::time::timeout(ms(1500), &mut closing).await.is_err(), "it did not wait");
    let late = scene.publisher.send(None, Message::text("late")).await;
    assert_eq!(failure(&late), Some(ErrorKind::NotSent));

    scene.proxy.resume();
    within(PATIENCE, closing).await;
    pending.await.unwrap().unwrap();
    assert_eq!(scene.rabbit.drain_text("q").await, ["pending"]);
    eventually("all is closed", || async { scene.proxy.open_connections() == 0 }).await;
}

#[tokio::test]
async fn closing_ends_on_a_silent_connection_and_answers_the_pending_send() {
    let mut scene = Scene::new().await;
    let mut settings = BrokerSettings::from(scene.proxy.url());
    settings.timeout = ms(2000);
    let broker = connect(settings).await;
    scene.publisher = broker.publisher().with_timeout(10 * PATIENCE);
    let stalled = scene.proxy.stall_before("basic.publish");
    let pending = scene.spawn_send(Message::text("").with_destination(Destination::queue("q")));
    stalled.fired().await;
    scene.proxy.stall();

    within(PATIENCE / 2, broker.close()).await;
    assert_eq!(failure(&within(PATIENCE, pending).await.unwrap()), Some(ErrorKind::Unknown));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn closing_on_a_silent_connection_leaves_no_thread_or_task_behind() {
    let Some(url) = crate::telemetry::process::own_process().await else { return };
    let lapin_threads = || {
        let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = threads.flat_map(|thread| std::fs::read(thread.path().join("comm")));
        names.filter(|name| name.starts_with(b"lapin")).count()
    };
    let proxy = harness::Proxy::start(&url);
    let broker = connect(proxy.url()).await;
    let publisher = broker.publisher().with_destination(Destination::topic("t"));
    publisher.send(None, Message::text("")).await.unwrap();
    assert_eq!(lapin_threads(), 2);

    proxy.stall();
    publisher.with_timeout(ms(100)).send(None, Message::text("")).await.unwrap_err();
    within(PATIENCE / 2, broker.close()).await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    eventually("all have ended", || async { lapin_threads() + tasks() == 0 }).await;
}

#[tokio::test]
async fn a_send_that_is_never_confirmed_does_not_hold_up_the_next() {
    let scene = Scene::new().await;
    scene.proxy.drop_confirms(true);
    // The first send with a user id travels alone, in case the broker refuses it.
    let _first = scene.spawn_send(Message::text("alone").with_user_id("guest"));
    scene.until_published(1).await;
    let _second = scene.spawn_send(Message::text("behind"));
    within(PATIENCE / 2, scene.until_published(2)).await;
    assert!(scene.proxy.sent("channel.close").is_empty());
}

#[tokio::test]
async fn a_publisher_outlives_the_runtime_of_its_first_send() {
    let (rabbit, broker) = crate::support::setup().await;
    rabbit.declare_classic("q").await;
    let publisher = broker.publisher().with_destination(Destination::queue("q"));
    let elsewhere = publisher.clone();
    let first = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(elsewhere.send(None, Message::text("one")))
    });
    first.await.unwrap().unwrap();
    publisher.send(None, Message::text("two")).await.unwrap();
    assert_eq!(rabbit.drain_text("q").await, ["one", "two"]);
}
