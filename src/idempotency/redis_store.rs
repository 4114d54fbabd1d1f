//! A store on Redis, shared by all replicas.

use std::{
    any::TypeId,
    fmt,
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use bytes::Bytes;
use redis::{
    FromRedisValue, RedisError, Script, ToRedisArgs,
    aio::{ConnectionLike, ConnectionManager, MultiplexedConnection},
};

use super::{Claim, ClaimOutcome, DEFAULT_RETENTION, Store, StoreError, expiry_millis};
use crate::util::lock;

const PREFIX: &[u8] = b"rabbit-listener:";
const RUNNING: &str = "running:";
const DONE: &[u8] = b"done:";
/// Many calls meet the same replica at once, and must not each end the connection that follows.
const BETWEEN_HANG_UPS: Duration = Duration::from_secs(1);

/// Each script sees the key's `value`, and `mine`, the value that this claim writes.
macro_rules! scripts {
    ($($name:ident = $body:literal;)*) => {$(
        static $name: LazyLock<Script> = LazyLock::new(|| {
            Script::new(concat!("local value, mine = redis.call('GET', KEYS[1]), ARGV[1]\n", $body))
        });
    )*};
}
scripts! {
    CLAIM = "
        if value and value ~= mine then return value end
        redis.call('SET', KEYS[1], mine, 'PX', ARGV[2])
        return false";
    RENEW = "return value == mine and redis.call('PEXPIRE', KEYS[1], ARGV[2]) or 0";
    FINISH = "
        if value and value ~= mine then return value:sub(1, 5) == 'done:' and 1 or 0 end
        redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
        return 1";
    RELEASE = "return value == mine and redis.call('DEL', KEYS[1]) or 0";
}

/// Keeps keys in Redis, at two round trips for a new message and one for a duplicate. Keys are as
/// durable as the server is: one that it evicts, or loses in a restart or a failover, can run
/// again.
///
/// It takes your own [`redis`](super::redis) connection, so TLS and credentials are yours to
/// choose. Use a kind that reconnects, such as [`ConnectionManager`] or a cluster connection.
/// If its server turns out to be a replica, the store ends the connection, so that the next one
/// reaches the primary that now has the address.
///
/// ```no_run
/// # use rabbit_listener::idempotency::{Idempotent, RedisStore, redis};
/// # async fn example() -> redis::RedisResult<()> {
/// let connection = redis::Client::open("redis://localhost")?.get_connection_manager().await?;
/// let once = Idempotent::new("shipping", RedisStore::new(connection));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore<C = ConnectionManager> {
    connection: C,
    lease: Duration,
    retention: Duration,
    hung_up: Arc<Mutex<Option<Instant>>>,
}

impl<C: ConnectionLike + Clone> RedisStore<C> {
    /// A store on `connection`.
    pub fn new(connection: C) -> Self {
        Self {
            connection,
            lease: Duration::from_secs(30),
            retention: DEFAULT_RETENTION,
            hung_up: Arc::default(),
        }
    }

    /// Sets how long the claim of a crashed process holds up its message. A live process renews its
    /// claims four times in this period. The default is 30 seconds, and the least is 100
    /// milliseconds.
    #[must_use]
    pub fn with_lease(self, lease: Duration) -> Self {
        Self { lease: lease.max(Duration::from_millis(100)), ..self }
    }

    /// Sets how long a finished key is kept. The default is 24 hours.
    #[must_use]
    pub fn with_retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }
}

impl<C: ConnectionLike + Clone + 'static> RedisStore<C> {
    async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        claim: &Claim,
        arguments: impl ToRedisArgs,
    ) -> Result<T, StoreError> {
        let mut call = script.key([PREFIX, claim.key()].concat());
        call.arg(format!("{RUNNING}{:032x}", claim.token())).arg(arguments);
        let answer = call.invoke_async(&mut self.connection.clone()).await;
        if answer.as_ref().is_err_and(is_from_replica) {
            self.hang_up().await;
        }
        Ok(answer?)
    }

    /// A primary that is demoted keeps its clients, and redis-rs connects again only when the
    /// server has closed the connection.
    async fn hang_up(&self) {
        let never_reconnects = TypeId::of::<C>() == TypeId::of::<MultiplexedConnection>();
        {
            let mut latest = lock(&self.hung_up);
            if never_reconnects || latest.is_some_and(|at| at.elapsed() < BETWEEN_HANG_UPS) {
                return;
            }
            *latest = Some(Instant::now());
        }
        // If this fails, the connection is gone already.
        let _ = redis::cmd("QUIT").exec_async(&mut self.connection.clone()).await;
    }
}

fn is_from_replica(error: &RedisError) -> bool {
    // Before Redis 7, a script's error has the general code, and its own only in the text.
    matches!(error.code(), Some("READONLY" | "MASTERDOWN"))
        || error.detail().is_some_and(|detail| detail.contains("-READONLY "))
}

#[async_trait]
impl<C: ConnectionLike + Clone + Send + Sync + 'static> Store for RedisStore<C> {
    fn lease(&self) -> Option<Duration> {
        Some(self.lease)
    }

    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        let found: Option<Vec<u8>> = self.run(&CLAIM, claim, expiry_millis(self.lease)).await?;
        match found.map(Bytes::from) {
            None => Ok(ClaimOutcome::Acquired),
            Some(value) if value.starts_with(RUNNING.as_bytes()) => Ok(ClaimOutcome::Running),
            Some(value) if value.starts_with(DONE) => {
                Ok(ClaimOutcome::Finished(value.slice(DONE.len()..)))
            }
            Some(_) => Err(format!("another program has written the key {:?}", claim.key).into()),
        }
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.run(&RENEW, claim, expiry_millis(self.lease)).await
    }

    async fn finish(&self, claim: &Claim, record: Bytes) -> Result<bool, StoreError> {
        self.run(&FINISH, claim, ([DONE, &record].concat(), expiry_millis(self.retention))).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.run(&RELEASE, claim, None::<i64>).await
    }

    async fn ping(&self) -> Result<(), StoreError> {
        Ok(redis::cmd("PING").exec_async(&mut self.connection.clone()).await?)
    }
}

impl<C> fmt::Debug for RedisStore<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("lease", &self.lease)
            .field("retention", &self.retention)
            .finish_non_exhaustive()
    }
}
