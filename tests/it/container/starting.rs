//! What a start declares, when it resolves, and how it fails.

use harness::{Permissions, Rabbit, eventually, refused_url, throughout, within};
use rabbit_listener::{Broker, Error, ErrorKind, ListenerContainer, Queue, testing};
use tokio::task::JoinHandle;

use super::script::*;
use crate::support::{connect, ms, setup};

async fn start_error(broker: &Broker, queue: impl Into<Queue>) -> Error {
    within(PROMPT, Script::new().on(broker, queue).start()).await.unwrap_err()
}

fn start_in_background(
    script: &Script,
    broker: &Broker,
) -> JoinHandle<Result<ListenerContainer, Error>> {
    tokio::spawn(script.on(broker, "q").start())
}

#[tokio::test]
async fn a_start_resolves_only_when_the_broker_has_confirmed_the_consumer() {
    let (rabbit, proxy, broker) = proxied().await;
    rabbit.declare_classic("q").await;
    let held = proxy.stall_before("basic.consume");
    let start = start_in_background(&Script::new(), &broker);
    held.fired().await;
    throughout(ms(200), "the start waits", || async { !start.is_finished() }).await;

    proxy.resume();
    let _container = start.await.unwrap().unwrap();
    assert_eq!(rabbit.consumers("q").await, 1);
}

#[tokio::test]
async fn a_queue_is_declared_and_a_bare_name_is_left_as_it_is() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("bare").await;
    let bare = rabbit.queue("bare").await.unwrap().arguments;
    let _container =
        Script::new().on(&broker, Queue::quorum("own")).queue("bare").start().await.unwrap();

    let own = rabbit.queue("own").await.unwrap();
    assert_eq!((own.kind.as_str(), own.durable), ("quorum", true));
    assert_eq!(rabbit.queue("bare").await.unwrap().arguments, bare);
}

#[tokio::test]
async fn a_missing_queue_fails_the_start_and_leaves_no_connection() {
    let (_rabbit, proxy, broker) = proxied().await;
    let error = start_error(&broker, "typo").await;
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert_mentions(error, "typo");
    eventually("only the handle's connection is left", || async { proxy.open_connections() == 1 })
        .await;
}

#[tokio::test]
async fn a_failed_start_takes_no_message_from_its_other_queues() {
    let (rabbit, broker) = setup().await;
    fill(&rabbit, &broker, Queue::classic("good"), ["a"]).await;
    Script::new().on(&broker, "good").queue("typo").start().await.unwrap_err();
    assert!(!rabbit.get("good").await.unwrap().redelivered);
}

#[tokio::test]
async fn a_queue_of_another_type_fails_the_start() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("orders").await;
    let error = start_error(&broker, Queue::quorum("orders")).await;
    assert_eq!(error.kind(), ErrorKind::Mismatch);
    assert_mentions(&error, "orders");
    assert_mentions(&error, "x-queue-type");
}

#[tokio::test]
async fn a_queue_that_may_not_be_read_fails_the_start() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("secrets").await;
    let user = rabbit.add_user("app", "pw", Permissions { read: "^$", ..Permissions::ALL }).await;
    let error = start_error(&connect(user.url).await, "secrets").await;
    assert_eq!(error.kind(), ErrorKind::AccessRefused);
    assert_mentions(error, "secrets");
}

#[tokio::test]
async fn a_refused_login_fails_the_start_without_showing_the_password() {
    let rabbit = Rabbit::shared().await;
    let user = rabbit.add_user("app", "old-secret", Permissions::ALL).await;
    let broker = connect(&user.url).await;
    rabbit.set_password("app", "new").await;

    let connecting = within(PROMPT, Broker::connect(&user.url)).await.unwrap_err();
    for error in [start_error(&broker, Queue::classic("q")).await, connecting] {
        assert_eq!(error.kind(), ErrorKind::AccessRefused, "{error}");
        assert!(!format!("{error} {error:?}").contains("old-secret"));
    }
}

#[tokio::test]
async fn no_broker_fails_the_start_and_names_the_address() {
    let (_rabbit, proxy, broker) = proxied().await;
    proxy.refuse_new();
    let error = start_error(&broker, Queue::classic("q")).await;
    assert_eq!(error.kind(), ErrorKind::Connection);
    assert_mentions(error, &proxy.address().to_string());

    let error = within(PROMPT, Broker::connect(refused_url())).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Connection);
}

#[tokio::test]
async fn settings_that_cannot_work_fail_the_start_and_are_named() {
    let (_rabbit, broker) = setup().await;
    let on = || Script::new().on(&broker, Queue::quorum("q"));
    for (builder, named) in [
        (on().prefetch(0), "prefetch"),
        (on().prefetch(2).in_flight(3), "prefetch"),
        (on().in_flight(0), "in_flight"),
        (on().consumers(0), "consumers"),
        (on().exclusive(true), "single active consumer"),
        (on().exclusive(true).consumers(2), "exclusive"),
        (on().consumer_tag("x".repeat(255)), "consumer_tag"),
        (on().queue("q"), "twice"),
    ] {
        let error = builder.start().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSettings, "{error}");
        assert_mentions(error, named);
    }
}

#[tokio::test]
async fn a_ready_made_quorum_queue_needs_only_the_read_permission_if_nothing_is_parked() {
    let (rabbit, script) = (Rabbit::shared().await, Script::new());
    rabbit.declare_quorum("q").await;
    let only_read = Permissions { configure: "^$", write: "^$", read: "^q$" };
    let broker = connect(rabbit.add_user("app", "pw", only_read).await.url).await;
    let rejecting =
        rabbit_listener::RetryPolicy::default().then(rabbit_listener::Exhausted::Reject);
    let container = script.on(&broker, "q").retry(rejecting).start().await.unwrap();
    script.expect_flow(&rabbit, "q").await;
    assert_eq!(left_by(&rabbit, &container).await, 0);
}

#[tokio::test]
async fn startup_wait_outlasts_a_missing_broker_and_a_missing_queue() {
    let (rabbit, proxy, broker) = proxied_with(|settings| settings.startup_wait = HOUR).await;
    let script = Script::new();
    proxy.refuse_new();
    let start = start_in_background(&script, &broker);
    eventually("it dials again", || async { proxy.total_connections() >= 3 }).await;
    proxy.accept_new();
    until_sent(&proxy, "queue.declare", 2).await;

    rabbit.declare_classic("q").await;
    let _container = within(PROMPT, start).await.unwrap().unwrap();
    script.expect_flow(&rabbit, "q").await;
}

#[tokio::test]
async fn startup_wait_ends_with_the_cause() {
    let (_rabbit, _proxy, broker) = proxied_with(|settings| settings.startup_wait = ms(400)).await;
    let began = std::time::Instant::now();
    assert_eq!(start_error(&broker, "typo").await.kind(), ErrorKind::NotFound);
    assert!(began.elapsed() >= ms(400));
}

#[tokio::test]
async fn closing_the_broker_ends_a_start_that_waits() {
    let (_rabbit, proxy, broker) = proxied_with(|settings| settings.startup_wait = HOUR).await;
    let start = start_in_background(&Script::new(), &broker);
    until_sent(&proxy, "queue.declare", 2).await;
    broker.close().await;
    assert_eq!(within(PROMPT, start).await.unwrap().unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_stop_ends_a_restart_that_waits() {
    let (rabbit, proxy, broker) = proxied_with(|settings| settings.startup_wait = HOUR).await;
    rabbit.declare_classic("q").await;
    let container = Script::new().start(&broker, "q").await;
    container.stop().await;
    rabbit.delete_queue("q").await;
    proxy.clear_frames();

    let stop = async {
        until_sent(&proxy, "queue.declare", 2).await;
        container.stop().await;
    };
    let (restart, ()) = within(PROMPT, async { tokio::join!(container.start(), stop) }).await;
    assert_eq!(restart.unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn settings_that_would_be_ignored_are_refused() {
    for (builder, cause) in [
        (testing::builder().batch(10, ms(10)), "batch listener"),
        (testing::builder().queue(Queue::from("q").max_length(5)), "never declared"),
    ] {
        assert_mentions(
            testing::TestContainer::new(builder.listener(Script::new())).unwrap_err(),
            cause,
        );
    }
}
