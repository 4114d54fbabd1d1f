//! An outage of something that every call needs.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use harness::{Rabbit, eventually, eventually_within, throughout};
use rabbit_listener::{
    CircuitBreaker, ContainerBuilder, Delivery, Failure, ListenerContainer, QueueState,
    RetryPolicy, State,
};

use super::{bodies, distinct, note, numbers, text, until_ready};
use crate::support::{Seen, builder, connect, ms, setup, until_state};

struct Dependency {
    down: AtomicBool,
    failed: Seen<String>,
    handled: Seen<String>,
}

/// Starts a container whose dependency goes down at message `outage_at`. `poison` always fails.
async fn guarded(
    container: ContainerBuilder,
    outage_at: &'static str,
) -> (ListenerContainer, Arc<Dependency>) {
    let dependency =
        Arc::new(Dependency { down: false.into(), failed: Seen::new(), handled: Seen::new() });
    let handler = move |State(dependency): State<Arc<Dependency>>, delivery: Delivery| async move {
        let body = text(&delivery);
        if body == outage_at && dependency.failed.len() == 0 {
            dependency.down.store(true, SeqCst);
        }
        if dependency.down.load(SeqCst) || body == "poison" {
            dependency.failed.push(body);
            return Err(Failure::retry("the database is down"));
        }
        dependency.handled.push(body);
        Ok(())
    };
    let container = container
        .queue("orders")
        .retry(RetryPolicy::no_retries().in_process([ms(5); 3]))
        .circuit_breaker(CircuitBreaker::new(5, ms(50)));
    (container.state(dependency.clone()).handler(handler).start().await.unwrap(), dependency)
}

async fn outage(rabbit: &Rabbit, container: ContainerBuilder, backlog: usize, most_uncalled: u64) {
    rabbit.publish_many("orders", numbers(0..backlog)).await;
    let (container, dependency) = guarded(container, "100").await;

    let health = until_state(&container, QueueState::Stalled).await;
    assert!(health.last_error.unwrap().error.contains("the circuit breaker is open"));
    let (since, failed) = (std::time::Instant::now(), dependency.failed.len());
    eventually("it has probed", || async { dependency.failed.len() >= failed + 30 }).await;
    assert!(since.elapsed() >= ms(500), "the probes are not paced");
    eventually("the messages that have not been called are back", || async {
        rabbit.unacked().await <= distinct(dependency.failed.all()).len() as u64 + most_uncalled
    })
    .await;

    dependency.down.store(false, SeqCst);
    eventually_within(ms(90_000), "the backlog is gone", || async {
        dependency.handled.len() + rabbit.ready("orders.dlq").await as usize >= backlog
    })
    .await;
    until_state(&container, QueueState::Consuming).await;
    let parked = bodies(&connect(rabbit.url()).await.parked("orders")).await;
    assert!(parked.len() <= 5, "{parked:?}");
    assert_eq!(distinct(dependency.handled.all().into_iter().chain(parked)).len(), backlog);
}

#[tokio::test]
async fn an_outage_over_a_backlog_of_10_000_parks_at_most_a_handful() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    // A sole consumer keeps its buffer, for the sake of order.
    outage(&rabbit, builder(&broker), 10_000, 250).await;
}

#[tokio::test]
async fn concurrent_workers_share_one_breaker() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    outage(&rabbit, builder(&broker).consumers(2).in_flight(8), 1500, 10).await;
}

#[tokio::test]
async fn bad_messages_in_a_row_do_not_hold_the_circuit_open() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    rabbit.publish_many("orders", ["1", "poison", "poison", "2"]).await;

    let (_container, dependency) = guarded(builder(&broker), "never").await;

    assert_eq!(dependency.handled.at_least(2).await, ["1", "2"]);
    until_ready(&rabbit, "orders.dlq", 2).await;
}

#[tokio::test]
async fn a_pause_survives_a_reconnect() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    let seen = Seen::new();
    let container = builder(&broker).queue("orders").state(seen.clone()).handler(note);
    let container = container.start().await.unwrap();
    container.pause().await;

    rabbit.close_connections().await;
    rabbit.publish("orders", "tea").await;

    throughout(ms(1000), "it stays paused", || async { rabbit.ready("orders").await == 1 }).await;
    container.resume().await;
    assert_eq!(seen.at_least(1).await, ["tea"]);
}
