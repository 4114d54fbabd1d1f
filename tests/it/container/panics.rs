//! A panic in any of the user's code is a failure of one message.

use std::{error::Error, fmt};

use rabbit_listener::{
    CircuitBreaker, ContainerBuilder, Delivery, Failure, FromDelivery, NeedsListener, Queue, State,
};

use super::script::*;
use crate::support::{Seen, builder, ms, setup};

type Stage = NeedsListener<Seen<String>>;

/// Sends five bad messages and a good one through a prefetch of two, first to calls on the worker's
/// own task and then to spawned ones. Each bad one must be parked with an error that mentions
/// `cause`.
async fn five_are_parked(
    cause: &str,
    finish: impl Fn(ContainerBuilder<Stage>) -> ContainerBuilder<rabbit_listener::HasListener>,
) {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("q.dlq").await;
    for in_flight in [1, 2] {
        fill(&rabbit, &broker, Queue::classic("q"), ["bad"; 5].into_iter().chain(["good"])).await;
        let seen = Seen::new();
        let builder = builder(&broker).queue("q").prefetch(2).in_flight(in_flight);
        let builder = builder.circuit_breaker(CircuitBreaker::off());
        let container =
            finish(builder.retry(one_retry()).state(seen.clone())).start().await.unwrap();
        assert_eq!(seen.at_least(1).await, ["good"]);
        until_ready(&rabbit, "q.dlq", 5).await;

        assert!(container.health().queues[0].last_error.is_none(), "the worker was not harmed");
        assert_eq!(left_by(&rabbit, &container).await, 0);
        for parked in rabbit.drain("q.dlq").await {
            assert_mentions(text_header(&parked, "x-exception-message"), cause);
        }
    }
}

/// Makes the listener do `misbehave` for each bad message.
async fn five_are_parked_after<F>(
    cause: &str,
    misbehave: impl Fn() -> F + Copy + Send + Sync + 'static,
) where
    F: Future<Output = Failure> + Send + 'static,
{
    let handler = move |State(seen): State<Seen<String>>, body: String| async move {
        if body == "bad" {
            return Err(misbehave().await);
        }
        seen.push(body);
        Ok(())
    };
    five_are_parked(cause, |builder| builder.call_timeout(ms(50)).handler(handler)).await;
}

#[derive(Debug)]
struct Bomb {
    in_display: bool,
    in_drop: bool,
}

impl fmt::Display for Bomb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        assert!(!self.in_display, "a panic in Display");
        f.write_str("a bomb that panicked")
    }
}

impl Drop for Bomb {
    fn drop(&mut self) {
        assert!(!self.in_drop, "a panic in Drop");
    }
}

impl Error for Bomb {}

#[tokio::test]
async fn a_panic_in_the_listener_is_a_failure() {
    five_are_parked_after("it blew up", async || panic!("it blew up")).await;
}

#[tokio::test]
async fn a_panic_in_the_listener_is_retried() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    fill(&rabbit, &broker, Queue::classic("q"), ["panic"]).await;
    let _container = script.start(&broker, "q").await;
    let second = script.calls.at_least(2).await.remove(1);
    assert_eq!((second.attempt, second.redelivered), (2, false));
}

#[tokio::test]
async fn a_panic_in_an_extractor_is_a_failure() {
    struct Picky;
    impl<S> FromDelivery<S> for Picky {
        fn from_delivery(delivery: &Delivery, _: &S) -> Result<Self, Failure> {
            assert!(delivery.body() == b"good", "the extractor blew up");
            Ok(Self)
        }
    }
    let handler = async |_: Picky, State(seen): State<Seen<String>>, body: String| seen.push(body);
    five_are_parked("the extractor blew up", |builder| builder.handler(handler)).await;
}

#[tokio::test]
async fn a_panic_in_the_key_function_is_a_failure() {
    let key = |delivery: &Delivery| {
        assert!(delivery.body() == b"good", "no key");
        Some(1)
    };
    let finish = |builder: ContainerBuilder<Stage>| {
        builder.order_by(key).handler(crate::support::record::<String>)
    };
    five_are_parked("key function", finish).await;
}

#[tokio::test]
async fn a_panic_in_an_errors_display_is_a_failure() {
    five_are_parked_after("panicked", async || Bomb { in_display: true, in_drop: false }.into())
        .await;
}

#[tokio::test]
async fn a_panic_in_an_errors_drop_is_a_failure() {
    five_are_parked_after("panicked", async || Bomb { in_display: false, in_drop: true }.into())
        .await;
}

#[tokio::test]
async fn panics_in_both_an_errors_display_and_its_drop_do_not_abort_the_process() {
    five_are_parked_after("panicked", async || Bomb { in_display: true, in_drop: true }.into())
        .await;
}

#[tokio::test]
async fn a_panic_whose_payload_panics_when_dropped_is_a_failure() {
    let misbehave = async || std::panic::panic_any(Bomb { in_display: false, in_drop: true });
    five_are_parked_after("panicked", misbehave).await;
}

#[tokio::test]
async fn a_panic_while_a_timed_out_call_is_dropped_is_a_failure() {
    five_are_parked_after("", async || {
        let _held = Bomb { in_display: false, in_drop: true };
        std::future::pending().await
    })
    .await;
}
