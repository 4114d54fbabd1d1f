//! A partition that moves keeps its order, and does not wait long.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use harness::{eventually, throughout};
use rabbit_listener::{Delivery, Failure, QueueState, RetryPolicy};
use tokio::sync::Semaphore;

use super::rig::Rig;
use crate::support::{Seen, ms};

#[tokio::test]
async fn rolling_deploys_under_load_repeat_and_reorder_nothing_and_stay_ready() {
    let (rig, done) = (Rig::new(6).await, AtomicBool::new(false));
    let mut all = vec![rig.replica(0, ms(3)).await, rig.replica(1, ms(3)).await];
    let deploy = async {
        for name in 2..8 {
            all.push(rig.replica(name, ms(3)).await);
            all.remove(0).container.stop().await;
            let ready = || all.iter().all(|replica| replica.container.health().is_ready());
            throughout(ms(name as u64 % 3 * 800), "they are ready", || async { ready() }).await;
        }
        done.store(true, Relaxed);
    };
    let load = async {
        while !done.load(Relaxed) {
            rig.send(20, 4).await;
            tokio::time::sleep(ms(30)).await;
        }
    };
    tokio::join!(deploy, load);

    assert_eq!(rig.until_handled().await, 0);
}

#[tokio::test]
async fn a_message_that_waits_for_a_retry_or_a_dependency_does_not_freeze_the_handover() {
    for failure in [Failure::retry, Failure::unavailable] {
        let (rig, seen) = (Rig::new(2).await, Seen::new());
        let noting = seen.clone();
        let failing = move || {
            noting.push(());
            async move { Err::<(), _>(failure("not now")) }
        };
        let retry = RetryPolicy::no_retries().in_process([ms(3_600_000)]);
        let _old = rig.start(|builder| builder.retry(retry).handler(failing)).await;
        rig.send(8, 3).await;
        seen.at_least(4).await;

        let _new = rig.replica(1, ms(0)).await;

        eventually("it has moved", || async { rig.journal.served(1) == [1].into() }).await;
    }
}

/// On RabbitMQ 4.3, consumer priorities would leave the dead consumer in the queue.
#[tokio::test]
async fn a_replica_that_dies_in_a_handover_leaves_no_partition_frozen() {
    let (rig, seen) = (Rig::new(2).await, Seen::new());
    let noting = seen.clone();
    let hanging = move || {
        noting.push(());
        std::future::pending::<()>()
    };
    let old = rig.start(|builder| builder.in_flight(8).handler(hanging)).await;
    rig.send(8, 1).await;
    seen.at_least(8).await;
    let new = rig.replica(1, ms(0)).await;

    old.cut_off();

    rig.until_balanced(&[(1, &new)]).await;
    new.container.stop().await;
    rig.until_balanced(&[(2, &rig.replica(2, ms(0)).await)]).await;
}

#[tokio::test]
async fn a_slow_listeners_buffer_goes_to_the_successor() {
    let rig = Rig::new(2).await;
    let _old = rig.start(|builder| rig.journal.listen(builder, 0, ms(1500))).await;
    rig.send(8, 50).await;
    eventually("it holds both", || async { rig.journal.served(0).len() == 2 }).await;

    let _new = rig.replica(1, ms(0)).await;

    eventually("it has moved", || async { rig.journal.served(1) == [1].into() }).await;
}

#[tokio::test]
async fn a_running_call_holds_its_partition_and_the_successor_reports_that() {
    let (rig, gate) = (Rig::new(2).await, Arc::new(Semaphore::new(0)));
    let (journal, waiting) = (rig.journal.clone(), Arc::clone(&gate));
    let held = move |delivery: Delivery| {
        let (journal, gate) = (journal.clone(), Arc::clone(&waiting));
        async move {
            let _ = gate.acquire().await;
            journal.call(0, delivery, ms(0)).await;
        }
    };
    let old = rig.start(|builder| builder.in_flight(8).handler(held)).await;
    rig.send(8, 1).await;
    let calls = || old.container.health().queues.iter().map(|it| it.in_flight).sum::<usize>();
    eventually("all are called", || async { calls() == 8 }).await;
    let new = rig.replica(1, ms(0)).await;
    rig.send(8, 300).await;

    eventually("it reports", || async { new.partitions(QueueState::Starved) == [1].into() }).await;
    let health = new.container.health();
    assert!(health.is_ready() && health.queues[1].backlog > Some(0), "{health:?}");
    let reported = || new.container.health().queues.remove(1).last_error;
    eventually("it has the cause", || async { reported().is_some() }).await;
    assert!(reported().unwrap().error.contains("gets no deliveries"));
    assert!(rig.journal.served(1).is_empty());

    gate.close();
    rig.until_balanced(&[(0, &old), (1, &new)]).await;
    assert_eq!(rig.until_handled().await, 0);
}
