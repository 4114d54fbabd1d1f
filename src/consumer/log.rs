//! What a queue's workers tell the log, and the cause that its health gives.

use std::{sync::Mutex, time::SystemTime};

use crate::{
    listener::Delivery,
    telemetry::{LogLimit, Trouble},
    util::lock,
};

pub(crate) struct QueueLog {
    queue: String,
    trouble: Mutex<Option<Trouble>>,
    outages: LogLimit,
    warnings: LogLimit,
    recoveries: LogLimit,
    failures: LogLimit,
}

impl QueueLog {
    pub(super) fn new(queue: &str) -> Self {
        let limit = |about| LogLimit::new(about, Some(queue));
        Self {
            queue: queue.to_owned(),
            trouble: Mutex::default(),
            outages: limit("outages"),
            warnings: limit("a slowed queue"),
            recoveries: limit("recoveries"),
            failures: limit("failed messages"),
        }
    }

    /// Records why the queue is unhealthy. `continuing` says that it already was. Returns whether
    /// this is news.
    pub(super) fn stalled(&self, error: &str, continuing: bool) -> bool {
        let mut trouble = lock(&self.trouble);
        let earlier = trouble.take().filter(|_| continuing);
        let news = earlier.as_ref().is_none_or(|earlier| earlier.error != error);
        *trouble = Some(Trouble {
            error: error.to_owned(),
            since: earlier.map_or_else(SystemTime::now, |earlier| earlier.since),
        });
        drop(trouble);
        if self.outages.admit_unless_repeated(error) {
            let queue = &self.queue;
            tracing::warn!(queue, error, "the queue is not being consumed; still trying");
        }
        news
    }

    pub(super) fn recovered(&self) {
        self.outages.forget();
        if self.recoveries.admit() {
            tracing::info!(queue = self.queue, "consuming again");
        }
    }

    /// Records and logs why the queue is slow, or may be about to stop.
    pub(super) fn slowed(&self, cause: &str) {
        if self.warnings.admit_unless_repeated(cause) {
            tracing::warn!(queue = self.queue, "{cause}");
        }
        *lock(&self.trouble) = Some(Trouble { error: cause.to_owned(), since: SystemTime::now() });
    }

    /// A message has left the queue without being handled.
    pub(super) fn failed(&self, delivery: &Delivery, error: &str, fate: &str) {
        if self.failures.admit() {
            let (queue, message_id) = (&self.queue, delivery.id());
            tracing::warn!(queue, message_id, error, "a message failed and was {fate}");
        }
    }

    pub(crate) fn trouble(&self) -> Option<Trouble> {
        lock(&self.trouble).clone()
    }
}
