//! Each seat that is taken has a replica that serves its share, and every replica sees it.

use harness::{Fields, PATIENCE, Permissions, eventually, json};
use rabbit_listener::{BrokerSettings, ContainerGroup};

use super::rig::{Replica, Rig};
use crate::support::{builder, connect, ms};

#[tokio::test]
async fn a_replica_that_leaves_tells_one_that_it_has_not_seen_yet() {
    let rig = Rig::new(2).await;
    let old = rig.replica(0, ms(0)).await;
    let _new = rig.replica(1, ms(0)).await;

    old.container.pause().await;

    eventually("it has told the newcomer", || async {
        let mut since = old.proxy.frames().into_iter().skip_while(|it| it.method != "queue.delete");
        since.any(|frame| {
            matches!(frame.fields, Fields::Publish { routing_key, .. } if routing_key.ends_with(".seat.1"))
        })
    })
    .await;
}

#[tokio::test]
async fn a_resume_resolves_when_the_replica_has_subscribed_to_its_share() {
    let rig = Rig::new(2).await;
    let replica = rig.replica(0, ms(0)).await;
    replica.container.pause().await;
    eventually("it has left", || async { !rig.rabbit.exists("accounts.billing.seat.0").await })
        .await;

    replica.container.resume().await;

    assert!(replica.container.health().queues.iter().all(|queue| queue.workers == 1));
}

#[tokio::test]
async fn a_replica_whose_other_container_waits_to_start_takes_no_share() {
    let rig = Rig::new(2).await;
    let old = rig.replica(0, ms(0)).await;
    let proxy = rig.rabbit.proxy();
    let mut settings = BrokerSettings::from(proxy.url());
    settings.startup_wait = PATIENCE;
    let broker = connect(settings).await;
    let starting = ContainerGroup::start([
        rig.journal.listen(builder(&broker).partitions(rig.group()), 1, ms(0)),
        builder(&broker).queue("missing").handler(async || {}),
    ]);
    let meanwhile = async {
        eventually("it is ready", || async { !proxy.received("basic.consume-ok").is_empty() })
            .await;
        old.proxy.clear_frames();
        let asked = || old.proxy.received("basic.return").len();
        eventually("the roll has been called twice", || async { asked() >= 8 }).await;
        assert_eq!(old.serving().len(), 2);
        rig.rabbit.declare_classic("missing").await;
    };

    let container = tokio::join!(starting, meanwhile).0.unwrap().containers()[0].clone();

    rig.until_balanced(&[(0, &old), (1, &Replica { container, proxy })]).await;
}

#[tokio::test]
async fn a_seat_that_the_broker_grants_too_late_is_not_left_empty() {
    let rig = Rig::new(2).await;
    let proxy = rig.rabbit.proxy();
    let mut settings = BrokerSettings::from(proxy.url());
    settings.timeout = ms(3000);
    let replica = builder(&connect(settings).await).partitions(rig.group());
    let container = rig.journal.listen(replica, 0, ms(0)).start().await.unwrap();
    container.pause().await;
    eventually("it has left", || async { !rig.rabbit.exists("accounts.billing.seat.0").await })
        .await;

    proxy.stall_before_receiving("queue.declare-ok");
    container.resume().await;
    proxy.resume();

    let subscribed = || container.health().queues.iter().all(|queue| queue.workers == 1);
    eventually("it has both partitions", || async { subscribed() }).await;
    let queues = rig.rabbit.list_queues().await;
    assert_eq!(queues.iter().filter(|queue| queue.exclusive).count(), 1);
}

#[tokio::test]
async fn replicas_see_each_other_past_unreachable_and_vacant_seats() {
    let rig = Rig::new(4).await;
    let seat = |number: usize| format!("accounts.billing.seat.{number}");
    // Like those of a node that is down, they refuse each probe and cannot be taken.
    for number in 0..10 {
        let refusing = json!({ "x-max-length": 0, "x-overflow": "reject-publish" });
        rig.rabbit.declare(&seat(number), refusing).await;
    }
    let far = rig.replica(0, ms(0)).await;
    for number in 2..10 {
        rig.rabbit.delete_queue(&seat(number)).await;
    }

    let near = rig.replica(1, ms(0)).await;

    rig.until_balanced(&[(0, &far), (1, &near)]).await;
}

#[tokio::test]
async fn a_replica_whose_own_seat_refuses_probes_keeps_serving_and_says_so() {
    let rig = Rig::new(2).await;
    let replica = rig.replica(0, ms(0)).await;

    let refusing = json!({ "max-length": 0, "overflow": "reject-publish" });
    rig.rabbit.set_policy("full", r"\.seat\.", refusing).await;

    eventually("it says so", || async {
        let trouble = replica.container.health().queues.remove(0).last_error;
        trouble.is_some_and(|it| it.error.contains("not being balanced"))
    })
    .await;
    rig.until_balanced(&[(0, &replica)]).await;
}

#[tokio::test]
async fn another_replica_stands_in_while_a_seated_one_cannot_subscribe() {
    let rig = Rig::new(2).await;
    let healthy = rig.replica(0, ms(0)).await;
    let (user, proxy) =
        (rig.rabbit.add_user("own", "secret", Permissions::ALL).await, rig.rabbit.proxy());
    let replica = builder(&connect(proxy.reroute(&user.url)).await).partitions(rig.group());
    let container = rig.journal.listen(replica, 1, ms(0)).start().await.unwrap();
    eventually("it has moved", || async { healthy.container.health().queues[1].workers == 0 })
        .await;

    let only_seats = Permissions { read: "^accounts$|seat", ..Permissions::ALL };
    rig.rabbit.set_permissions("own", only_seats).await;
    proxy.cut();
    eventually("it fails", || async { !container.health().is_ready() }).await;

    rig.until_balanced(&[(0, &healthy)]).await;
    rig.rabbit.set_permissions("own", Permissions::ALL).await;
    rig.until_balanced(&[(0, &healthy), (1, &Replica { container, proxy })]).await;
}

#[tokio::test]
async fn a_broker_that_is_slow_to_answer_the_roll_gets_no_more_subscriptions() {
    let rig = Rig::new(4).await;
    let all = [rig.replica(0, ms(0)).await, rig.replica(1, ms(0)).await];
    rig.until_balanced(&[(0, &all[0]), (1, &all[1])]).await;
    let queues = || all[0].container.health().queues;

    all[0].proxy.drop_confirms(true);

    let complains = || queues().iter().any(|queue| queue.last_error.is_some());
    eventually("it has given up on several roll calls", || async { complains() }).await;
    assert_eq!(queues().iter().map(|queue| queue.wanted_workers).sum::<usize>(), 2);
}
