//! What a queue's workers tell the log, and the cause that its health gives.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{
    listener::Delivery,
    message::Destination,
    message::carried,
    retry::{copy, queues},
    telemetry::{LogLimit, Trouble},
    util::lock,
};

pub(crate) struct QueueLog {
    queue: String,
    trouble: Mutex<Option<Trouble>>,
    outages: Arc<OutageLimits>,
    warnings: LogLimit,
    failures: LogLimit,
    delays: LogLimit,
    waits: LogLimit,
}

/// The partitions of a group have these together, since one lost connection stops them all.
pub(super) struct OutageLimits {
    starts: LogLimit,
    ends: LogLimit,
}

impl OutageLimits {
    pub(super) fn new(name: &str) -> Arc<Self> {
        let [starts, ends] =
            ["outages", "recoveries"].map(|about| LogLimit::new(about, Some(name)));
        Arc::new(Self { starts, ends })
    }
}

/// What has become of a message that failed.
#[derive(Clone, Copy)]
pub(super) enum Fate<'a> {
    Delayed(Duration),
    Parked(&'a Destination),
    Rejected,
    Discarded,
}

impl QueueLog {
    pub(super) fn new(queue: &str, outages: &Arc<OutageLimits>) -> Self {
        let limit = |about| LogLimit::new(about, Some(queue));
        Self {
            queue: queue.to_owned(),
            trouble: Mutex::default(),
            outages: Arc::clone(outages),
            warnings: limit("a slowed queue"),
            failures: limit("failed messages"),
            delays: limit("delayed retries"),
            waits: limit("calls that wait"),
        }
    }

    /// Records why the queue is unhealthy. `continuing` says that it already was. Returns whether
    /// this is news.
    pub(super) fn stalled(&self, error: &str, continuing: bool) -> bool {
        let news = self.record(error, continuing);
        if self.outages.starts.admit_unless_repeated(error) {
            let queue = &self.queue;
            tracing::warn!(queue, error, "the queue is not being consumed; still trying");
        }
        news
    }

    fn record(&self, error: &str, continuing: bool) -> bool {
        Trouble::record(&mut lock(&self.trouble), error, continuing)
    }

    pub(crate) fn recovered(&self) {
        Trouble::end(&mut lock(&self.trouble));
        self.outages.starts.forget();
        if self.outages.ends.admit() {
            tracing::info!(queue = self.queue, "consuming again");
        }
    }

    /// Records and logs why the queue is slow, or may be about to stop.
    pub(crate) fn slowed(&self, cause: &str) {
        if self.warnings.admit_unless_repeated(cause) {
            tracing::warn!(queue = self.queue, "{cause}");
        }
        self.record(cause, false);
    }

    /// Records and logs why no call starts for a while.
    pub(super) fn waiting(&self, what: &str, wait: Duration, error: &str) {
        // A wait that is much longer than the one before is news.
        let magnitude = wait.as_millis().checked_ilog(4);
        if self.waits.admit_unless_repeated(&format!("{what} {magnitude:?}")) {
            tracing::warn!(queue = self.queue, ?wait, error, "{what}");
        }
        self.record(&format!("{what} for {wait:?}: {error}"), false);
    }

    /// Something keeps failing, which is logged if it lasts.
    pub(crate) fn failing(&self, cause: &str, lasting: bool) {
        if lasting {
            self.stalled(cause, true);
        } else {
            self.record(cause, false);
        }
    }

    /// Logs the cause that was last recorded.
    pub(crate) fn still_stalled(&self) {
        self.trouble().inspect(|trouble| _ = self.stalled(&trouble.error, true));
    }

    /// A message has left the queue without being handled.
    pub(super) fn failed(&self, delivery: &Delivery, attempts: u32, error: &str, fate: Fate<'_>) {
        let (word, limit) = match fate {
            Fate::Delayed(_) => ("delayed for a retry", &self.delays),
            Fate::Parked(_) => ("parked", &self.failures),
            Fate::Rejected => ("rejected", &self.failures),
            Fate::Discarded => ("discarded", &self.failures),
        };
        if limit.admit() {
            let place = if let Fate::Parked(place) = fate { Some(place) } else { None };
            let wait = if let Fate::Delayed(wait) = fate { Some(wait) } else { None };
            tracing::warn!(
                queue = self.queue,
                message_id = delivery.id(),
                message_type = delivery.message_type(),
                routing_key = delivery.routing_key(),
                attempts,
                parking_queue = place.and_then(Destination::queue_name),
                parking_exchange =
                    place.map(Destination::exchange_name).filter(|it| !it.is_empty()),
                wait = wait.map(tracing::field::debug),
                error,
                "a message failed and was {word}"
            );
        }
        self.name_loop(delivery);
    }

    /// Reports a message that has been parked or rejected before, and has been dead-lettered back.
    fn name_loop(&self, delivery: &Delivery) {
        let (queue, headers) = (self.queue.as_str(), delivery.headers());
        let delays = queues::delay_queue_prefix(queue);
        let Some(through) = copy::came_from(headers).filter(|from| !from.starts_with(&delays))
        else {
            return;
        };
        let parked_before = headers.get_str(carried::FAILED_QUEUE) == Some(queue);
        let circled = copy::laps(headers, queue) > 0 && through != queue;
        if parked_before || circled {
            self.slowed(&format!(
                "failed messages go round in a loop: they leave {queue:?}, and {through:?} \
                 dead-letters them back to it"
            ));
        }
    }

    pub(crate) fn trouble(&self) -> Option<Trouble> {
        lock(&self.trouble).clone()
    }
}
