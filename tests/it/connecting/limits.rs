//! The limits that a broker's operator can set.

use futures::future::join_all;
use harness::{NodeConfig, Permissions, Proxy, Rabbit, eventually, eventually_within, throughout};
use rabbit_listener::{Broker, Destination, ErrorKind, Message, Queue, QueueState};

use crate::{
    container::script::{Script, assert_mentions, fill, numbered, stop_promptly, until_trouble},
    support::{connect, ms, setup, until_state},
    topology::assert_fails,
};

/// A broker handle behind a proxy, for a user who may have so many channels.
async fn with_channels(rabbit: &Rabbit, channels: i32) -> (Proxy, Broker) {
    let user = rabbit.add_user("limited", "secret", Permissions::ALL).await;
    rabbit.limit_user("limited", "max-channels", channels).await;
    let proxy = Proxy::start(&user.url);
    let broker = connect(proxy.url()).await;
    (proxy, broker)
}

/// Each new subscription would show that a connection was lost.
async fn assert_no_worker_is_lost(proxy: &Proxy) {
    let subscriptions = proxy.received("basic.consume-ok").len();
    let same = || async { proxy.received("basic.consume-ok").len() == subscriptions };
    throughout(ms(4000), "the workers keep their subscriptions", same).await;
}

#[tokio::test]
async fn the_limits_of_a_node_cost_one_connection_or_a_start_and_are_named() {
    let config = NodeConfig::new().set("consumer_max_per_channel", 1);
    let rabbit = Rabbit::private(config.set("channel_max_per_node", 20)).await;
    let proxy = rabbit.proxy();
    let broker = connect(proxy.url()).await;
    for queue in [Queue::classic("classic"), Queue::quorum("quorum")] {
        let (script, bodies) = (Script::new(), numbered("n", 0..500));
        fill(&rabbit, &broker, queue.clone(), &bodies).await;
        let connections = proxy.total_connections();
        let container = script.start(&broker, queue.clone()).await;
        script.until_handled("n 499").await;
        until_trouble(&container, "raise consumer_max_per_channel").await;
        assert!(container.health().is_ready());
        assert!(stop_promptly(&container).await.is_clean());

        let mut handled = script.handled.all();
        handled.dedup();
        assert_eq!((handled, rabbit.ready(queue.name()).await), (bodies, 0));
        // Its own, one in place of that, and one for the marks of what came again.
        assert!(proxy.total_connections() <= connections + 3);
    }
    let crowd = Script::new().on(&broker, "classic").consumers(60).start().await;
    assert_fails(crowd, ErrorKind::Refused, "raise channel_max_per_node");
}

#[tokio::test]
async fn workers_beyond_a_users_channels_wait_without_harming_the_others() {
    let (rabbit, script) = (Rabbit::shared().await, Script::new());
    let (proxy, broker) = with_channels(&rabbit, 4).await;
    let container = script.on(&broker, Queue::classic("q")).prefetch(5).start().await.unwrap();
    let workers = || container.health().queues[0].workers;

    container.set_consumers(8).unwrap();
    until_trouble(&container, "raise the user's max-channels").await;
    eventually_within(ms(90_000), "the limit is filled", || async { workers() == 4 }).await;
    assert_no_worker_is_lost(&proxy).await;
    script.expect_flow(&rabbit, "q").await;
    assert!(!container.health().is_ready());

    rabbit.limit_user("limited", "max-channels", -1).await;
    eventually_within(ms(90_000), "all have a channel", || async { workers() == 8 }).await;
    until_state(&container, QueueState::Consuming).await;
}

#[tokio::test]
async fn a_limit_on_channels_that_no_spare_connection_can_check_says_so_and_expires() {
    let (rabbit, script) = (Rabbit::shared().await, Script::new());
    let (_proxy, broker) = with_channels(&rabbit, 4).await;
    let container = script.on(&broker, Queue::classic("q")).prefetch(5).start().await.unwrap();
    let health = || container.health().queues.remove(0);
    container.set_consumers(8).unwrap();
    until_trouble(&container, "raise the user's max-channels").await;
    eventually_within(ms(90_000), "the limit is filled", || async { health().workers == 4 }).await;

    rabbit.limit_user("limited", "max-connections", 0).await;
    let named = || async { health().last_error.unwrap().error.contains("max-connections") };
    eventually_within(ms(90_000), "the limit on connections is named", named).await;
    rabbit.limit_user("limited", "max-channels", -1).await;
    eventually_within(ms(120_000), "all have a channel", || async { health().workers == 8 }).await;
}

#[tokio::test]
async fn calls_take_turns_once_a_limit_on_channels_is_known() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("q").await;
    let (_proxy, broker) = with_channels(&rabbit, 3).await;
    let burst = || join_all((0..30).map(|_| broker.queue_info("q")));
    let refused = burst().await.into_iter().find(Result::is_err).unwrap();
    assert_fails(refused, ErrorKind::Refused, "max-channels");
    eventually("a whole burst passes", || async { burst().await.iter().all(Result::is_ok) }).await;
}

#[tokio::test]
async fn a_publisher_that_gets_no_channel_names_the_limit_and_goes_on_when_it_is_lifted() {
    let rabbit = Rabbit::shared().await;
    let (proxy, broker) = with_channels(&rabbit, 0).await;
    let publisher = broker.publisher().with_destination(Destination::topic("t"));
    let sent = publisher.clone().with_timeout(ms(3500)).send(None, Message::text("")).await;
    assert_fails(sent.map_err(Into::into), ErrorKind::NotSent, "raise the user's max-channels");
    assert!(proxy.total_connections() <= 4, "{}", proxy.total_connections());

    rabbit.limit_user("limited", "max-channels", -1).await;
    publisher.send(None, Message::text("")).await.unwrap();
}

#[tokio::test]
async fn a_limit_on_connections_is_named_and_rarely_tried() {
    let rabbit = Rabbit::shared().await;
    let user = rabbit.add_user("limited", "secret", Permissions::ALL).await;
    rabbit.limit_user("limited", "max-connections", 0).await;
    assert_fails(Broker::connect(&user.url).await, ErrorKind::Refused, "user's max-connections");

    let proxy = rabbit.proxy();
    let broker = connect(proxy.url()).await;
    let container = Script::new().on(&broker, Queue::classic("q")).consumers(20);
    let container = container.start().await.unwrap();
    rabbit.limit_vhost("max-connections", 0).await;
    proxy.cut();
    until_trouble(&container, "virtual host's limit of connections").await;
    throughout(ms(2000), "it holds back", || async { proxy.total_connections() <= 4 }).await;
    rabbit.limit_vhost("max-connections", -1).await;
    until_state(&container, QueueState::Consuming).await;
}

#[tokio::test]
async fn a_limit_on_queues_fails_a_start_or_stalls_parking_and_is_named() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let container = script.start(&broker, Queue::classic("q")).await;
    rabbit.limit_vhost("max-queues", 1).await;
    let another = script.on(&broker, Queue::quorum("another")).start().await;
    assert_fails(another, ErrorKind::Refused, "raise its max-queues");

    rabbit.publish("q", "permanent").await;
    until_trouble(&container, "raise its max-queues").await;
    rabbit.limit_vhost("max-queues", -1).await;
    eventually("it is parked", || async { rabbit.exists("q.dlq").await }).await;
    rabbit.receive("q.dlq").await;
    assert_eq!(script.calls.len(), 1);
}

#[tokio::test]
async fn a_worker_with_no_channel_to_spare_says_that_it_cannot_mark() {
    let (rabbit, script) = (Rabbit::shared().await, Script::new());
    rabbit.declare_classic("q").await;
    rabbit.publish("q", "returned").await;
    rabbit.return_messages("q", 1, 1).await;
    let broker = connect(format!("{}?channel_max=1", rabbit.url())).await;
    let container = script.start(&broker, Queue::classic("q")).await;
    script.until_handled("returned").await;
    assert_mentions(until_trouble(&container, "channel_max").await.error, "crashes the process");
}

#[tokio::test]
async fn a_user_who_is_held_to_some_names_can_have_a_temporary_queue_and_is_told_how() {
    let (rabbit, script) = (Rabbit::shared().await, Script::new());
    let names = Permissions { configure: r"^app\.", write: r"^app\.", read: r"^app\." };
    let broker = connect(rabbit.add_user("app", "secret", names).await.url).await;
    let unprefixed = script.on(&broker, Queue::temporary()).start().await;
    assert_fails(unprefixed, ErrorKind::AccessRefused, "Queue::temporary_with_prefix");
    let foreign = broker.declare(Queue::quorum("other")).await;
    assert_fails(foreign, ErrorKind::AccessRefused, "matches their patterns");

    let queue = Queue::temporary_with_prefix("app.");
    let _container = script.start(&broker, queue.clone()).await;
    script.expect_flow(&rabbit, queue.name()).await;
}
