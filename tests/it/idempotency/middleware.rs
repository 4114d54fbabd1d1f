//! The middleware with a store that misbehaves, and with each form of listener.

use std::{
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use harness::{eventually, throughout};
use rabbit_listener::{
    AckHandle, AckMode, Bytes, Destination, Failure, Middleware, Queue, QueueState, State,
    async_trait,
    idempotency::{Claim, ClaimOutcome, Idempotent, MemoryStore, Store, StoreError},
    testing::{self, Fate},
};

use super::rig::{Desk, PLAIN, Probe, Rig, fate, message};
use crate::support::{Seen, builder, ms, setup, until_state};

#[derive(Clone, Copy)]
enum Fault {
    Error,
    Panic,
    Silence,
    /// The store does the work, and its answer never comes.
    LostAnswer,
}

/// A user's own store, one of whose methods can be made to fail.
#[derive(Clone, Default)]
struct Faulty {
    inner: MemoryStore,
    fault: Arc<Mutex<Option<(&'static str, Fault)>>>,
    asked: Arc<Mutex<Vec<&'static str>>>,
}

impl Faulty {
    fn with(methods: &'static str, fault: Fault) -> Self {
        Self { fault: Arc::new(Mutex::new(Some((methods, fault)))), ..Self::default() }
    }

    fn heal(&self) {
        *self.fault.lock().unwrap() = None;
    }

    fn once(&self) -> Idempotent {
        Idempotent::new("c", self.clone()).with_timeout(Duration::from_secs(1))
    }

    async fn run<T>(
        &self,
        method: &'static str,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        self.asked.lock().unwrap().push(method);
        let fault = self.fault.lock().unwrap().filter(|(methods, _)| methods.contains(method));
        match fault.map(|(_, fault)| fault) {
            None => work.await,
            Some(Fault::Error) => Err("out of order".into()),
            Some(Fault::Panic) => panic!("out of order"),
            Some(Fault::Silence) => pending().await,
            Some(Fault::LostAnswer) => {
                work.await?;
                pending().await
            }
        }
    }
}

#[async_trait]
impl Store for Faulty {
    fn lease(&self) -> Option<Duration> {
        Some(Duration::from_secs(3600))
    }

    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        self.run("claim", self.inner.claim(claim)).await
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.run("renew", self.inner.renew(claim)).await
    }

    async fn finish(&self, claim: &Claim, record: Bytes) -> Result<bool, StoreError> {
        self.run("finish", self.inner.finish(claim, record)).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.run("release", self.inner.release(claim)).await
    }

    async fn ping(&self) -> Result<(), StoreError> {
        self.run("ping", self.inner.ping()).await
    }
}

#[tokio::test]
async fn a_fast_call_asks_the_store_twice_and_a_duplicate_once_with_no_task() {
    let store = Faulty::default();
    let desk = Probe::new().desk(store.once());
    for _ in 0..2 {
        desk.ack(message("a", "")).await;
    }
    assert_eq!(*store.asked.lock().unwrap(), ["claim", "finish", "claim"]);
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn however_a_claim_fails_the_message_waits_uncalled_and_then_runs() {
    for fault in [Fault::Error, Fault::Panic, Fault::Silence, Fault::LostAnswer] {
        let (store, probe) = (Faulty::with("claim", fault), Probe::new());
        let waiting = probe.desk(store.once()).start(message("a", ""));
        probe.until_held_for("the idempotency store failed").await;
        assert_eq!(probe.calls.len(), 0);
        store.heal();
        assert_eq!((fate(waiting).await, probe.calls.len()), (Fate::Acked, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_timeout_spent_waiting_for_the_store_parks_nothing() {
    let once = Faulty::with("claim", Fault::Silence).once();
    let desk = Desk::new(Probe::new().behind(once, testing::builder().call_timeout(ms(100))));
    assert_eq!(desk.0.deliver(message("a", "")).await.fate, Fate::Waiting);
}

#[tokio::test(start_paused = true)]
async fn a_success_that_cannot_be_recorded_is_acked_and_recorded_later_without_another_call() {
    // With the short limit, the call is dropped while it waits for the store.
    for (fault, limit) in [(Fault::Error, 5000), (Fault::Silence, 5000), (Fault::Silence, 100)] {
        let (store, probe) = (Faulty::with("finish", fault), Probe::new());
        let limited = testing::builder().call_timeout(ms(limit));
        let desk = Desk::new(probe.behind(store.once(), limited));
        let request = message("a", "reply").with_reply_to(Destination::queue("replies"));
        for _ in 0..2 {
            assert!(desk.deliver(request.clone()).await.reply.is_some());
        }
        store.heal();
        assert!(probe.desk(store.once()).deliver(request).await.reply.is_some());
        assert_eq!(probe.calls.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_takes_no_records_soon_makes_messages_wait() {
    let probe = Probe::new();
    let desk = probe.desk(Faulty::with("finish", Fault::Error).once());
    for id in 0..1024 {
        desk.ack(message(&id.to_string(), "")).await;
    }
    desk.start(message("one more", ""));
    probe.until_held_for("has yet to take the records").await;
    assert_eq!(probe.calls.len(), 1024);
}

#[tokio::test]
async fn a_record_of_an_unknown_version_parks_the_duplicate_uncalled() {
    let (store, probe) = (MemoryStore::new(), Probe::new());
    store.finish(&Claim::new("1:c:id:a"), "\x02".into()).await.unwrap();
    let report = probe.desk(Idempotent::new("c", store)).deliver(message("a", "")).await;
    assert!(report.error.unwrap().contains("from a newer version"));
    assert_eq!((report.fate, probe.calls.len()), (Fate::Parked, 0));
}

#[tokio::test(start_paused = true)]
async fn an_aborted_call_that_panics_as_it_is_dropped_is_a_failure_and_frees_its_key() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("dropped");
        }
    }
    let limited = testing::builder().call_timeout(ms(100));
    let listener = limited.middleware(Faulty::default().once()).handler(|| async {
        let _bomb = Bomb;
        pending::<()>().await;
    });
    let report = Desk::new(listener).deliver(message("a", "")).await;
    assert_eq!((report.fate, report.error.unwrap()), (Fate::Parked, "panicked: dropped".into()));
}

#[tokio::test]
async fn it_is_ready_only_while_the_store_answers() {
    let store = Faulty::with("ping", Fault::Error);
    assert!(store.once().ready().await.is_err());
    store.heal();
    store.once().ready().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn duplicates_in_one_batch_make_one_item() {
    let batches = Seen::new();
    let listener = testing::builder()
        .batch(4, ms(10))
        .middleware(Idempotent::new("c", MemoryStore::new()))
        .state(batches.clone())
        .batch_handler(
            |State(seen): State<Seen<_>>, ids: Vec<String>| async move { seen.push(ids) },
        );
    let messages = ["a", "a", "b", "a"].map(|id| message(id, id));
    let reports = Desk::new(listener).0.deliver_all(messages).await;
    assert!(reports.iter().all(|report| report.fate == Fate::Acked));
    assert_eq!(batches.all(), [["a", "b"]]);
}

#[tokio::test(start_paused = true)]
async fn with_manual_acks_the_handle_decides_whether_the_key_is_finished() {
    let calls = Seen::new();
    let settle = |State(calls): State<Seen<String>>, body: String, handle: AckHandle| async move {
        calls.push(body.clone());
        tokio::spawn(async move {
            if body == "fail" { handle.fail(Failure::permanent("no")) } else { handle.ack() }
        });
    };
    let manual = testing::builder().ack_mode(AckMode::Manual).state(calls.clone());
    let once = Idempotent::new("c", MemoryStore::new());
    let messages = ["fail", "fine", "again"].map(|body| message("a", body));
    Desk::new(manual.middleware(once).handler(settle)).0.deliver_all(messages).await;
    assert_eq!(calls.all(), ["fail", "fine"]);
}

#[tokio::test]
async fn a_request_sent_twice_through_the_broker_is_answered_twice_by_one_call() {
    let ((_rabbit, broker), rig) = (setup().await, Rig::memory().await);
    let container = rig.builder(PLAIN, builder(&broker).queue(Queue::quorum("q")));
    let _container = container.start().await.unwrap();
    for body in ["reply first", "reply again"] {
        let reply = broker.publisher().request(Destination::queue("q"), message("a", body)).await;
        assert_eq!(reply.unwrap().to_text().unwrap(), "reply first");
    }
}

#[tokio::test]
async fn a_call_aborted_by_a_stop_frees_its_key_for_the_next_container() {
    let ((_rabbit, broker), rig) = (setup().await, Rig::memory().await);
    let start = || rig.builder(PLAIN, builder(&broker).queue(Queue::quorum("q"))).start();
    let first = start().await.unwrap();
    broker.publisher().send(Destination::queue("q"), message("a", "hold")).await.unwrap();
    rig.probe.calls.at_least(1).await;
    assert!(!first.stop_within(ms(100)).await.is_clean());
    let _second = start().await.unwrap();
    rig.probe.calls.at_least(2).await;
}

#[tokio::test]
async fn a_container_whose_store_is_down_stalls_and_does_not_subscribe_again_until_it_is_back() {
    let (rabbit, broker) = setup().await;
    let (store, probe) = (Faulty::with("claim ping", Fault::Error), Probe::new());
    let container = probe.behind(store.once(), builder(&broker).queue(Queue::quorum("q")));
    let container = container.start().await.unwrap();
    broker.publisher().send(Destination::queue("q"), message("a", "")).await.unwrap();
    let health = until_state(&container, QueueState::Stalled).await;
    assert!(health.last_error.unwrap().error.contains("out of order"));

    rabbit.close_connections().await;
    let is_back_in_the_queue = || async { rabbit.ready("q").await == 1 };
    eventually("the message is back", is_back_in_the_queue).await;
    throughout(ms(1500), "the message stays in its queue", is_back_in_the_queue).await;
    assert_eq!(probe.calls.len(), 0);
    store.heal();
    probe.calls.at_least(1).await;
}
