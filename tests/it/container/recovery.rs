//! Consumption comes back after each kind of fault.

use std::time::Duration;

use harness::{Permissions, Rabbit, eventually, lapin::BasicProperties, throughout};
use rabbit_listener::{
    Binding, Broker, BrokerSettings, Destination, ErrorKind, Exchange, Message, Queue, QueueState,
};

use super::script::*;
use crate::support::{connect, ms, setup, until_state};

#[tokio::test]
async fn a_lost_connection_comes_back_with_what_was_declared() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let builder = script.on(&broker, Queue::quorum("q")).declare(Binding::queue("q", "x").key("k"));
    let container = builder.declare(Exchange::direct("x")).start().await.unwrap();
    proxy.refuse_new();
    proxy.cut();
    until_state(&container, QueueState::Recovering).await;
    rabbit.delete_queue("q").await;
    rabbit.delete_exchange("x").await;

    proxy.accept_new();
    until_state(&container, QueueState::Consuming).await;
    rabbit.publish_with("x", "k", "routed", BasicProperties::default()).await;
    script.until_handled("routed").await;
}

#[tokio::test]
async fn a_connection_that_an_operator_closes_comes_back() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let _container = script.start(&broker, Queue::classic("q")).await;
    let mut events = broker.events();
    rabbit.close_connections().await;
    assert_mentions(until_recovered(&mut events).await, "closed by a test");
    script.expect_flow(&rabbit, "q").await;
}

#[tokio::test]
async fn a_channel_that_the_broker_closes_comes_back_on_the_same_connection() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let _container = script.start(&broker, Queue::classic("q")).await;
    let mut events = broker.events();
    // The broker takes this for an ack from the client, and closes the channel as a timeout does.
    let stray_ack = format!(
        r#"[rabbit_channel_common:do(Channel, {{'basic.ack', 999, false}})
            || Channel <- rabbit_channel:list(),
               [{{vhost, <<"{}">>}}, {{consumer_count, 1}}]
                   <- [catch rabbit_channel:info(Channel, [vhost, consumer_count])]]"#,
        rabbit.vhost()
    );
    rabbit.node().eval(&stray_ack).await;

    assert_mentions(until_recovered(&mut events).await, "unknown delivery tag");
    script.expect_flow(&rabbit, "q").await;
    assert_eq!(proxy.total_connections(), 2);
}

#[tokio::test]
async fn a_deleted_queue_of_its_own_is_declared_again() {
    for queue in [Queue::classic("q"), Queue::quorum("q")] {
        let ((rabbit, broker), script) = (setup().await, Script::new());
        let _container = script.start(&broker, queue).await;
        let mut events = broker.events();
        rabbit.delete_queue("q").await;
        assert_mentions(until_recovered(&mut events).await, "cancelled");
        script.expect_flow(&rabbit, "q").await;
    }
}

#[tokio::test]
async fn a_deleted_queue_of_someone_elses_is_awaited_while_the_other_flows() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    rabbit.declare_classic("theirs").await;
    let builder = script.on(&broker, "theirs").queue(Queue::classic("ours"));
    let container = builder.start().await.unwrap();
    rabbit.delete_queue("theirs").await;
    until_state(&container, QueueState::Recovering).await;

    script.expect_flow(&rabbit, "ours").await;
    let ours = container.health().queues.remove(1);
    assert!(ours.state == QueueState::Consuming && ours.last_error.is_none(), "{ours:?}");
    assert!(!rabbit.exists("theirs").await);

    rabbit.declare_classic("theirs").await;
    script.expect_flow(&rabbit, "theirs").await;
}

#[tokio::test]
async fn a_queue_that_comes_back_with_other_arguments_is_reported_until_it_is_repaired() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let container = script.start(&broker, Queue::classic("q").max_length(9)).await;
    proxy.refuse_new();
    proxy.cut();
    rabbit.delete_queue("q").await;
    rabbit.declare_classic("q").await;
    proxy.accept_new();
    until_trouble(&container, "x-max-length").await;

    rabbit.delete_queue("q").await;
    until_state(&container, QueueState::Consuming).await;
    script.expect_flow(&rabbit, "q").await;
}

#[tokio::test]
async fn a_temporary_queue_comes_back_with_its_binding_and_goes_at_the_stop() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let container = script.start(&broker, Queue::temporary().subscribe("news.*")).await;
    let mut events = broker.events();
    proxy.cut();
    until_recovered(&mut events).await;

    broker.publisher().send(Destination::topic("news.today"), Message::text("hi")).await.unwrap();
    script.until_handled("hi").await;
    container.stop().await;
    eventually("no queue is left", || async { rabbit.list_queues().await.is_empty() }).await;
}

#[tokio::test]
async fn a_second_outage_at_any_step_of_the_recovery_is_survived() {
    let steps = [
        "connection.open",
        "channel.open",
        "exchange.declare",
        "queue.declare",
        "queue.bind",
        "basic.qos",
        "basic.consume",
    ];
    let outage_at = async |step| {
        let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
        let builder = script.on(&broker, Queue::classic("q").bind("x", "k"));
        let _container = builder.declare(Exchange::direct("x")).start().await.unwrap();
        let second_outage = proxy.cut_before(step);
        proxy.cut();
        second_outage.fired().await;
        script.expect_flow(&rabbit, "q").await;
        until_consumers(&rabbit, "q", 1).await;
    };
    futures::future::join_all(steps.map(outage_at)).await;
}

#[tokio::test]
async fn a_step_of_the_recovery_that_gets_no_answer_has_a_deadline() {
    let (rabbit, proxy, broker) = proxied_with(|settings| settings.timeout = ms(3000)).await;
    let script = Script::new();
    let _container = script.start(&broker, Queue::classic("q")).await;
    let unanswered = proxy.stall_before("basic.consume");
    proxy.cut();
    unanswered.fired().await;
    harness::within(PROMPT, script.expect_flow(&rabbit, "q")).await;
}

#[tokio::test]
async fn a_half_open_socket_is_noticed_and_the_next_address_is_used() {
    let (rabbit, script) = (Rabbit::shared().await, Script::new());
    let (first, second) = (rabbit.proxy(), rabbit.proxy());
    let mut settings = BrokerSettings::from(format!("{},{}", first.url(), second.url()));
    (settings.shuffle, settings.heartbeat) = (false, Duration::from_secs(2));
    let broker = connect(settings).await;
    let _container = script.start(&broker, Queue::classic("q")).await;
    assert_eq!(first.sent("basic.consume").len(), 1);

    let mut events = broker.events();
    first.silence_new();
    first.stall();
    harness::within(PROMPT, until_recovered(&mut events)).await;
    assert_eq!(second.sent("basic.consume").len(), 1);
    script.expect_flow(&rabbit, "q").await;
}

#[tokio::test]
async fn a_broker_that_accepts_and_stays_silent_is_dialled_again() {
    let (rabbit, script) = (Rabbit::shared().await, Script::new());
    let proxy = rabbit.proxy();
    let mut settings = BrokerSettings::from(proxy.url());
    (settings.connect_timeout, settings.startup_wait) = (ms(2000), harness::PATIENCE);
    let broker = Broker::connect(settings).await.unwrap();
    let _container = script.start(&broker, Queue::classic("q")).await;
    let before = proxy.total_connections();
    proxy.silence_new();
    proxy.cut();
    eventually("it dials", || async { proxy.total_connections() > before }).await;
    proxy.accept_new();
    script.expect_flow(&rabbit, "q").await;
}

#[tokio::test]
async fn heartbeats_are_on_by_default() {
    let (rabbit, broker) = setup().await;
    let _container = Script::new().start(&broker, Queue::classic("q")).await;
    let connections = rabbit.list_connections().await;
    assert_eq!(connections.iter().map(|info| info.heartbeat).collect::<Vec<_>>(), [15, 15]);
}

#[tokio::test]
async fn a_login_that_is_refused_after_the_start_is_retried_and_reported() {
    let (rabbit, script) = (Rabbit::shared().await, Script::new());
    let broker = connect(rabbit.add_user("app", "pw", Permissions::ALL).await.url).await;
    let container = script.start(&broker, Queue::classic("q")).await;
    let mut events = broker.events();
    rabbit.delete_user("app").await;
    next_event(&mut events, |event| match event {
        rabbit_listener::Event::ConsumerFailed { error, .. } => {
            (error.kind() == ErrorKind::AccessRefused).then_some(())
        }
        _ => None,
    })
    .await;
    assert!(!container.health().is_ready() && container.health().is_live());

    rabbit.add_user("app", "pw", Permissions::ALL).await;
    script.expect_flow(&rabbit, "q").await;
}

#[tokio::test]
async fn the_buffer_of_a_lost_channel_never_reaches_the_listener() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["hold", "a", "b"]).await;
    let container = script.on(&broker, "q").prefetch(10).start().await.unwrap();
    eventually("all are buffered", || async { proxy.received("basic.deliver").len() == 3 }).await;
    script.calls.at_least(1).await;
    proxy.cut();
    until_state(&container, QueueState::Recovering).await;
    script.release();

    assert_eq!(script.handled.at_least(4).await, ["hold", "hold", "a", "b"]);
    assert!(script.calls.all()[1..].iter().all(|call| call.redelivered));
}

#[tokio::test]
async fn a_worker_with_no_free_slot_subscribes_only_when_its_old_call_is_aborted() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["hold"]).await;
    let _container = script.on(&broker, "q").stop_timeout(ms(1000)).start().await.unwrap();
    script.calls.at_least(1).await;
    let lost = std::time::Instant::now();
    proxy.cut();

    script.calls.at_least(2).await;
    assert!(proxy.sent("basic.consume")[1].at - lost >= ms(1000));
    script.release();
    script.expect_flow(&rabbit, "q").await;
    assert_eq!(script.handled.len(), 2, "the first call was aborted");
}

#[tokio::test]
async fn a_pool_shares_its_attempts_to_reconnect() {
    let (_rabbit, proxy, broker) = proxied().await;
    let builder = Script::new().on(&broker, Queue::classic("q")).consumers(20);
    let _container = builder.start().await.unwrap();
    let lost = std::time::Instant::now();
    proxy.refuse_new();
    proxy.cut();
    throughout(ms(700), "it dials at most ten times a second", || async {
        proxy.total_connections() as u128 <= 4 + lost.elapsed().as_millis() / 100
    })
    .await;
}

#[tokio::test]
async fn every_consumer_and_no_more_comes_back_after_a_restart_and_a_kill() {
    let (rabbit, script) = (Rabbit::exclusive().await, Script::new());
    let broker = connect(rabbit.url()).await;
    let (queues, mut containers) = (numbered("queue", 0..5), Vec::new());
    for (index, name) in queues.iter().enumerate() {
        let queue = if index < 2 { Queue::quorum(name) } else { Queue::classic(name) };
        containers.push(script.on(&broker, queue).consumers(2).start().await.unwrap());
    }
    for clean in [true, false] {
        if clean {
            rabbit.stop().await
        } else {
            rabbit.kill().await
        }
        for container in &containers {
            until_state(container, QueueState::Recovering).await;
        }
        rabbit.start().await;
        for (container, queue) in containers.iter().zip(&queues) {
            assert_eq!(until_state(container, QueueState::Consuming).await.workers, 2);
            script.expect_flow(&rabbit, queue).await;
        }
        eventually("there are ten consumers on ten channels", || async {
            // If an ack died with the broker, that queue has opened a channel to send its marks on.
            let channels = rabbit.list_channels().await;
            let sending = channels.iter().filter(|channel| channel.confirms).count();
            rabbit.list_consumers().await.len() == 10
                && channels.len() - sending == 10
                && sending <= queues.len()
        })
        .await;
    }
}
