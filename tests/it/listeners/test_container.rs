use std::time::Duration;

use rabbit_listener::{Delivery, Exhausted, Failure, MessageListener, RetryPolicy, testing};

use super::*;
use crate::support::ms;

struct Fails(Failure);

#[rabbit_listener::async_trait]
impl MessageListener for Fails {
    async fn on_message(&self, _: &Delivery) -> Result<(), Failure> {
        Err(self.0.clone())
    }
}

async fn failing(failure: Failure, policy: RetryPolicy) -> Report {
    let builder = testing::builder().queue(QUEUE).retry(policy).listener(Fails(failure));
    deliver(builder, Message::text("body")).await
}

#[tokio::test(start_paused = true)]
async fn hours_of_retries_run_on_the_paused_clock_and_end_in_the_parked_copy() {
    let hour = Duration::from_secs(3600);
    let report =
        failing(Failure::retry("down"), RetryPolicy::default().delayed([hour, hour])).await;
    assert_parked(&report, 6, "down");
    assert_eq!(report.elapsed, 2 * hour + ms(2100));
    let copy = report.parked.unwrap();
    assert_eq!(copy.body(), b"body");
    assert_eq!(copy.headers().get_str("x-exception-message"), Some("down"));
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_failure_is_reported_with_its_fate() {
    let discard = RetryPolicy::no_retries().then(Exhausted::Discard);
    let cases = [
        (Failure::permanent("no"), RetryPolicy::default(), Fate::Parked),
        (Failure::reject("no"), RetryPolicy::default(), Fate::Rejected),
        (Failure::requeue("no"), RetryPolicy::default(), Fate::Requeued),
        (Failure::unavailable("no"), RetryPolicy::default(), Fate::Waiting),
        (Failure::retry("no"), discard, Fate::Discarded),
    ];
    for (failure, policy, fate) in cases {
        let report = failing(failure, policy).await;
        assert_eq!((report.fate, report.error.as_deref()), (fate, Some("no")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_hangs_meets_the_call_timeout() {
    let builder = testing::builder().call_timeout(ms(30_000)).handler(std::future::pending::<()>);
    assert_parked(&deliver(builder, Message::default()).await, 4, "timed out");
}

#[tokio::test]
async fn the_builder_for_tests_cannot_be_started() {
    let started = Probe::new().attach(testing::builder().queue(QUEUE)).start().await;
    assert_eq!(started.unwrap_err().kind(), ErrorKind::Closed);
}
