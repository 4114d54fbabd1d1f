//! A message that kills its process.

use harness::{Rabbit, eventually_within, json};
use rabbit_listener::parked::ParkedMessage;

use super::{distinct, listed, numbers, worker};
use crate::support::{connect, ms};

/// Puts a killer among `innocents`, and restarts `replicas` processes until the queue is worked
/// off. Returns how often the killer was called, and what is parked.
async fn restart_loop(
    rabbit: &Rabbit,
    innocents: usize,
    replicas: usize,
    settings: &str,
) -> (usize, Vec<ParkedMessage>) {
    let mut bodies = numbers(0..innocents);
    bodies.insert(innocents / 3, "abort".to_owned());
    rabbit.publish_many("orders", bodies).await;
    let workers: Vec<_> = (0..replicas).map(|_| worker(rabbit, settings)).collect();
    let state = tokio::sync::Mutex::new((workers, Vec::new()));

    eventually_within(
        ms(120_000),
        "the innocents are handled and the killer is parked",
        || async {
            let (workers, calls) = &mut *state.lock().await;
            for process in workers {
                let died = process.status().is_some();
                let lines =
                    if died { process.remaining_lines().await } else { process.lines_so_far() };
                calls.extend(lines.iter().map(|line| line.split(' ').next().unwrap().to_owned()));
                if died {
                    *process = worker(rabbit, settings);
                }
            }
            let handled = distinct(calls.iter().filter(|body| *body != "abort").cloned());
            handled.len() == innocents
                && rabbit.ready("orders.dlq").await > 0
                && rabbit.ready("orders").await == 0
                && rabbit.unacked().await == 0
        },
    )
    .await;

    let aborts = state.into_inner().1.iter().filter(|body| *body == "abort").count();
    (aborts, listed(&connect(rabbit.url()).await.parked("orders")).await)
}

fn assert_only_the_killer(parked: &[ParkedMessage]) {
    let bodies: Vec<_> = parked.iter().map(|parked| parked.message().to_text().unwrap()).collect();
    assert_eq!(bodies, ["abort"]);
    assert!(parked[0].error().unwrap().contains("crashing its consumer"));
}

#[tokio::test]
async fn a_killer_among_250_is_parked_alone_by_one_replica() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_quorum("orders").await;

    let (aborts, parked) = restart_loop(&rabbit, 249, 1, "").await;

    assert_only_the_killer(&parked);
    assert!((5..=10).contains(&aborts), "{aborts}");
}

#[tokio::test]
async fn a_killer_among_250_is_parked_alone_by_three_concurrent_replicas() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_quorum("orders").await;

    let (aborts, parked) = restart_loop(&rabbit, 249, 3, "in_flight = 8").await;

    assert_only_the_killer(&parked);
    assert!(aborts <= 10, "{aborts}");
}

#[tokio::test]
async fn a_killer_is_parked_alone_under_a_delivery_limit_of_three() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare("orders", json!({ "x-queue-type": "quorum", "x-delivery-limit": 3 })).await;

    let (aborts, parked) =
        restart_loop(&rabbit, 49, 1, "prefetch = 10\nassumed_delivery_limit = 3").await;

    assert_only_the_killer(&parked);
    assert!(aborts <= 3, "{aborts}");
}
