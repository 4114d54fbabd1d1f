//! Waiting for a condition instead of for a time.

use std::{panic::Location, time::Duration};

use tokio::time::{Instant, sleep, timeout};

/// How long the harness waits for anything, unless told otherwise.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls `condition` until it holds. Panics, naming `what`, after [`PATIENCE`].
#[track_caller]
pub fn eventually<F: Future<Output = bool>>(
    what: &str,
    condition: impl FnMut() -> F,
) -> impl Future<Output = ()> {
    eventually_within(PATIENCE, what, condition)
}

/// Polls `condition` until it holds. Panics, naming `what`, after `limit`.
#[track_caller]
pub fn eventually_within<F: Future<Output = bool>>(
    limit: Duration,
    what: &str,
    mut condition: impl FnMut() -> F,
) -> impl Future<Output = ()> {
    let caller = Location::caller();
    async move {
        let poll = async {
            // Most conditions hold soon. The rest must not take the CPU from what they wait for.
            let mut pause = Duration::from_millis(5);
            while !condition().await {
                sleep(pause).await;
                pause = (pause * 2).min(Duration::from_millis(100));
            }
        };
        if timeout(limit, poll).await.is_err() {
            panic!("{caller}: gave up after {limit:?} waiting for: {what}");
        }
    }
}

/// Polls `condition` for the whole `period`, and panics, naming `what`, if it ever fails.
#[track_caller]
pub fn throughout<F: Future<Output = bool>>(
    period: Duration,
    what: &str,
    mut condition: impl FnMut() -> F,
) -> impl Future<Output = ()> {
    let caller = Location::caller();
    async move {
        let start = Instant::now();
        loop {
            let elapsed = start.elapsed();
            assert!(condition().await, "{caller}: untrue after {elapsed:?}: {what}");
            if elapsed >= period {
                return;
            }
            sleep(Duration::from_millis(50)).await;
        }
    }
}

/// Awaits `future`, and panics if it takes longer than `limit`.
#[track_caller]
pub fn within<F: IntoFuture>(limit: Duration, future: F) -> impl Future<Output = F::Output> {
    let caller = Location::caller();
    async move {
        let outcome = timeout(limit, future).await;
        outcome.unwrap_or_else(|_| panic!("{caller}: not finished within {limit:?}"))
    }
}
