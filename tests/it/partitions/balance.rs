//! Replicas share the partitions evenly, with no setting.

use futures::future::join_all;
use harness::{Rabbit, eventually, throughout};
use rabbit_listener::{Broker, Error, ListenerContainer, Message, Partitioned, QueueState};

use super::rig::{Journal, Replica, Rig};
use crate::support::{builder, connect, ms, setup};

#[tokio::test]
async fn the_fixed_names_compile_and_work() {
    async fn apply() {}
    async fn example(broker: Broker) -> Result<ListenerContainer, Error> {
        let accounts = Partitioned::new("accounts", 12);
        let container = ListenerContainer::builder(&broker)
            .partitions(accounts.group("billing"))
            .in_flight(16)
            .handler(apply)
            .start()
            .await?;
        let message = Message::text("…").with_key("customer-7");
        broker.publisher().send(accounts.destination(), message).await?;
        Ok(container)
    }
    let (rabbit, broker) = setup().await;
    let container = example(broker).await.unwrap();

    let health = container.health();
    assert!(health.is_ready() && health.name == "accounts.billing" && health.queues.len() == 12);
    let connections = rabbit.list_connections().await;
    assert_eq!(connections.iter().filter(|it| it.name.contains("listener/")).count(), 1);
    container.stop().await;
}

#[tokio::test]
async fn shares_stay_even_through_joins_a_stop_a_pause_and_a_death() {
    let (rig, mut all) = (Rig::new(8).await, Vec::new());
    for name in 0..4 {
        all.push(rig.replica(name, ms(0)).await);
        rig.until_balanced(&all.iter().enumerate().collect::<Vec<_>>()).await;
    }
    let those = |names: &[usize]| Vec::from_iter(names.iter().map(|&name| (name, &all[name])));

    all[0].container.stop().await;
    rig.until_balanced(&those(&[1, 2, 3])).await;
    all[1].container.pause().await;
    rig.until_balanced(&those(&[2, 3])).await;
    all[1].container.resume().await;
    rig.until_balanced(&those(&[1, 2, 3])).await;
    assert_eq!(rig.until_handled().await, 0);

    all[3].cut_off();
    rig.until_balanced(&those(&[1, 2])).await;
    all[3].proxy.accept_new();
    rig.until_balanced(&those(&[1, 2, 3])).await;
}

#[tokio::test]
async fn replicas_that_start_at_once_get_a_share_each_and_the_spare_ones_stand_by() {
    let rig = Rig::new(4).await;
    let all = join_all((0..6).map(|name| rig.replica(name, ms(0)))).await;

    rig.until_balanced(&all.iter().enumerate().collect::<Vec<_>>()).await;

    let spare = all.iter().filter(|it| it.partitions(QueueState::StandingBy).len() == 4);
    assert_eq!(spare.filter(|it| it.container.health().is_ready()).count(), 2);
}

#[tokio::test]
async fn a_join_moves_only_the_newcomers_share_and_restarts_no_other_worker() {
    let rig = Rig::new(12).await;
    let old = [rig.replica(0, ms(0)).await, rig.replica(1, ms(0)).await];
    rig.until_balanced(&[(0, &old[0]), (1, &old[1])]).await;
    let before = [0, 1].map(|name| rig.journal.served(name));
    old.iter().for_each(|replica| replica.proxy.clear_frames());

    let new = rig.replica(2, ms(0)).await;
    rig.until_balanced(&[(0, &old[0]), (1, &old[1]), (2, &new)]).await;

    for (name, replica) in old.iter().enumerate() {
        assert!(rig.journal.served(name).is_subset(&before[name]));
        // Each new worker binds its queue.
        assert_eq!(replica.proxy.sent("queue.bind").len(), 0);
    }
}

#[tokio::test]
async fn a_settled_group_draws_no_error_from_the_broker() {
    let rig = Rig::new(4).await;
    let all = [rig.replica(0, ms(0)).await, rig.replica(1, ms(0)).await];
    // Each asks once about the parking queue, which does not exist.
    let has_counted = |replica: &Replica| replica.container.health().queues[0].parked.is_some();
    eventually("they have counted", || async { all.iter().all(has_counted) }).await;
    all.iter().for_each(|replica| replica.proxy.clear_frames());

    for replica in &all {
        let asked = || replica.proxy.received("basic.return").len();
        eventually("it has called the roll twice", || async { asked() >= 8 }).await;
        assert_eq!(replica.proxy.received("channel.close").len(), 0);
    }
}

#[tokio::test]
async fn each_group_gets_every_message() {
    let (rig, audit) = (Rig::new(3).await, Journal::default());
    rig.broker.declare(rig.accounts.group("audit")).await.unwrap();
    let _billing = rig.replica(0, ms(0)).await;
    rig.send(30, 2).await;
    rig.until_handled().await;

    let late = builder(&rig.broker).partitions(rig.accounts.group("audit"));
    let _late = audit.listen(late, 0, ms(0)).start().await.unwrap();

    assert_eq!(Rig { journal: audit, ..rig }.until_handled().await, 0);
}

#[tokio::test]
async fn in_flight_is_one_limit_for_all_partitions_and_each_gets_its_turn() {
    for in_flight in [1, 5] {
        let rig = Rig::new(8).await;
        rig.broker.declare(rig.group()).await.unwrap();
        rig.send(100, 60).await;

        let replica = rig.start(|it| rig.journal.listen(it.in_flight(in_flight), 0, ms(20))).await;

        eventually("all have had a call", || async { rig.journal.served(0).len() == 8 }).await;
        let most = || rig.journal.read(|book| book.most_at_once);
        throughout(ms(500), "the limit holds", || async { most() == in_flight }).await;
        replica.container.stop().await;
        for queue in rig.group().queues() {
            assert!(rig.rabbit.ready(queue.name()).await > 0, "{} went first", queue.name());
        }
    }
}

#[tokio::test]
async fn during_an_alarm_a_survivor_still_drains_a_dead_replicas_partitions() {
    let rabbit = Rabbit::exclusive().await;
    let broker = connect(rabbit.url()).await;
    let rig = Rig { rabbit, broker, ..Rig::new(4).await };
    let survivor = rig.replica(0, ms(0)).await;
    let hanging = rig.start(|builder| builder.handler(std::future::pending::<()>)).await;
    eventually("it has moved", || async { survivor.serving().len() == 2 }).await;
    rig.send(40, 3).await;
    rig.rabbit.memory_alarm(true).await;
    let blocked = || survivor.container.health().publishing_blocked.is_some();
    eventually("it cannot call the roll", || async { blocked() }).await;

    hanging.cut_off();

    rig.until_handled().await;
    rig.rabbit.memory_alarm(false).await;
}

#[tokio::test]
async fn a_replica_joins_during_an_alarm_and_the_group_survives_a_broker_restart() {
    let rabbit = Rabbit::exclusive().await;
    let broker = connect(rabbit.url()).await;
    let rig = Rig { rabbit, broker, ..Rig::new(4).await };
    let first = rig.replica(0, ms(0)).await;
    rig.rabbit.memory_alarm(true).await;
    let second = rig.replica(1, ms(0)).await;
    rig.rabbit.memory_alarm(false).await;
    rig.until_balanced(&[(0, &first), (1, &second)]).await;

    rig.rabbit.restart().await;

    rig.until_balanced(&[(0, &first), (1, &second)]).await;
}
