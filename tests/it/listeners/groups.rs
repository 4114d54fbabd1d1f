use rabbit_listener::{ContainerGroup, Queue, QueueState};

use super::*;
use crate::support::{ms, until_state};

/// Three containers, each in a call that `probe` holds.
async fn busy_group(probe: &Probe) -> (Rabbit, Broker, ContainerGroup) {
    let (rabbit, broker) = setup().await;
    let queues = ["a", "b", "c"];
    let builders = queues.map(|queue| probe.attach(builder(&broker).queue(Queue::classic(queue))));
    let group = ContainerGroup::start(builders).await.unwrap();
    for queue in queues {
        rabbit.publish(queue, "0").await;
    }
    probe.begun.at_least(3).await;
    (rabbit, broker, group)
}

#[tokio::test]
async fn a_group_stops_all_of_its_containers_at_once_and_adds_up_their_reports() {
    let probe = Probe::holding(0..1);
    let (_rabbit, _broker, group) = busy_group(&probe).await;
    let (report, ()) = tokio::join!(group.stop(), async {
        for container in group.containers() {
            until_state(container, QueueState::Stopped).await;
        }
        probe.gate.open();
    });
    assert_eq!((report.finished, report.is_clean()), (3, true));
    assert!(group.health().iter().all(|health| !health.running));
}

#[tokio::test]
async fn the_groups_deadline_aborts_the_calls_of_every_container() {
    let (rabbit, _broker, group) = busy_group(&Probe::holding(0..1)).await;
    assert_eq!(harness::within(ms(15_000), group.stop_within(ms(200))).await.abandoned, 3);
    for queue in ["a", "b", "c"] {
        rabbit.receive(queue).await;
    }
}

#[tokio::test]
async fn a_group_runs_until_any_of_its_containers_stops() {
    let (_rabbit, _broker, group) = busy_group(&Probe::new()).await;
    let run = harness::within(harness::PATIENCE, group.run_until(std::future::pending::<()>()));
    let (report, _) = tokio::join!(run, group.containers()[1].stop());
    assert!(report.unwrap().is_clean());
    assert!(group.health().iter().all(|health| !health.running));
}

#[tokio::test]
async fn if_one_container_cannot_start_none_takes_a_message_or_stays_connected() {
    let (rabbit, broker) = with_queue(0..1).await;
    let probe = Probe::new();
    let builders = [QUEUE, "typo"].map(|queue| probe.attach(builder(&broker).queue(queue)));
    let error = ContainerGroup::start(builders).await.unwrap_err();
    assert!(error.to_string().contains("typo"), "{error}");
    eventually("no container is connected", || async {
        rabbit.list_connections().await.iter().all(|open| !open.name.contains("listener/"))
    })
    .await;
    assert!(!rabbit.receive(QUEUE).await.redelivered);
}
