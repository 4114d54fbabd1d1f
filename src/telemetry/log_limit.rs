//! Keeps an outage from flooding the log.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use crate::util::lock;

const LINES: u32 = 10;
const PERIOD: Duration = Duration::from_secs(30);

/// Lets a few lines through in each period. One more line counts the rest, when the period ends or
/// when this is dropped.
#[derive(Debug)]
pub(crate) struct LogLimit {
    period: Mutex<Period>,
    held_back: Arc<HeldBack>,
}

#[derive(Debug, Default)]
struct Period {
    end: Option<Instant>,
    lines: u32,
    /// The last line, if it was one that should not be repeated.
    last: Option<(Instant, String)>,
    summary: Option<AbortOnDropHandle<()>>,
}

#[derive(Debug)]
struct HeldBack {
    about: &'static str,
    queue: Option<String>,
    lines: Mutex<u64>,
}

impl HeldBack {
    fn log(&self) {
        let suppressed = std::mem::take(&mut *lock(&self.lines));
        if suppressed > 0 {
            let Self { about, queue, .. } = self;
            tracing::warn!(queue, suppressed, "more lines about {about} were held back");
        }
    }
}

impl LogLimit {
    /// `about` says what the lines are about, such as "failed messages".
    pub(crate) fn new(about: &'static str, queue: Option<&str>) -> Self {
        let held_back = HeldBack { about, queue: queue.map(str::to_owned), lines: 0.into() };
        Self { period: Mutex::default(), held_back: Arc::new(held_back) }
    }

    /// Whether a line may be logged now.
    pub(crate) fn admit(&self) -> bool {
        let (mut period, now) = (lock(&self.period), Instant::now());
        let end = period.end.filter(|&end| now < end).unwrap_or_else(|| {
            self.held_back.log();
            (period.lines, period.summary) = (0, None);
            now + PERIOD
        });
        period.end = Some(end);
        if period.lines < LINES {
            period.lines += 1;
            return true;
        }
        *lock(&self.held_back.lines) += 1;
        period.summary.get_or_insert_with(|| {
            let held_back = Arc::clone(&self.held_back);
            AbortOnDropHandle::new(tokio::spawn(async move {
                sleep_until(end).await;
                held_back.log();
            }))
        });
        false
    }

    /// Many workers meet the same error, which must not use up the lines that the next one needs.
    /// It is repeated once in each period.
    pub(crate) fn admit_unless_repeated(&self, text: &str) -> bool {
        let is_recent = |(at, last): &(Instant, String)| last == text && at.elapsed() < PERIOD;
        let repeated = lock(&self.period).last.as_ref().is_some_and(is_recent);
        let admitted = !repeated && self.admit();
        if admitted {
            lock(&self.period).last = Some((Instant::now(), text.to_owned()));
        }
        admitted
    }

    /// The next line is news, whatever it says.
    pub(crate) fn forget(&self) {
        lock(&self.period).last = None;
    }
}

impl Drop for LogLimit {
    fn drop(&mut self) {
        self.held_back.log();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_cut_short_and_counted_though_no_line_follows() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_ansi(false);
        let subscriber = subscriber.with_writer(file.reopen().unwrap()).finish();
        let _logging = tracing::subscriber::set_default(subscriber);
        let log = || std::fs::read_to_string(&file).unwrap();
        let flood = |limit: &LogLimit, lines| (0..lines).filter(|_| limit.admit()).count();

        let limit = LogLimit::new("floods", Some("q"));
        assert_eq!((flood(&limit, 1000), log()), (10, String::new()));
        tokio::time::sleep(PERIOD * 2).await;
        assert!(log().contains(r#"floods were held back queue="q" suppressed=990"#), "{}", log());

        assert_eq!(flood(&limit, 15), 10);
        drop(limit);
        assert!(log().ends_with("suppressed=5\n") && log().lines().count() == 2, "{}", log());
    }
}
