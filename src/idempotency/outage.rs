//! Remembers that a store has stopped answering.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use crate::{Failure, util::lock};

/// A failure that took less than this is cheap to meet again, and may concern only its own key.
const SLOW: Duration = Duration::from_millis(750);
/// Covers the attempts that a worker makes before it reports itself stalled.
const REMEMBERED: Duration = Duration::from_millis(1500);

/// A worker reports a stall only after several failed attempts. If each of them waited out the
/// store's timeout, health would be late by as many timeouts.
#[derive(Debug, Default)]
pub(super) struct Outage {
    /// Spares a healthy store's calls the lock.
    suspected: AtomicBool,
    latest: Mutex<Option<(Instant, Failure)>>,
}

impl Outage {
    /// Fails at once if the store has just been slow to fail, and has not answered anyone since.
    pub(super) fn check(&self) -> Result<(), Failure> {
        if self.suspected.load(Relaxed)
            && let Some((at, failure)) = &*lock(&self.latest)
            && at.elapsed() < REMEMBERED
        {
            return Err(failure.clone());
        }
        Ok(())
    }

    /// Awaits a request to the store, and notes how it went.
    pub(super) async fn watch<T>(
        &self,
        request: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let began = Instant::now();
        let answer = request.await;
        match &answer {
            Ok(_) if self.suspected.load(Relaxed) => self.suspected.store(false, Relaxed),
            Err(failure) if began.elapsed() >= SLOW => {
                *lock(&self.latest) = Some((Instant::now(), failure.clone()));
                self.suspected.store(true, Relaxed);
            }
            _ => {}
        }
        answer
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn only_a_recent_slow_failure_with_no_answer_since_keeps_a_call_from_asking(
            requests in prop::collection::vec((0..2000_u64, any::<bool>()), 1..20),
        ) {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
                let (outage, mut closed_until) = (Outage::default(), Instant::now());
                for (millis, answers) in requests {
                    let took = Duration::from_millis(millis);
                    let request = async {
                        tokio::time::advance(took).await;
                        if answers { Ok(()) } else { Err(Failure::unavailable("down")) }
                    };
                    assert_eq!(outage.watch(request).await.is_ok(), answers);
                    if answers {
                        closed_until = Instant::now();
                    } else if took >= SLOW {
                        closed_until = Instant::now() + REMEMBERED;
                    }
                    assert_eq!(outage.check().is_err(), Instant::now() < closed_until);
                }
            });
        }
    }
}
