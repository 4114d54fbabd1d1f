//! Health has what waits on the broker, and how long it has waited.

use std::time::{Duration, SystemTime};

use harness::{Permissions, Proxy, Rabbit, eventually, throughout};
use rabbit_listener::{
    BrokerSettings, Delivery, Event, Exhausted, Failure, ListenerContainer, Message, Partitioned,
    Queue, RetryPolicy,
};

use super::script::*;
use crate::support::{builder, connect, ms, setup};

const HOUR: Duration = Duration::from_secs(3600);

/// The backlog, the parked and the delayed.
async fn until_counts(container: &ListenerContainer, expected: [Option<u32>; 3]) {
    eventually(&format!("the counts are {expected:?}"), || async {
        let queue = container.health().queues.remove(0);
        [queue.backlog, queue.parked, queue.delayed] == expected
    })
    .await;
}

#[tokio::test]
async fn the_counts_follow_the_queue_and_its_copies_also_through_a_pause() {
    async fn fail(text: String) -> Result<(), Failure> {
        Err(match &*text {
            "park" => Failure::permanent("no"),
            "much later" => Failure::retry_after(9 * HOUR, "no"),
            _ => Failure::retry("no"),
        })
    }
    let (rabbit, broker) = setup().await;
    let builder = builder(&broker).queue(Queue::quorum("q"));
    let builder = builder.retry(RetryPolicy::no_retries().delayed([HOUR]));
    let container = builder.handler(fail).start().await.unwrap();
    until_counts(&container, [Some(0); 3]).await;

    rabbit.publish_many("q", ["park", "later", "much later"]).await;
    until_counts(&container, [Some(0), Some(1), Some(2)]).await;

    container.pause().await;
    rabbit.publish_many("q", ["waits"; 3]).await;
    rabbit.purge("q.dlq").await;
    until_counts(&container, [Some(3), Some(0), Some(2)]).await;
}

#[tokio::test]
async fn a_new_replica_shows_what_others_have_parked_and_nothing_if_it_discards() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("a.g.dlq").await;
    rabbit.publish_many("a.g.dlq", ["old"; 2]).await;

    if rabbit.version().await >= (4, 0, 0) {
        let replica = builder(&broker).partitions(Partitioned::new("a", 2).group("g"));
        let replica = replica.handler(async || ()).start().await.unwrap();
        until_counts(&replica, [Some(0), Some(2), Some(0)]).await;
    }

    let discarding = builder(&broker).queue(Queue::temporary());
    let discarding = discarding.retry(RetryPolicy::default().then(Exhausted::Discard));
    let discarding = discarding.handler(async || ()).start().await.unwrap();
    until_counts(&discarding, [None, None, Some(0)]).await;
}

#[tokio::test]
async fn health_asks_nothing_and_a_missing_parking_queue_is_not_asked_about_again() {
    let (_rabbit, proxy, broker) = proxied().await;
    let container = Script::new().start(&broker, Queue::classic("q")).await;
    until_counts(&container, [Some(0); 3]).await;
    proxy.clear_frames();

    throughout(ms(1500), "the broker refuses nothing", || async {
        container.health().is_ready() && proxy.received("channel.close").is_empty()
    })
    .await;
    assert!(proxy.sent("queue.declare").len() <= 1);
}

#[tokio::test]
async fn counting_costs_no_subscription_whatever_the_name_or_the_permissions() {
    let (rabbit, broker) = setup().await;
    let name = "заказы-".repeat(18);
    broker.declare(Queue::classic(&name)).await.unwrap();
    let permissions = Permissions { configure: "dlq$", write: ".*", read: ".*" };
    let user = rabbit.add_user("reader", "secret", permissions).await;
    let broker = connect(user.url).await;
    let events = broker.events();
    let container = Script::new().start(&broker, name.as_str()).await;

    eventually("it has counted", || async { container.health().queues[0].parked == Some(0) }).await;

    broker.close().await;
    let events: Vec<_> = futures::StreamExt::collect(events).await;
    assert!(matches!(events[..], [Event::ConsumerStarted { .. }]), "{events:?}");
}

#[tokio::test]
async fn health_shows_how_old_a_message_was_at_its_call() {
    let (_rabbit, broker) = setup().await;
    let builder = builder(&broker).queue(Queue::classic("q"));
    let container = builder.handler(async |_: Delivery| ()).start().await.unwrap();
    let age = || container.health().queues[0].message_age;
    assert_eq!(age(), None);

    let old = Message::text("").with_timestamp(SystemTime::now() - HOUR);
    broker.publisher().send("q", old).await.unwrap();

    eventually("it has been called", || async { age().is_some() }).await;
    assert!((HOUR..HOUR + harness::PATIENCE).contains(&age().unwrap()), "{:?}", age());
}

/// Runs Erlang on the record `Q` of a queue.
async fn on_queue(rabbit: &Rabbit, queue: &str, code: &str) {
    let name = format!(r#"rabbit_misc:r(<<"{}">>, queue, <<"{queue}">>)"#, rabbit.vhost());
    rabbit.node().eval(&format!("{{ok, Q}} = rabbit_amqqueue:lookup({name}), {code}, ok")).await;
}

#[tokio::test]
async fn counting_costs_no_subscription_when_the_user_has_no_channel_left() {
    let rabbit = Rabbit::shared().await;
    let user = rabbit.add_user("limited", "secret", Permissions::ALL).await;
    let proxy = Proxy::start(&user.url);
    let broker = connect(proxy.url()).await;
    let builder = builder(&broker).queue(Queue::classic("q")).queue(Queue::temporary());
    let container = builder.handler(async || ()).start().await.unwrap();
    until_counts(&container, [Some(0); 3]).await;
    proxy.clear_frames();

    rabbit.limit_user("limited", "max-channels", 2).await;
    until_counts(&container, [None, Some(0), Some(0)]).await;

    throughout(ms(500), "the workers keep their subscriptions", || async {
        container.health().is_ready() && proxy.sent("basic.consume").is_empty()
    })
    .await;
}

#[tokio::test]
async fn the_counts_come_back_after_a_login_was_refused() {
    let rabbit = Rabbit::shared().await;
    let user = rabbit.add_user("app", "secret", Permissions::ALL).await;
    let proxy = Proxy::start(&user.url);
    let container = Script::new().start(&connect(proxy.url()).await, Queue::classic("q")).await;
    until_counts(&container, [Some(0); 3]).await;
    container.pause().await;

    rabbit.set_password("app", "another").await;
    proxy.cut();
    until_counts(&container, [None, Some(0), Some(0)]).await;

    rabbit.set_password("app", "secret").await;
    until_counts(&container, [Some(0); 3]).await;
}

#[tokio::test]
async fn a_queue_that_is_down_or_silent_has_no_count_and_the_others_keep_theirs() {
    let rabbit = Rabbit::shared().await;
    let mut settings = BrokerSettings::from(rabbit.url());
    settings.timeout = ms(3000);
    let broker = connect(settings).await;
    for queue in ["a.dlq", "b.dlq", "c.dlq"] {
        rabbit.declare_classic(queue).await;
        rabbit.publish(queue, "parked").await;
    }
    let builder =
        ["a", "b", "c"].map(Queue::classic).into_iter().fold(builder(&broker), |b, q| b.queue(q));
    let container = builder.handler(async || ()).start().await.unwrap();
    let parked = || container.health().queues.iter().map(|it| it.parked).collect::<Vec<_>>();
    eventually("all are counted", || async { parked() == [Some(1); 3] }).await;

    let set = |state| {
        format!(
            "rabbit_amqqueue:update(amqqueue:get_name(Q), fun(Old) -> amqqueue:set_state(Old, {state}) end)"
        )
    };
    on_queue(&rabbit, "a.dlq", &set("crashed")).await;
    on_queue(&rabbit, "b.dlq", "sys:suspend(amqqueue:get_pid(Q))").await;
    rabbit.publish("c.dlq", "parked").await;
    eventually("the last has changed", || async { parked()[2] != Some(1) }).await;
    let seen = parked();

    on_queue(&rabbit, "a.dlq", &set("live")).await;
    on_queue(&rabbit, "b.dlq", "sys:resume(amqqueue:get_pid(Q))").await;
    assert_eq!(seen, [None, None, Some(2)]);
}
