//! What cannot keep order is refused, with the reason.

use harness::{Permissions, eventually, json};
use rabbit_listener::{
    AckMode, ContainerBuilder, Error, ErrorKind, Message, Partitioned, Partitions, RetryPolicy,
};

use super::rig::Rig;
use crate::support::{builder, connect, ms, setup};

async fn refusal(builder: ContainerBuilder) -> Error {
    builder.handler(async || {}).start().await.unwrap_err()
}

#[track_caller]
fn assert_says(error: impl ToString, text: &str) {
    assert!(error.to_string().contains(text), "{}", error.to_string());
}

/// This is the one test here that also passes on RabbitMQ 3.13.
#[tokio::test]
async fn only_a_broker_before_4_0_is_refused() {
    let (rabbit, broker) = setup().await;
    let group = Partitioned::new("accounts", 2).group("billing");
    let declared = broker.declare(group.clone()).await;
    let started = builder(&broker).partitions(group).handler(async || {}).start().await.map(drop);

    let old = rabbit.version().await.0 < 4;
    for outcome in [declared, started] {
        let reason = outcome.err().map(|error| error.to_string());
        assert_eq!(reason.map(|it| it.contains("RabbitMQ 4.0 or later")), old.then_some(true));
    }
    assert_eq!(rabbit.list_queues().await.is_empty(), old);
}

#[tokio::test]
async fn a_sender_or_a_receiver_with_another_count_is_told_both() {
    let (rig, other) = (Rig::new(4).await, Partitioned::new("accounts", 6));
    let _replica = rig.replica(0, ms(0)).await;
    let both = r#""accounts" has 4 partitions on the broker, but 6 here"#;

    for group in ["billing", "audit"] {
        let error = refusal(builder(&rig.broker).partitions(other.group(group))).await;
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_says(error, both);
    }
    let messages = (0..30).map(|key| Message::text("0").with_key(key.to_string()));
    for sent in rig.broker.publisher().send_all(other.destination(), messages).await {
        assert_eq!(sent.as_ref().unwrap_err().kind(), ErrorKind::Unroutable);
        assert_says(sent.unwrap_err(), both);
    }
    assert!(!rig.rabbit.exists("accounts.billing.5").await);
}

#[tokio::test]
async fn a_classic_queue_or_one_with_competing_consumers_is_refused() {
    let (rabbit, broker) = setup().await;
    rabbit.declare("classic", json!({"x-single-active-consumer": true})).await;
    rabbit.declare_quorum("competing").await;
    let limited = Permissions { configure: r"^g\.", ..Permissions::ALL };
    let limited = connect(rabbit.add_user("limited", "secret", limited).await.url).await;

    for broker in [&broker, &limited] {
        for (queue, reason) in [("classic", "a quorum queue"), ("competing", "a single active")] {
            let partitions = Partitions::existing("g", [queue]);
            assert_says(refusal(builder(broker).partitions(partitions)).await, reason);
        }
    }
}

#[tokio::test]
async fn settings_that_would_break_the_order_are_refused() {
    let rig = Rig::new(2).await;
    let with = || builder(&rig.broker).partitions(rig.group());
    let counting = |count| builder(&rig.broker).partitions(Partitioned::new("a", count).group("b"));
    for (builder, reason) in [
        (with().consumers(2), "`consumers`"),
        (with().retry(RetryPolicy::default().delayed([ms(1000)])), "`retry.delayed`"),
        (with().expedite(true), "`expedite`"),
        (with().exclusive(true), "`exclusive`"),
        (with().consumer_priority(1), "`consumer_priority`"),
        (with().finish_buffered(true), "`finish_buffered`"),
        (with().ack_mode(AckMode::OnReceipt), "`ack_mode`"),
        (with().in_flight(0), "`in_flight`"),
        (with().prefetch(0), "`prefetch`"),
        (with().queue("q"), "nothing else"),
        (with().partitions(rig.group()), "nothing else"),
        (builder(&rig.broker).partitions(rig.accounts.group("")), "is empty"),
        (counting(0), "1 to 512 partitions"),
        (counting(513), "1 to 512 partitions"),
    ] {
        assert_says(refusal(builder).await, reason);
    }
    let nowhere = Partitioned::new("a", 0).destination();
    let sent = rig.broker.publisher().send(nowhere, Message::default()).await;
    assert_says(sent.unwrap_err(), "1 to 512 partitions");

    let container = rig.replica(0, ms(0)).await.container;
    assert!(container.set_consumers(2).is_err() && container.add_queue("q").await.is_err());
    assert!(container.remove_queue("accounts.billing.0").await.is_err());
}

#[tokio::test]
async fn a_user_who_cannot_find_the_other_replicas_is_told_what_to_allow() {
    let rig = Rig::new(2).await;
    let permissions = Permissions { write: "^accounts", ..Permissions::ALL };
    let broker = connect(rig.rabbit.add_user("own", "secret", permissions).await.url).await;
    let rejecting = RetryPolicy::default().then(rabbit_listener::Exhausted::Reject);

    let error = refusal(builder(&broker).partitions(rig.group()).retry(rejecting)).await;

    assert_says(error, "amq.default");
}

#[tokio::test]
async fn a_start_that_waits_for_a_permission_leaves_no_seat_behind_and_a_lost_one_shows() {
    let rig = Rig::new(2).await;
    let no_seats = Permissions { read: r"^accounts(\.billing\.\d+)?$", ..Permissions::ALL };
    let (user, proxy) = (rig.rabbit.add_user("own", "secret", no_seats).await, rig.rabbit.proxy());
    let mut settings = rabbit_listener::BrokerSettings::from(proxy.reroute(&user.url));
    settings.startup_wait = harness::PATIENCE;
    let starting = builder(&connect(settings).await).partitions(rig.group()).handler(async || {});
    let allow = async {
        eventually("it has tried", || async { proxy.sent("queue.delete").len() > 1 }).await;
        rig.rabbit.set_permissions("own", Permissions::ALL).await;
    };
    let container = tokio::join!(starting.start(), allow).0.unwrap();
    let queues = rig.rabbit.list_queues().await;
    assert_eq!(queues.iter().filter(|queue| queue.exclusive).count(), 1);

    rig.rabbit.set_permissions("own", Permissions { write: "^accounts", ..Permissions::ALL }).await;
    proxy.cut();

    eventually("health has the cause", || async {
        let trouble = container.health().queues.remove(0).last_error;
        trouble.is_some_and(|it| {
            it.error.contains("not being balanced") && it.error.contains("amq.default")
        })
    })
    .await;
}
