//! The life of a claim: taken, renewed, and then recorded or released, however its call ends.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Mutex, Weak, mpsc},
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{FutureExt, future::poll_immediate};
use tokio::runtime::Handle;

use super::{Claim, ClaimOutcome, Store, StoreError, outage::Outage, still_running};
use crate::{
    Delivery, Failure,
    listener::Threads,
    util::{lock, persist},
};

/// How long a record that the store did not take is offered again.
const RECORD_PATIENCE: Duration = Duration::from_secs(60 * 60);
/// Bounds memory under a store that grants claims but refuses records.
const MAX_UNRECORDED: usize = 1024;

/// A store, and the claims that this process has in it.
pub(super) struct Claims {
    store: Box<dyn Store>,
    lease: Option<Duration>,
    open: Mutex<Open>,
    outage: Outage,
}

#[derive(Default)]
struct Open {
    /// By token.
    leased: HashMap<u128, Leased>,
    /// The records of calls that have succeeded, until the store takes them.
    unrecorded: HashMap<Bytes, Bytes>,
    /// Dropping it ends the thread that times renewals.
    renewer: Option<mpsc::Sender<()>>,
}

struct Leased {
    hold: Hold,
    since: Instant,
}

/// A claim, and what any task or thread needs to act on it.
#[derive(Clone)]
struct Hold {
    claim: Claim,
    timeout: Duration,
    runtime: Handle,
}

pub(super) enum Entry<'a> {
    First(Guard<'a>),
    Duplicate(Bytes),
}

impl Claims {
    pub(super) fn new(store: impl Store) -> Arc<Self> {
        Arc::new(Self {
            lease: store.lease(),
            store: Box::new(store),
            open: Mutex::default(),
            outage: Outage::default(),
        })
    }

    pub(super) async fn ping(&self, timeout: Duration) -> Result<(), Failure> {
        ask(timeout, || self.store.ping()).await
    }

    pub(super) async fn enter<'a>(
        self: &'a Arc<Self>,
        key: Bytes,
        delivery: &'a Delivery,
        timeout: Duration,
    ) -> Result<Entry<'a>, Failure> {
        if let Some(record) = self.unrecorded(&key)? {
            return Ok(Entry::Duplicate(record));
        }
        self.outage.check()?;
        let hold = Hold { claim: Claim::new(key), timeout, runtime: Handle::current() };
        // A claim whose answer never comes may still have been granted, so the guard comes first.
        let mut guard = Guard { claims: self, delivery, hold, owes: Debt::Release };
        let outcome =
            self.outage.watch(ask(timeout, || self.store.claim(&guard.hold.claim))).await?;
        let entry = match outcome {
            ClaimOutcome::Acquired => {
                self.keep_alive(&guard.hold)?;
                return Ok(Entry::First(guard));
            }
            ClaimOutcome::Running => Err(still_running()),
            ClaimOutcome::Finished(record) => Ok(Entry::Duplicate(record)),
        };
        guard.owes = Debt::Nothing;
        entry
    }

    fn unrecorded(&self, key: &[u8]) -> Result<Option<Bytes>, Failure> {
        let open = lock(&self.open);
        match open.unrecorded.get(key) {
            None if open.unrecorded.len() >= MAX_UNRECORDED => Err(Failure::unavailable(
                "the idempotency store has yet to take the records of earlier messages",
            )),
            record => Ok(record.cloned()),
        }
    }

    fn keep_alive(self: &Arc<Self>, hold: &Hold) -> Result<(), Failure> {
        let Some(lease) = self.lease else { return Ok(()) };
        let mut open = lock(&self.open);
        if open.renewer.is_none() {
            let period = (lease / 4).max(Duration::from_millis(1));
            let renewer = start_renewer(Arc::downgrade(self), period);
            open.renewer = Some(renewer.map_err(Failure::unavailable)?);
        }
        let leased = Leased { hold: hold.clone(), since: Instant::now() };
        open.leased.insert(hold.claim.token(), leased);
        Ok(())
    }

    fn let_lapse(&self, claim: &Claim) {
        if self.lease.is_some() {
            lock(&self.open).leased.remove(&claim.token());
        }
    }

    fn renew_older_than(self: &Arc<Self>, age: Duration) {
        let mut open = lock(&self.open);
        if open.leased.is_empty() {
            // No thread stays behind a container that has stopped.
            open.renewer = None;
        }
        let due: Vec<_> = (open.leased.values())
            .filter(|leased| leased.since.elapsed() >= age)
            .map(|leased| leased.hold.clone())
            .collect();
        drop(open);
        for Hold { claim, timeout, runtime } in due {
            let claims = Arc::clone(self);
            runtime.spawn(async move {
                match ask(timeout, || claims.store.renew(&claim)).await {
                    Ok(true) => {}
                    Ok(false) => claims.let_lapse(&claim),
                    Err(error) => tracing::debug!(%error, "a claim was not renewed"),
                }
            });
        }
    }

    async fn finish(&self, hold: &Hold, record: &Bytes) -> Result<(), Failure> {
        if !ask(hold.timeout, || self.store.finish(&hold.claim, record.clone())).await? {
            tracing::warn!(
                key = ?hold.claim.key,
                "a claim expired and was taken over during its call, so the message may take effect twice"
            );
        }
        Ok(())
    }

    async fn release(&self, hold: &Hold) {
        if let Err(error) = ask(hold.timeout, || self.store.release(&hold.claim)).await {
            tracing::debug!(%error, "a claim was not released, and is left to expire");
        }
    }

    fn finish_later(self: &Arc<Self>, hold: Hold, record: Bytes) {
        lock(&self.open).unrecorded.insert(hold.claim.key.clone(), record.clone());
        let claims = Arc::clone(self);
        hold.runtime.clone().spawn(async move {
            if let Err(error) = persist(RECORD_PATIENCE, || claims.finish(&hold, &record)).await {
                tracing::error!(
                    key = ?hold.claim.key,
                    %error,
                    "a handled message was never recorded, so a duplicate of it would run"
                );
            }
            claims.let_lapse(&hold.claim);
            lock(&claims.open).unrecorded.remove(hold.claim.key());
        });
    }

    /// Until then the claim is renewed as before.
    fn release_after(self: &Arc<Self>, threads: Threads, hold: Hold) {
        let claims = Arc::clone(self);
        hold.runtime.clone().spawn(async move {
            threads.ended().await;
            claims.let_lapse(&hold.claim);
            claims.release(&hold).await;
        });
    }

    fn release_later(self: &Arc<Self>, hold: Hold) {
        // A claim with no lease must not depend on a runtime that may be shutting down.
        if self.lease.is_none() && self.store.release(&hold.claim).now_or_never().is_some() {
            return;
        }
        let claims = Arc::clone(self);
        hold.runtime.clone().spawn(async move { claims.release(&hold).await });
    }
}

/// A thread keeps the time, because a listener that blocks one of tokio's threads can hold up the
/// timers of all of them. A task spawned from outside wakes an idle one.
fn start_renewer(claims: Weak<Claims>, period: Duration) -> std::io::Result<mpsc::Sender<()>> {
    let (alive, ended) = mpsc::channel();
    thread::Builder::new().name("claim-renewer".to_owned()).spawn(move || {
        while ended.recv_timeout(period) == Err(mpsc::RecvTimeoutError::Timeout)
            && let Some(claims) = claims.upgrade()
        {
            claims.renew_older_than(period);
        }
    })?;
    Ok(alive)
}

/// Calls the store. An error, a panic and silence all mean that it is unavailable.
async fn ask<T, F>(timeout: Duration, call: impl FnOnce() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, StoreError>>,
{
    let mut call = pin!(Failure::catching(async { call().await.map_err(Failure::retry) }));
    // A store that answers at once needs no timer.
    let answer = match poll_immediate(&mut call).await {
        Some(answer) => answer,
        None => (tokio::time::timeout(timeout, call).await)
            .unwrap_or_else(|_| Err(Failure::retry(format!("no answer within {timeout:?}")))),
    };
    answer.map_err(|error| Failure::unavailable(format!("the idempotency store failed: {error}")))
}

/// What the store has yet to be told.
enum Debt {
    Nothing,
    Release,
    Record(Bytes),
}

/// A claim that may be held. What it owes the store when it is dropped is paid in the background.
pub(super) struct Guard<'a> {
    claims: &'a Arc<Claims>,
    delivery: &'a Delivery,
    hold: Hold,
    owes: Debt,
}

impl Guard<'_> {
    /// This cannot fail the message: the effect has happened, and only an ack keeps it from coming
    /// again.
    pub(super) async fn finish(mut self, record: Bytes) {
        self.owes = Debt::Record(record.clone());
        match self.claims.finish(&self.hold, &record).await {
            Ok(()) => self.owes = Debt::Nothing,
            Err(error) => tracing::warn!(%error, "a handled message will be recorded later"),
        }
    }

    pub(super) async fn release(mut self) {
        if self.delivery.running_threads().is_none() {
            self.claims.release(&self.hold).await;
            self.owes = Debt::Nothing;
        }
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.owes, Debt::Nothing) {
            Debt::Record(record) => return self.claims.finish_later(self.hold.clone(), record),
            Debt::Release => match self.delivery.running_threads() {
                // A `blocking` function outlives its call, and is still at work on this key.
                Some(threads) => return self.claims.release_after(threads, self.hold.clone()),
                None => self.claims.release_later(self.hold.clone()),
            },
            Debt::Nothing => {}
        }
        self.claims.let_lapse(&self.hold.claim);
    }
}
