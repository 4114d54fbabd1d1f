//! Tells of an outage of the user's sends and requests once, however many channels meet it.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::{
    Error,
    connection::Link,
    telemetry::{LogLimit, Trouble},
    util::{Backoff, lock},
};

/// How often a connection that is kept open is looked at.
const LOOK_EVERY: Duration = Duration::from_millis(500);

pub(super) struct OutageLog {
    /// A failure has been logged, and its end has not.
    open: AtomicBool,
    lines: LogLimit,
    trouble: Mutex<Option<Trouble>>,
}

impl OutageLog {
    pub(super) fn new() -> Self {
        let lines = LogLimit::new("outages of the publisher", None);
        Self { open: false.into(), lines, trouble: Mutex::default() }
    }

    pub(super) fn failed(&self, cause: &Error) {
        let error = cause.to_string();
        Trouble::record(&mut lock(&self.trouble), &error, self.open.load(Relaxed));
        if self.lines.admit_unless_repeated(&error) {
            self.open.store(true, Relaxed);
            tracing::warn!(error, "the publisher cannot send; sends wait until their timeout");
        }
    }

    pub(super) fn recovered(&self) {
        if self.open.swap(false, Relaxed) {
            Trouble::end(&mut lock(&self.trouble));
            self.lines.forget();
            tracing::info!("the publisher is sending again");
        }
    }

    pub(super) fn trouble(&self) -> Option<Trouble> {
        lock(&self.trouble).clone()
    }

    /// Keeps `link` connected though nothing is sent. `tried` is set after the first attempt.
    pub(super) async fn keep_connected(self: Arc<Self>, link: Arc<Link>, tried: Arc<AtomicBool>) {
        let mut backoff = None::<Backoff>;
        loop {
            let connected = link.connection().await.map(drop);
            tried.store(true, Relaxed);
            match connected {
                Ok(()) => {
                    backoff.take().inspect(|_| self.recovered());
                    tokio::time::sleep(LOOK_EVERY).await;
                }
                Err(cause) => {
                    self.failed(&cause);
                    backoff.get_or_insert_default().pause().await;
                }
            }
        }
    }
}
