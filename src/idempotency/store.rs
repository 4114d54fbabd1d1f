//! What the middleware asks of a store.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;

/// Why a [`Store`] could not answer. Messages wait until it can.
pub type StoreError = Box<dyn std::error::Error + Send + Sync>;

/// One attempt's bid for a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub(super) key: Bytes,
    token: u128,
}

impl Claim {
    /// A claim with a token of its own. The middleware makes these; a store's tests can too.
    pub fn new(key: impl Into<Bytes>) -> Self {
        Self { key: key.into(), token: uuid::Uuid::now_v7().as_u128() }
    }

    /// The key, with the consumer's name in it. It can be of any length and hold any byte.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// A number that tells this claim from every other on the same key.
    pub fn token(&self) -> u128 {
        self.token
    }
}

/// What a [`Claim`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimOutcome {
    /// The key was free, and the claim now holds it.
    Acquired,
    /// Another claim holds the key.
    Running,
    /// The key is finished, with this record.
    Finished(Bytes),
}

/// Where [`Idempotent`](super::Idempotent) keeps its keys. A key is free, held by one claim, or
/// finished.
///
/// Each method must be atomic. The middleware puts a deadline on it, may drop it at any await, and
/// may repeat any but `claim`. How long a finished key is kept is up to the store.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// How long a claim lasts unless it is renewed. `None` is for a store that ends with its
    /// process, whose claims need never expire.
    fn lease(&self) -> Option<Duration>;

    /// Takes the key if it is free. It must not wait for another claim to end.
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError>;

    /// Starts the lease again if `claim` holds the key, and returns whether it does.
    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError>;

    /// Marks the key finished if `claim` holds it or it is free. Returns `false`, and changes
    /// nothing, if another claim holds it. A key that is already finished keeps its record.
    async fn finish(&self, claim: &Claim, record: Bytes) -> Result<bool, StoreError>;

    /// Frees the key if `claim` holds it.
    async fn release(&self, claim: &Claim) -> Result<(), StoreError>;

    /// Checks that the store answers.
    async fn ping(&self) -> Result<(), StoreError> {
        Ok(())
    }
}

#[async_trait]
impl<S: Store + ?Sized> Store for Arc<S> {
    fn lease(&self) -> Option<Duration> {
        (**self).lease()
    }

    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        (**self).claim(claim).await
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        (**self).renew(claim).await
    }

    async fn finish(&self, claim: &Claim, record: Bytes) -> Result<bool, StoreError> {
        (**self).finish(claim, record).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        (**self).release(claim).await
    }

    async fn ping(&self) -> Result<(), StoreError> {
        (**self).ping().await
    }
}
