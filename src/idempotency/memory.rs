//! A bounded store in this process.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::Instant;

use super::{Claim, ClaimOutcome, DEFAULT_RETENTION, Store, StoreError};
use crate::util::lock;

/// Keeps keys in this process, so it forgets them at a restart and other replicas do not see them.
/// Clones share their keys and their limits.
///
/// When it is full, it forgets the oldest finished keys before their time, and warns once; a
/// duplicate of one of those runs again. It never forgets a running key: if those alone fill it,
/// new messages wait.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Table>>);

struct Table {
    capacity: usize,
    max_bytes: usize,
    retention: Duration,
    slots: HashMap<Arc<[u8]>, Slot>,
    /// Oldest first.
    finished: VecDeque<(Instant, Arc<[u8]>)>,
    /// Of the finished keys and their records.
    bytes: usize,
    has_warned: bool,
}

/// It has no `u128` and no `Bytes`, which would double its size.
enum Slot {
    Held([u8; 16]),
    Finished(Box<[u8]>),
}

impl Default for Table {
    fn default() -> Self {
        Self {
            capacity: 100_000,
            max_bytes: 64 << 20,
            retention: DEFAULT_RETENTION,
            slots: HashMap::new(),
            finished: VecDeque::new(),
            bytes: 0,
            has_warned: false,
        }
    }
}

impl MemoryStore {
    /// An empty store with the default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how many keys it holds, at least one. The default is 100,000.
    #[must_use]
    pub fn with_capacity(self, keys: usize) -> Self {
        lock(&self.0).capacity = keys.max(1);
        self
    }

    /// Sets how many bytes of finished keys and their replies it holds. The default is 64 MiB. The
    /// newest is kept whatever its size.
    #[must_use]
    pub fn with_max_bytes(self, bytes: usize) -> Self {
        lock(&self.0).max_bytes = bytes;
        self
    }

    /// Sets how long a finished key is kept while there is room. The default is 24 hours.
    #[must_use]
    pub fn with_retention(self, retention: Duration) -> Self {
        lock(&self.0).retention = retention;
        self
    }
}

impl Table {
    fn forget_oldest(&mut self) {
        if let Some((_, key)) = self.finished.pop_front()
            && let Some(Slot::Finished(record)) = self.slots.remove(&key)
        {
            self.bytes -= key.len() + record.len();
        }
    }

    fn expire(&mut self, now: Instant) {
        while self.finished.front().is_some_and(|(at, _)| now - *at >= self.retention) {
            self.forget_oldest();
        }
    }

    fn evict_while(&mut self, is_full: impl Fn(&Self) -> bool) {
        while is_full(self) && !self.finished.is_empty() {
            self.forget_oldest();
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    "the idempotency store is full, and forgets its oldest keys before their retention time"
                );
            }
        }
    }

    fn is_held_by(&self, claim: &Claim) -> bool {
        matches!(self.slots.get(&claim.key[..]), Some(Slot::Held(token)) if *token == claim.token().to_le_bytes())
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn lease(&self) -> Option<Duration> {
        None
    }

    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        let mut table = lock(&self.0);
        table.expire(Instant::now());
        match table.slots.get(&claim.key[..]) {
            Some(Slot::Held(_)) => return Ok(ClaimOutcome::Running),
            Some(Slot::Finished(record)) => {
                return Ok(ClaimOutcome::Finished(record.clone().into()));
            }
            None => {}
        }
        table.evict_while(|table| table.slots.len() >= table.capacity);
        if table.slots.len() >= table.capacity {
            return Err(format!("all its {} keys belong to running calls", table.capacity).into());
        }
        table.slots.insert(claim.key[..].into(), Slot::Held(claim.token().to_le_bytes()));
        Ok(ClaimOutcome::Acquired)
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        Ok(lock(&self.0).is_held_by(claim))
    }

    async fn finish(&self, claim: &Claim, record: Bytes) -> Result<bool, StoreError> {
        let mut table = lock(&self.0);
        let key = match table.slots.get_key_value(&claim.key[..]) {
            Some((key, Slot::Held(token))) if *token == claim.token().to_le_bytes() => {
                Arc::clone(key)
            }
            Some((_, Slot::Held(_))) => return Ok(false),
            Some((_, Slot::Finished(_))) => return Ok(true),
            None => claim.key[..].into(),
        };
        table.bytes += key.len() + record.len();
        table.slots.insert(Arc::clone(&key), Slot::Finished(record[..].into()));
        table.evict_while(|table| table.bytes > table.max_bytes);
        table.finished.push_back((Instant::now(), key));
        Ok(true)
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        let mut table = lock(&self.0);
        if table.is_held_by(claim) {
            table.slots.remove(&claim.key[..]);
        }
        Ok(())
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = lock(&self.0).slots.len();
        f.debug_struct("MemoryStore").field("keys", &keys).finish_non_exhaustive()
    }
}
