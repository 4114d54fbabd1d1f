//! Keeps an outage from flooding the log.

use std::{sync::Mutex, time::Duration};

use tokio::time::Instant;

use crate::util::lock;

const LINES: u32 = 10;
const PERIOD: Duration = Duration::from_secs(30);

/// Lets a few lines through in each period.
#[derive(Debug, Default)]
pub(crate) struct Throttle(Mutex<Period>);

#[derive(Debug, Default)]
struct Period {
    start: Option<Instant>,
    lines: u32,
    suppressed: u64,
    /// The last line, if it was one that should not be repeated.
    last: Option<(Instant, String)>,
}

impl Throttle {
    /// If a line may be logged now, how many were suppressed since the last one.
    pub(crate) fn admit(&self) -> Option<u64> {
        let mut period = lock(&self.0);
        if period.start.is_none_or(|start| start.elapsed() >= PERIOD) {
            (period.start, period.lines) = (Some(Instant::now()), 0);
        }
        if period.lines == LINES {
            period.suppressed += 1;
            return None;
        }
        period.lines += 1;
        Some(std::mem::take(&mut period.suppressed))
    }

    /// Many workers meet the same error, which must not use up the lines that the next one needs.
    /// It is repeated once in each period.
    pub(crate) fn admit_unless_repeated(&self, text: &str) -> Option<u64> {
        if lock(&self.0)
            .last
            .as_ref()
            .is_some_and(|(at, last)| last == text && at.elapsed() < PERIOD)
        {
            return None;
        }
        self.admit().inspect(|_| lock(&self.0).last = Some((Instant::now(), text.to_owned())))
    }

    /// The next line is news, whatever it says.
    pub(crate) fn forget(&self) {
        lock(&self.0).last = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_cut_short_and_counted() {
        let throttle = Throttle::default();
        assert_eq!((0..1000).filter_map(|_| throttle.admit()).count(), LINES as usize);
        tokio::time::advance(PERIOD).await;
        assert_eq!(throttle.admit(), Some(990));
    }
}
