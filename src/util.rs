//! Small pieces that every layer needs: backoff, deadlines, locks and panics.

use std::{
    any::Any,
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

/// Jittered pauses between attempts, from 50 ms up to 3 s, without end.
#[derive(Debug)]
pub(crate) struct Backoff(ExponentialBackoff);

impl Default for Backoff {
    fn default() -> Self {
        // The jitter adds up to as much again.
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_delay(Self::LONGEST / 2)
            .with_jitter()
            .without_max_times();
        Self(pauses.build())
    }
}

impl Backoff {
    const LONGEST: Duration = Duration::from_secs(3);

    pub(crate) fn next_pause(&mut self) -> Duration {
        self.0.next().unwrap_or(Self::LONGEST)
    }

    pub(crate) async fn pause(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }
}

/// Repeats `attempt` until it succeeds or `patience` has run out. With no patience it runs once.
pub(crate) async fn persist<T, E, F>(
    patience: Duration,
    mut attempt: impl FnMut() -> F,
) -> Result<T, E>
where
    F: Future<Output = Result<T, E>>,
{
    let end = after(Instant::now(), patience);
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Err(_) if Instant::now() < end => {
                tokio::time::sleep_until(end.min(Instant::now() + backoff.next_pause())).await;
            }
            result => return result,
        }
    }
}

/// `start + wait`, without the panic that a wait such as `Duration::MAX` would cause.
pub(crate) fn after(start: Instant, wait: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    start + wait.min(CENTURY)
}

/// Sleeps for `wait`, or for ever if there is none. Costs nothing until it is polled.
pub(crate) async fn sleep_if_some(wait: Option<Duration>) {
    match wait {
        Some(wait) => tokio::time::sleep(wait).await,
        None => std::future::pending().await,
    }
}

/// Why a database does not answer in time, in a test.
pub(crate) const PAUSED_CLOCK: &str = "tokio's clock is paused, and jumps past every time limit \
    while a database works; test on the normal clock, where a `TestContainer` skips its waits too";

/// Whether a test has paused tokio's clock.
pub(crate) fn is_clock_paused() -> bool {
    let before = Instant::now();
    std::thread::sleep(Duration::from_micros(1));
    Instant::now() == before
}

/// No user code runs under our locks, so a poisoned one holds nothing half-changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It is nearly always the first, which costs far less to pop.
pub(crate) fn remove<T>(items: &mut VecDeque<T>, index: usize) -> Option<T> {
    if index == 0 { items.pop_front() } else { items.remove(index) }
}

pub(crate) fn panic_text(payload: &(dyn Any + Send)) -> &str {
    let literal = payload.downcast_ref::<&str>().copied();
    literal.or_else(|| payload.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message")
}

/// The longest start of `text` that has at most `bytes` bytes.
pub(crate) fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// The same cases on every run.
#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(5672), failure_persistence: None, ..Config::default() }
}
