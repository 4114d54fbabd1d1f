//! The idempotent receiver as middleware.

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;

use super::{
    DEFAULT_TIMEOUT, Store,
    claims::{Claims, Entry},
    key::Keys,
    record,
};
use crate::{Delivery, Failure, Middleware, Next};

/// Middleware that calls the listener once for each message id.
///
/// | the key is | the delivery |
/// |---|---|
/// | new | goes to the listener; success finishes the key, and failure frees it |
/// | finished | is acked without a call, and gets the first call's reply |
/// | held by a running call | waits, using up no retry |
/// | unknown, as the store is down | waits, using up no retry |
/// | missing | is parked, unless [allowed](Self::allow_missing_key) |
///
/// ```
/// # use rabbit_listener::{ContainerBuilder, idempotency::{Idempotent, MemoryStore}};
/// # fn example(builder: ContainerBuilder) {
/// builder
///     .queue("orders")
///     .middleware(Idempotent::new("shipping", MemoryStore::new()))
///     .handler(|order: String| async move { println!("shipping {order}") });
/// # }
/// ```
#[derive(Clone)]
pub struct Idempotent {
    keys: Keys,
    claims: Arc<Claims>,
    timeout: Duration,
}

impl Idempotent {
    /// Keys belong to `consumer`. Give the replicas of one listener the same name, and different
    /// listeners that may get the same message different names.
    pub fn new(consumer: impl AsRef<str>, store: impl Store) -> Self {
        let keys = Keys::new(consumer.as_ref());
        Self { keys, claims: Claims::new(store), timeout: DEFAULT_TIMEOUT }
    }

    /// Takes the key from `key` in place of the message id. `None` or an empty key is a missing
    /// one.
    #[must_use]
    pub fn key_by<K: AsRef<[u8]>>(
        mut self,
        key: impl Fn(&Delivery) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        self.keys.set_function(key);
        self
    }

    /// Lets a message with no key through unchecked, instead of parking it.
    #[must_use]
    pub fn allow_missing_key(mut self) -> Self {
        self.keys.allow_missing = true;
        self
    }

    /// Sets how long the store has for each answer. The default is 3 seconds.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

#[async_trait]
impl Middleware for Idempotent {
    async fn handle(&self, delivery: &Delivery, next: &Next) -> Result<(), Failure> {
        let Some(key) = self.keys.of(delivery)? else { return next.run(delivery).await };
        let guard = match delivery.excused(self.claims.enter(key, delivery, self.timeout)).await? {
            Entry::First(guard) => guard,
            Entry::Duplicate(record) => return record::replay(&record, delivery),
        };
        let result = next.run(delivery).await;
        match result {
            Ok(()) => delivery.excused(guard.finish(record::capture(delivery))).await,
            Err(_) => guard.release().await,
        }
        result
    }

    async fn ready(&self) -> Result<(), Failure> {
        self.claims.ping(self.timeout).await
    }
}

impl fmt::Debug for Idempotent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotent")
            .field("keys", &self.keys)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
