//! A `blocking` function cannot be aborted, and nothing that must follow it runs beside it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use harness::{PATIENCE, throughout, within};
use rabbit_listener::{
    Delivery, Failure, Next, QueueState, RetryPolicy, blocking,
    idempotency::{Idempotent, MemoryStore},
    testing,
};

use super::*;
use crate::support::{ms, until_state};

const TIMEOUT: std::time::Duration = ms(500);
/// Long enough for a call that should be waiting to show itself.
const WATCH: std::time::Duration = ms(1500);

/// The first call of its function keeps its thread until the test lets go.
#[derive(Clone)]
struct Stuck {
    log: Seen<String>,
    called: Arc<AtomicBool>,
    told: Arc<AtomicBool>,
    gate: Gate,
}

impl Stuck {
    fn new() -> Self {
        let (called, told) = Default::default();
        Self { log: Seen::new(), called, told, gate: Gate::default() }
    }

    fn attach(&self, builder: ContainerBuilder) -> ContainerBuilder<HasListener> {
        let builder = builder.retry(RetryPolicy::no_retries().in_process([ms(0); 3]));
        builder.state(self.clone()).handler(blocking(Self::call))
    }

    fn call(State(stuck): State<Self>, body: String, delivery: Delivery) {
        stuck.log.push(format!("begin {body}"));
        if !stuck.called.swap(true, SeqCst) {
            // A test that fails must not leave its runtime waiting for this thread.
            let began = std::time::Instant::now();
            while !stuck.gate.0.is_cancelled() && began.elapsed() < PATIENCE {
                stuck.told.store(delivery.is_cancelled(), SeqCst);
                std::thread::sleep(ms(5));
            }
        }
        stuck.log.push(format!("end {body}"));
    }

    /// Waits until the first call is past its limit, sees that it runs alone, and lets it go.
    async fn runs_alone(&self) {
        eventually("the function is told to end", || async { self.told.load(SeqCst) }).await;
        throughout(WATCH, "it runs alone", || async { self.log.len() == 1 }).await;
        self.gate.open();
    }
}

fn one_key(builder: ContainerBuilder) -> ContainerBuilder {
    builder.in_flight(4).order_by(|_| Some("key"))
}

const RETRIED_IN_ORDER: [&str; 6] = ["begin 0", "end 0", "begin 0", "end 0", "begin 1", "end 1"];

#[tokio::test]
async fn a_call_that_timed_out_ends_before_its_retry_and_the_next_of_its_key() {
    let ((_rabbit, broker), stuck) = (with_queue(0..2).await, Stuck::new());
    let builder = one_key(on_queue(&broker)).call_timeout(TIMEOUT);
    let _container = stuck.attach(builder).start().await.unwrap();
    stuck.runs_alone().await;
    assert_eq!(stuck.log.at_least(6).await, RETRIED_IN_ORDER);
}

#[tokio::test]
async fn a_call_that_middleware_gave_up_on_ends_before_its_retry() {
    let ((_rabbit, broker), stuck) = (with_queue(0..2).await, Stuck::new());
    let limit = async |delivery: Delivery, next: Next| -> Result<(), Failure> {
        tokio::time::timeout(TIMEOUT, next.run(&delivery)).await?
    };
    let _container = stuck.attach(on_queue(&broker).middleware(limit)).start().await.unwrap();
    stuck.runs_alone().await;
    assert_eq!(stuck.log.at_least(6).await, RETRIED_IN_ORDER);
}

#[tokio::test]
async fn a_call_that_outlived_its_channel_ends_before_its_message_is_called_again() {
    let ((rabbit, broker), stuck) = (with_queue(0..2).await, Stuck::new());
    let builder = one_key(on_queue(&broker)).stop_timeout(ms(100));
    let _container = stuck.attach(builder).start().await.unwrap();
    stuck.log.at_least(1).await;
    rabbit.close_connections().await;
    stuck.runs_alone().await;
    assert_eq!(stuck.log.at_least(6).await, RETRIED_IN_ORDER);
}

#[tokio::test]
async fn a_call_that_outlived_a_pause_holds_its_message_and_health_says_so() {
    let ((_rabbit, broker), stuck) = (with_queue(0..2).await, Stuck::new());
    let builder = one_key(on_queue(&broker)).stop_timeout(ms(100));
    let container = stuck.attach(builder).start().await.unwrap();
    stuck.log.at_least(1).await;
    container.pause().await;
    container.resume().await;
    let health = until_state(&container, QueueState::Stalled).await;
    assert!(health.last_error.unwrap().error.contains("has yet to return"));
    stuck.runs_alone().await;
    assert_eq!(stuck.log.at_least(6).await, RETRIED_IN_ORDER);
}

#[tokio::test]
async fn a_call_that_timed_out_keeps_its_claim_and_its_late_success_is_recorded() {
    let (store, stuck) = (MemoryStore::new(), Stuck::new());
    let replica = || {
        let builder = testing::builder().middleware(Idempotent::new("c", store.clone()));
        deliver(stuck.attach(builder.call_timeout(TIMEOUT)), Message::text("a").with_id("a"))
    };
    let (first, second, ()) = tokio::join!(replica(), replica(), stuck.runs_alone());
    assert_eq!((first.fate, second.fate), (Fate::Acked, Fate::Acked));
    assert_eq!(stuck.log.all(), ["begin a", "end a"]);
}

#[tokio::test]
async fn a_stop_ends_by_its_deadline_and_the_claim_lasts_as_long_as_the_thread() {
    let ((rabbit, broker), stuck) = (with_queue(0..1).await, Stuck::new());
    let once = Idempotent::new("c", MemoryStore::new()).key_by(|it| Some(it.body().to_vec()));
    let replica = || stuck.attach(on_queue(&broker).middleware(once.clone()).call_timeout(TIMEOUT));
    let first = replica().start().await.unwrap();
    eventually("the call has timed out", || async { stuck.told.load(SeqCst) }).await;
    within(ms(5000), first.stop_within(ms(100))).await;

    let _second = replica().start().await.unwrap();
    stuck.runs_alone().await;
    assert_eq!(stuck.log.at_least(4).await, RETRIED_IN_ORDER[..4]);
    until_counts(&rabbit, 0, 0).await;
}
