//! A listener that does as its message says, behind any of the stores.

use std::{any::Any, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use harness::{PATIENCE, eventually, within};
use rabbit_listener::{
    ContainerBuilder, Delivery, Failure, HasListener, Message, Next,
    idempotency::{Claim, ClaimOutcome, Idempotent, MemoryStore, Store},
    testing::{self, Fate, Report, TestContainer},
};
use tokio::{sync::Semaphore, task::JoinHandle};

use crate::support::Seen;

/// A message whose body tells a [`Probe`] what to do.
pub(super) fn message(id: &str, orders: &str) -> Message {
    Message::text(orders).with_id(id)
}

#[derive(Clone)]
pub(super) struct Probe {
    /// The body of each call.
    pub(super) calls: Seen<String>,
    /// The failure of each attempt, whether or not it reached the listener.
    pub(super) failures: Seen<String>,
    gate: Arc<Semaphore>,
}

impl Probe {
    pub(super) fn new() -> Self {
        Self { calls: Seen::new(), failures: Seen::new(), gate: Arc::new(Semaphore::new(0)) }
    }

    /// Follows each word of the body: `hold`, `fail`, `panic` or `reply`. Others do nothing.
    pub(super) fn call(
        &self,
        delivery: Delivery,
    ) -> BoxFuture<'static, Result<Option<Message>, Failure>> {
        let probe = self.clone();
        async move {
            let orders = delivery.to_text()?;
            probe.calls.push(orders.to_string());
            for order in orders.split(' ') {
                match order {
                    "hold" => drop(probe.gate.acquire().await),
                    "fail" => return Err(Failure::permanent("told to fail")),
                    "panic" => panic!("told to panic"),
                    "reply" => return Ok(Some(Message::text(&*orders).with_header("n", 7))),
                    _ => {}
                }
            }
            Ok(None)
        }
        .boxed()
    }

    /// Ends every `hold`, now and later.
    pub(super) fn let_go(&self) {
        self.gate.close();
    }

    /// Adds the middleware that fills `failures`.
    pub(super) fn watch(&self, builder: ContainerBuilder) -> ContainerBuilder {
        let failures = self.failures.clone();
        builder.middleware(move |delivery: Delivery, next: Next| {
            let failures = failures.clone();
            async move { next.run(&delivery).await.inspect_err(|why| failures.push(why.to_string())) }
        })
    }

    pub(super) fn behind(
        &self,
        once: Idempotent,
        builder: ContainerBuilder,
    ) -> ContainerBuilder<HasListener> {
        let probe = self.clone();
        self.watch(builder).middleware(once).handler(move |delivery| probe.call(delivery))
    }

    pub(super) fn desk(&self, once: Idempotent) -> Desk {
        Desk::new(self.behind(once, testing::builder()))
    }

    /// Waits for more failures than the default policy has attempts, so a retry would have parked
    /// it.
    pub(super) async fn until_held_for(&self, reason: &str) {
        eventually(&format!("five attempts have failed with {reason:?}"), || async {
            self.failures.all().iter().filter(|failure| failure.contains(reason)).count() >= 5
        })
        .await;
    }
}

/// A [`TestContainer`] that can take several messages at once.
pub(super) struct Desk(pub(super) Arc<TestContainer>);

impl Desk {
    pub(super) fn new(builder: ContainerBuilder<HasListener>) -> Self {
        Self(Arc::new(TestContainer::new(builder).unwrap()))
    }

    pub(super) fn start(&self, message: Message) -> JoinHandle<Report> {
        let container = Arc::clone(&self.0);
        tokio::spawn(async move { container.deliver(message).await })
    }

    pub(super) async fn deliver(&self, message: Message) -> Report {
        within(PATIENCE, self.0.deliver(message)).await
    }

    pub(super) async fn ack(&self, message: Message) {
        let report = self.deliver(message).await;
        assert_eq!(report.fate, Fate::Acked, "{report:?}");
    }
}

pub(super) async fn fate(started: JoinHandle<Report>) -> Fate {
    within(PATIENCE, started).await.unwrap().fate
}

#[derive(Clone, Copy)]
pub(super) struct Options {
    pub(super) consumer: &'static str,
    /// Keys by this header, and lets messages without it through.
    pub(super) optional_header: Option<&'static str>,
}

pub(super) const PLAIN: Options = Options { consumer: "c", optional_header: None };

/// Applies [`Options`] to an `Idempotent` or an `Inbox`.
macro_rules! keyed {
    ($once:expr, $options:expr) => {
        match $options.optional_header {
            Some(name) => $once
                .key_by(move |delivery| delivery.headers().get_str(name).map(str::to_owned))
                .allow_missing_key(),
            None => $once,
        }
    };
}

type Install = dyn Fn(&Probe, Options, ContainerBuilder) -> ContainerBuilder<HasListener>;

/// One store, and a probe that any number of containers share.
pub(super) struct Rig {
    pub(super) probe: Probe,
    install: Box<Install>,
    _server: Box<dyn Any>,
}

impl Rig {
    pub(super) async fn memory() -> Self {
        Self::store(MemoryStore::new(), ())
    }

    pub(super) fn store(store: impl Store + Clone, server: impl Any) -> Self {
        let install = move |probe: &Probe, options: Options, builder| {
            probe.behind(keyed!(Idempotent::new(options.consumer, store.clone()), options), builder)
        };
        Self { probe: Probe::new(), install: Box::new(install), _server: Box::new(server) }
    }

    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(super) async fn inbox<DB: rabbit_listener::idempotency::InboxDatabase>(
        pool: sqlx::Pool<DB>,
        server: impl Any,
    ) -> Self {
        use rabbit_listener::idempotency::Inbox;
        Inbox::new("", pool.clone()).with_timeout(PATIENCE).set_up().await.unwrap();
        let install =
            move |probe: &Probe, options: Options, builder| {
                let inbox = keyed!(Inbox::new(options.consumer, pool.clone()), options);
                let (builder, probe) = (probe.watch(builder), probe.clone());
                builder.handler(inbox.handler(move |_: &mut DB::Connection, delivery: Delivery| {
                    probe.call(delivery)
                }))
            };
        Self { probe: Probe::new(), install: Box::new(install), _server: Box::new(server) }
    }

    pub(super) fn builder(
        &self,
        options: Options,
        builder: ContainerBuilder,
    ) -> ContainerBuilder<HasListener> {
        (self.install)(&self.probe, options, builder)
    }

    /// Each one stands for a process: it shares only the store with the others.
    pub(super) fn desk(&self, options: Options) -> Desk {
        Desk::new(self.builder(options, testing::builder()))
    }
}

/// Checks that a claim which does not hold its key cannot disturb the one that does.
pub(super) async fn only_the_holder_counts(store: &impl Store, stale: &Claim, holder: &Claim) {
    let another = Claim::new(holder.key().to_vec());
    assert!(!store.renew(stale).await.unwrap());
    assert!(!store.finish(stale, "stale".into()).await.unwrap());
    store.release(stale).await.unwrap();
    assert_eq!(store.claim(&another).await.unwrap(), ClaimOutcome::Running);

    assert!(store.renew(holder).await.unwrap());
    assert!(store.finish(holder, "fresh".into()).await.unwrap());
    store.finish(stale, "stale".into()).await.unwrap();
    store.release(holder).await.unwrap();
    assert_eq!(store.claim(&another).await.unwrap(), ClaimOutcome::Finished("fresh".into()));
}

/// Makes a module for each store, with a test of each of the functions.
macro_rules! on_each {
    (@ $fixture:expr, [$($test:ident,)*]) => {$(
        #[tokio::test]
        async fn $test() {
            super::$test($fixture.await).await;
        }
    )*};
    ($tests:tt $($(#[$gate:meta])* $store:ident = $fixture:expr;)*) => {$(
        $(#[$gate])*
        mod $store {
            crate::idempotency::rig::on_each!(@ $fixture, $tests);
        }
    )*};
}
pub(super) use on_each;
