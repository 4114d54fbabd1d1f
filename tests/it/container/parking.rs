//! Where copies go, and what happens while they cannot.

use harness::{Permissions, Rabbit, json, lapin::BasicProperties, throughout};
use rabbit_listener::{Destination, Exhausted, ListenerContainer, Queue, QueueState, RetryPolicy};

use super::script::*;
use crate::support::{connect, ms, setup, until_state};

#[tokio::test]
async fn a_missing_parking_queue_is_made_at_first_need_and_never_deletes() {
    let (rabbit, broker) = setup().await;
    let _container = Script::new().start(&broker, Queue::classic("q")).await;
    assert!(!rabbit.exists("q.dlq").await);
    rabbit.publish_many("q", ["permanent"; 20]).await;
    until_ready(&rabbit, "q.dlq", 20).await;

    let made = rabbit.queue("q.dlq").await.unwrap();
    assert_eq!(made.kind, "quorum");
    assert_eq!(made.arguments["x-delivery-limit"], i32::MAX);
}

#[tokio::test]
async fn an_existing_parking_queue_is_used_as_it_is_without_the_configure_permission() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("q").await;
    rabbit.declare("q.dlq", json!({ "x-queue-type": "classic", "x-max-length": 7 })).await;
    let user =
        rabbit.add_user("app", "pw", Permissions { configure: "^$", ..Permissions::ALL }).await;
    let container = Script::new().start(&connect(user.url).await, "q").await;
    rabbit.publish("q", "permanent").await;
    rabbit.receive("q.dlq").await;
    assert!(container.health().queues[0].last_error.is_none());
}

#[tokio::test]
async fn a_deleted_parking_queue_is_made_again() {
    let (rabbit, broker) = setup().await;
    let _container = Script::new().start(&broker, Queue::classic("q")).await;
    for _ in 0..2 {
        rabbit.publish("q", "permanent").await;
        rabbit.receive("q.dlq").await;
        rabbit.delete_queue("q.dlq").await;
    }
}

/// A message fails while parking is impossible. It must be kept, and be parked once after `repair`.
async fn is_kept_until(
    rabbit: &Rabbit,
    (script, container): (Script, ListenerContainer),
    cause: &str,
    repair: impl Future,
) {
    rabbit.publish("q", "permanent").await;
    until_state(&container, QueueState::Stalled).await;
    until_trouble(&container, cause).await;
    assert!(!container.health().is_ready());
    assert_eq!(rabbit.unacked().await, 1);

    repair.await;
    until_state(&container, QueueState::Consuming).await;
    assert_eq!(left_by(rabbit, &container).await, 0);
    assert_eq!(rabbit.drain_text("q.dlq").await, ["permanent"]);
    assert_eq!(script.calls.len(), 1);
}

async fn parking_by(url: &str, then: Exhausted) -> (Script, ListenerContainer) {
    let (script, broker) = (Script::new(), connect(url).await);
    let builder = script.on(&broker, Queue::classic("q")).retry(RetryPolicy::default().then(then));
    (script, builder.start().await.unwrap())
}

fn through(exchange: &str) -> Exhausted {
    Exhausted::ParkIn(Destination::exchange(exchange, "key"))
}

#[tokio::test]
async fn the_original_is_kept_while_the_parking_exchange_is_missing() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("q.dlq").await;
    let repair = async {
        rabbit.declare_exchange("errors", "direct").await;
        rabbit.bind("q.dlq", "errors", "key").await;
    };
    let running = parking_by(&rabbit.url(), through("errors")).await;
    is_kept_until(&rabbit, running, "errors", repair).await;
}

#[tokio::test]
async fn the_original_is_kept_while_no_binding_routes_the_copy() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("q.dlq").await;
    let running = parking_by(&rabbit.url(), Exhausted::ParkIn(Destination::topic("errors"))).await;
    is_kept_until(&rabbit, running, "errors", rabbit.bind("q.dlq", "amq.topic", "errors")).await;
}

#[tokio::test]
async fn the_original_is_kept_while_a_permission_is_missing() {
    for lacking in [
        Permissions { write: "^$", ..Permissions::ALL },
        Permissions { configure: "^q$", ..Permissions::ALL },
    ] {
        let rabbit = Rabbit::shared().await;
        let user = rabbit.add_user("app", "pw", Permissions::ALL).await;
        let running = parking_by(&user.url, Exhausted::Park).await;
        rabbit.set_permissions("app", lacking).await;
        let repair = rabbit.set_permissions("app", Permissions::ALL);
        is_kept_until(&rabbit, running, "refused", repair).await;
    }
}

#[tokio::test]
async fn the_original_is_kept_while_the_parking_queue_is_full() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare("q.dlq", json!({ "x-max-length": 1, "x-overflow": "reject-publish" })).await;
    rabbit.publish("q.dlq", "earlier").await;
    let running = parking_by(&rabbit.url(), Exhausted::Park).await;
    is_kept_until(&rabbit, running, "q.dlq", rabbit.purge("q.dlq")).await;
}

#[tokio::test]
async fn a_worker_that_cannot_park_backs_off_and_does_not_subscribe_again() {
    let (rabbit, proxy, broker) = proxied().await;
    let policy = RetryPolicy::default().then(through("amq.direct"));
    let builder = Script::new().on(&broker, Queue::quorum("q")).retry(policy);
    let container = builder.start().await.unwrap();
    let began = std::time::Instant::now();
    rabbit.publish("q", "permanent").await;
    until_state(&container, QueueState::Stalled).await;

    proxy.cut_connection(proxy.sent("basic.consume")[0].connection);
    until_ready(&rabbit, "q", 1).await;
    throughout(ms(700), "it stays away", || async { rabbit.consumers("q").await == 0 }).await;
    assert!(proxy.sent("basic.publish").len() as u128 <= 2 + began.elapsed().as_millis() / 50);

    broker.declare(Queue::classic("errors").bind("amq.direct", "key")).await.unwrap();
    until_state(&container, QueueState::Consuming).await;
    until_ready(&rabbit, "q", 0).await;
}

#[tokio::test]
async fn the_original_is_not_acked_before_its_copy_is_confirmed() {
    let (rabbit, proxy, broker) = proxied().await;
    rabbit.declare_classic("q.dlq").await;
    let _container = Script::new().start(&broker, Queue::classic("q")).await;
    proxy.drop_confirms(true);
    rabbit.publish("q", "permanent").await;
    until_ready(&rabbit, "q.dlq", 1).await;
    throughout(ms(300), "there is no ack", || async { proxy.sent("basic.ack").is_empty() }).await;

    proxy.drop_confirms(false);
    proxy.cut_connection(proxy.sent("basic.publish")[0].connection);
    until_sent(&proxy, "basic.ack", 1).await;
}

#[tokio::test]
async fn a_cut_between_the_confirm_and_the_ack_adds_one_copy_with_the_same_id() {
    let (rabbit, proxy, broker) = proxied().await;
    rabbit.declare_classic("q.dlq").await;
    let container = Script::new().start(&broker, Queue::classic("q")).await;
    let cut = proxy.cut_before("basic.ack");
    let properties = BasicProperties::default().with_message_id("order-1".into());
    rabbit.publish_with("", "q", "permanent", properties).await;
    cut.fired().await;
    until_sent(&proxy, "basic.ack", 1).await;

    assert_eq!(left_by(&rabbit, &container).await, 0);
    let copies = rabbit.drain("q.dlq").await;
    let ids: Vec<_> = copies.iter().map(|copy| copy.properties.message_id().clone()).collect();
    assert_eq!(ids, [Some("order-1".into()), Some("order-1".into())]);
}

#[tokio::test]
async fn a_parking_queue_that_never_confirms_holds_up_no_other_queue() {
    // A suspended queue would also hold up the other tests' listings.
    let (rabbit, script) = (Rabbit::exclusive().await, Script::new());
    let broker = connect(rabbit.url()).await;
    rabbit.declare_quorum("dead.dlq").await;
    let suspend = format!(
        r#"{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"{}">>, queue, <<"dead.dlq">>)),
        {{Name, _}} = amqqueue:get_pid(Q), ok = sys:suspend(Name)"#,
        rabbit.vhost()
    );
    rabbit.node().eval(&suspend).await;
    let container = script
        .on(&broker, Queue::classic("dead"))
        .queue(Queue::classic("q"))
        .start()
        .await
        .unwrap();
    rabbit.publish_many("dead", numbered("permanent", 0..100)).await;
    until_trouble(&container, "cannot park").await;

    rabbit.publish_many("q", numbered("permanent", 0..600)).await;
    until_ready(&rabbit, "q.dlq", 600).await;
    assert_eq!(container.health().queues[1].state, QueueState::Consuming);

    rabbit.node().eval(&suspend.replace("suspend", "resume")).await;
    until_state(&container, QueueState::Consuming).await;
}
