//! A group has one parking queue, and one circuit breaker.

use futures::TryStreamExt;
use harness::{eventually, throughout};
use rabbit_listener::{Failure, Message, QueueState};

use super::rig::Rig;
use crate::support::{Seen, ms};

#[tokio::test]
async fn one_queue_parks_for_the_group_and_a_replay_returns_each_to_its_partition() {
    let rig = Rig::new(4).await;
    let refusing = async || Err::<(), _>(Failure::permanent("no"));
    let old = rig.start(|builder| builder.handler(refusing)).await;
    rig.send(20, 2).await;
    let (rabbit, dlq) = (&rig.rabbit, "accounts.billing.dlq");
    eventually("all are parked", || async {
        rabbit.exists(dlq).await && rabbit.ready(dlq).await == 40
    })
    .await;
    old.container.stop().await;

    let parked = rig.broker.parked(rig.group().name());
    let listed: Vec<_> = parked.list().try_collect().await.unwrap();
    let first = rig.broker.parked("accounts.billing.0").replay().await.unwrap().matched;
    assert!(first > 0 && first + parked.replay().await.unwrap().matched == 40);

    for (number, queue) in rig.group().queues().iter().enumerate() {
        let own = listed.iter().filter(|one| one.queue() == queue.name());
        let key = format!("{number}-of-4");
        assert!(own.clone().all(|one| one.destination().routing_key() == key));
        assert_eq!(rabbit.ready(queue.name()).await as usize, own.count());
    }
    let _new = rig.replica(0, ms(0)).await;
    assert_eq!(rig.until_handled().await, 0);
}

#[tokio::test]
async fn an_outage_opens_one_circuit_for_all_partitions_and_parks_nothing_at_first() {
    let rig = Rig::new(16).await;
    let down = async || Err::<(), _>(Failure::retry("down"));
    let replica = rig.start(|builder| builder.in_flight(8).handler(down)).await;
    // Too few for any one partition to open a circuit of its own.
    rig.send(12, 1).await;

    eventually("it shows", || async { !replica.partitions(QueueState::Stalled).is_empty() }).await;
    let parks = || rig.rabbit.exists("accounts.billing.dlq");
    throughout(ms(3000), "none is parked", || async { !parks().await }).await;
}

#[tokio::test]
async fn a_batch_listener_has_one_call_at_a_time_in_each_partition() {
    let (rig, seen) = (Rig::new(3).await, Seen::new());
    rig.broker.declare(rig.group()).await.unwrap();
    rig.send(12, 50).await;
    let (journal, sizes) = (rig.journal.clone(), seen.clone());
    let batches = move |batch: Vec<rabbit_listener::Delivery>| {
        let journal = journal.clone();
        sizes.push(batch.len());
        async move {
            for delivery in batch {
                journal.clone().call(0, delivery, ms(1)).await;
            }
        }
    };

    let _replica = rig.start(|it| it.in_flight(8).batch(20, ms(50)).batch_handler(batches)).await;

    assert_eq!(rig.until_handled().await, 0);
    assert!(seen.all().contains(&20) && rig.journal.read(|book| book.most_at_once) <= 3);
}

#[tokio::test]
async fn a_key_that_waits_for_its_retry_holds_up_no_other() {
    let (rig, seen) = (Rig::new(1).await, Seen::new());
    let noting = seen.clone();
    let listener = move |text: String| {
        noting.push(text.clone());
        async move { if text == "stuck" { Err(Failure::unavailable("later")) } else { Ok(()) } }
    };
    let _replica = rig.start(|builder| builder.handler(listener)).await;

    let messages = [("stuck", "a"), ("behind", "a"), ("free", "b")];
    let messages = messages.map(|(text, key)| Message::text(text).with_key(key));
    let _ = rig.broker.publisher().send_all(rig.accounts.destination(), messages).await;

    eventually("it goes on", || async { seen.all().contains(&"free".into()) }).await;
    assert!(!seen.all().contains(&"behind".into()));
}

#[tokio::test]
async fn a_key_that_is_stuck_with_large_bodies_leaves_the_other_partitions_some_budget() {
    let (rig, seen) = (Rig::new(4).await, Seen::new());
    let noting = seen.clone();
    let listener = move |delivery: rabbit_listener::Delivery| {
        let stuck = delivery.queue() == "accounts.billing.0";
        noting.push(stuck);
        async move { if stuck { Err(Failure::unavailable("later")) } else { Ok(()) } }
    };
    let replica = rig.start(|it| it.in_flight(4).byte_budget(1 << 20).handler(listener)).await;
    let send = async |partition: usize, count| {
        let large = Message::bytes(vec![0; 100_000]).with_key("key");
        let queue = rabbit_listener::Destination::queue(format!("accounts.billing.{partition}"));
        let sent = rig.broker.publisher().send_all(queue, vec![large; count]).await;
        assert!(sent.iter().all(Result::is_ok));
    };
    send(0, 30).await;
    eventually("it is stuck", || async { replica.partitions(QueueState::Stalled) == [0].into() })
        .await;

    for partition in 1..4 {
        send(partition, 5).await;
    }

    eventually("they go on", || async { seen.all().iter().filter(|it| !**it).count() == 15 }).await;
}

#[tokio::test]
async fn a_deploy_that_shrinks_the_batches_keeps_the_order() {
    let rig = Rig::new(1).await;
    rig.broker.declare(rig.group()).await.unwrap();
    rig.send(1, 800).await;
    let start = async |size, call| {
        let journal = rig.journal.clone();
        let batches = move |batch: Vec<rabbit_listener::Delivery>| {
            let journal = journal.clone();
            async move {
                for delivery in batch {
                    journal.clone().call(size, delivery, call).await;
                }
            }
        };
        let replica = rig.start(|it| it.batch(size, ms(10)).batch_handler(batches)).await;
        eventually("it calls", || async { !rig.journal.served(size).is_empty() }).await;
        replica
    };
    start(500, ms(1)).await.container.stop().await;
    start(10, ms(20)).await.container.stop().await;

    let _last = rig.replica(0, ms(0)).await;

    assert_eq!(rig.until_handled().await, 0);
}
