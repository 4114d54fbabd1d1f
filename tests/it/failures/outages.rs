//! With default settings and a listener that just uses `?`, an outage is not taken for bad messages,
//! nor bad messages for an outage. The simulation checks the limits on time.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use harness::{eventually, eventually_within};
use rabbit_listener::{
    CircuitBreaker, ContainerBuilder, Delivery, Failure, ListenerContainer, Queue, QueueState,
    RetryPolicy, State,
};

use super::{bodies, distinct, numbers, text, until_ready};
use crate::support::{Seen, builder, ms, setup, until_state};

struct Database {
    down: AtomicBool,
    refused: AtomicUsize,
    rows: Seen<String>,
}

impl Database {
    fn insert(&self, row: String) -> io::Result<()> {
        if self.down.load(SeqCst) || row.starts_with("bad") {
            self.refused.fetch_add(1, SeqCst);
            return Err(io::Error::other("the insert failed"));
        }
        self.rows.push(row);
        Ok(())
    }
}

/// Only `orders` needs the database.
async fn store(State(database): State<Arc<Database>>, delivery: Delivery) -> Result<(), Failure> {
    if delivery.queue() == "orders" {
        database.insert(text(&delivery))?;
    }
    Ok(())
}

async fn start(container: ContainerBuilder, down: bool) -> (ListenerContainer, Arc<Database>) {
    let database = Arc::new(Database { down: down.into(), refused: 0.into(), rows: Seen::new() });
    let container = container.queue(Queue::quorum("orders")).state(database.clone());
    (container.handler(store).start().await.unwrap(), database)
}

#[tokio::test]
async fn an_outage_parks_next_to_nothing_and_a_healthy_queue_beside_it_flows_on() {
    for (consumers, in_flight) in [(1, 1), (1, 64), (4, 1), (2, 8)] {
        let (rabbit, broker) = setup().await;
        broker.declare(Queue::quorum("orders")).await.unwrap();
        rabbit.publish_many("orders", numbers(0..2000)).await;
        let container = builder(&broker).consumers(consumers).in_flight(in_flight);
        let (container, database) = start(container, true).await;
        container.add_queue(Queue::classic("mail")).await.unwrap();

        let health = until_state(&container, QueueState::Stalled).await;
        assert!(!container.health().is_ready());
        assert!(health.last_error.unwrap().error.ends_with("open: the insert failed"));
        let refused = database.refused.load(SeqCst);
        eventually("it has probed, while mail was handled", || async {
            rabbit.publish_many("mail", numbers(0..20)).await;
            until_ready(&rabbit, "mail", 0).await;
            let health = container.health();
            assert_eq!(health.queues[0].state, QueueState::Stalled);
            assert_eq!(health.queues[1].state, QueueState::Consuming);
            database.refused.load(SeqCst) >= refused + 6
        })
        .await;

        database.down.store(false, SeqCst);
        until_state(&container, QueueState::Consuming).await;
        let parked = bodies(&broker.parked("orders")).await;
        assert!(parked.len() <= 3, "{parked:?}");
        let handled = database.rows.at_least(2000 - parked.len()).await;
        assert_eq!(distinct(handled.into_iter().chain(parked)).len(), 2000);
    }
}

#[tokio::test]
async fn healthy_messages_probe_their_way_past_a_run_of_bad_ones_which_are_then_parked() {
    for (consumers, in_flight) in [(1, 2), (1, 64), (2, 1)] {
        let (rabbit, broker) = setup().await;
        broker.declare(Queue::quorum("orders")).await.unwrap();
        let bad = (0..10).map(|number| format!("bad {number}"));
        rabbit.publish_many("orders", bad.chain(numbers(0..100))).await;
        let container = builder(&broker).consumers(consumers).in_flight(in_flight);
        let (container, database) = start(container, false).await;

        database.rows.at_least(100).await;
        // Without a success to show whose fault it is, these would take over a minute.
        until_ready(&rabbit, "orders.dlq", 10).await;
        until_state(&container, QueueState::Consuming).await;
    }
}

#[tokio::test]
async fn a_run_of_a_hundred_bad_messages_does_not_block_a_concurrent_listener() {
    let (rabbit, broker) = setup().await;
    broker.declare(Queue::quorum("orders")).await.unwrap();
    rabbit.publish_many("orders", ["bad"; 100].into_iter().chain(["1"])).await;
    let (_container, database) = start(builder(&broker).in_flight(16), false).await;

    database.rows.at_least(1).await;
    until_ready(&rabbit, "orders.dlq", 100).await;
}

#[tokio::test]
async fn items_that_fail_ahead_of_a_success_in_their_batch_are_no_outage() {
    let (rabbit, broker) = setup().await;
    broker.declare(Queue::quorum("orders")).await.unwrap();
    rabbit.publish_many("orders", ["bad", "good"].repeat(20)).await;
    let judge =
        async |State(calls): State<Seen<usize>>, items: Vec<String>| -> Vec<Result<(), Failure>> {
            calls.push(items.len());
            let judge = |item| if item == "bad" { Err(Failure::retry("no")) } else { Ok(()) };
            items.into_iter().map(judge).collect()
        };
    let policy = RetryPolicy::no_retries().in_process([ms(1); 3]);
    let container = builder(&broker).queue("orders").retry(policy).batch(40, ms(600_000));
    let calls = Seen::new();
    let _container = container.state(calls.clone()).batch_handler(judge).start().await.unwrap();

    until_ready(&rabbit, "orders.dlq", 20).await;
    assert_eq!((calls.all()[0], calls.len()), (40, 1 + 20 * 3));
}

#[tokio::test]
async fn calls_that_fail_slowly_show_in_health_before_the_circuit_opens() {
    let (rabbit, broker) = setup().await;
    let container = builder(&broker).queue(Queue::classic("orders")).handler(async || {
        tokio::time::sleep(ms(1000)).await;
        Err::<(), _>(Failure::retry("timed out"))
    });
    let container = container.start().await.unwrap();
    rabbit.publish_many("orders", numbers(0..5)).await;

    let health = until_state(&container, QueueState::Stalled).await;
    assert_eq!(health.last_error.unwrap().error, "every call is failing, slowly: timed out");
}

#[tokio::test]
async fn where_order_is_kept_bad_messages_are_parked_in_turn() {
    let (rabbit, broker) = setup().await;
    let (_container, database) = start(builder(&broker), false).await;
    rabbit.publish_many("orders", ["1", "bad 1", "bad 2", "bad 3", "2"]).await;

    eventually_within(ms(90_000), "the last is handled", || async { database.rows.len() == 2 })
        .await;
    until_ready(&rabbit, "orders.dlq", 3).await;
    assert_eq!(bodies(&broker.parked("orders")).await, ["bad 1", "bad 2", "bad 3"]);
}

#[tokio::test]
async fn a_run_of_bad_messages_goes_to_its_delay_at_the_pace_of_the_probes() {
    let (rabbit, broker) = setup().await;
    let policy = RetryPolicy::no_retries().delayed([ms(600_000)]);
    let (_container, database) = start(builder(&broker).retry(policy), false).await;
    rabbit.publish_many("orders", ["bad"; 15].into_iter().chain(["1"])).await;

    database.rows.at_least(1).await;
    until_ready(&rabbit, "orders.delay.600s", 15).await;
}

#[tokio::test]
async fn with_the_breaker_off_every_failure_counts() {
    let (rabbit, broker) = setup().await;
    let container = builder(&broker).circuit_breaker(CircuitBreaker::off());
    let container = container.retry(RetryPolicy::no_retries().in_process([ms(1)]));
    let (_container, database) = start(container, true).await;
    rabbit.publish_many("orders", numbers(0..50)).await;

    until_ready(&rabbit, "orders.dlq", 50).await;
    assert_eq!(database.refused.load(SeqCst), 100);
}
