//! Metrics. Their labels are queue names and fixed words, never anything from a message.
//!
//! Handles are made once, so without a recorder each update is one untaken branch.

use metrics::{
    Counter, Gauge, Histogram, Unit, counter, describe_counter, describe_gauge, describe_histogram,
    gauge, histogram,
};

use crate::ErrorKind;

/// The label of all temporary queues, which are passed as `None`.
const TEMPORARY: &str = "(temporary)";

#[derive(Clone, Debug)]
pub(crate) struct QueueMeters {
    pub(crate) received: Counter,
    pub(crate) acked: Counter,
    pub(crate) retried: Counter,
    pub(crate) delayed: Counter,
    pub(crate) parked: Counter,
    pub(crate) rejected: Counter,
    pub(crate) requeued: Counter,
    pub(crate) discarded: Counter,
    /// The listener answered that it is throttled.
    pub(crate) throttled: Counter,
    /// A failed message waits for a dependency, and uses up no retry.
    pub(crate) held: Counter,
    pub(crate) unroutable_replies: Counter,
    pub(crate) consumer_failures: Counter,
    pub(crate) call_duration: Histogram,
    pub(crate) workers: Gauge,
    pub(crate) in_flight: Gauge,
    pub(crate) backlog: Gauge,
    pub(crate) message_age: Histogram,
}

impl QueueMeters {
    pub(crate) fn unrecorded() -> Self {
        metrics::with_local_recorder(&metrics::NoopRecorder, || Self::new(None))
    }

    pub(crate) fn new(queue: Option<&str>) -> Self {
        const RECEIVED: &str = "rabbit_listener_received_total";
        const OUTCOMES: &str = "rabbit_listener_outcomes_total";
        const NOWHERE: &str = "rabbit_listener_unroutable_replies_total";
        const FAILURES: &str = "rabbit_listener_consumer_failures_total";
        const DURATION: &str = "rabbit_listener_call_duration_seconds";
        const AGE: &str = "rabbit_listener_message_age_seconds";
        describe_counter!(RECEIVED, "Deliveries received from the broker");
        describe_counter!(OUTCOMES, "What was done with a delivery after an attempt");
        describe_counter!(NOWHERE, "Replies that no queue took");
        describe_counter!(FAILURES, "Subscriptions lost or refused");
        describe_histogram!(DURATION, Unit::Seconds, "Duration of a listener call");
        describe_histogram!(AGE, Unit::Seconds, "Time from a message's send to its call");

        let gauge = |name, help| queue_gauge(name, help, queue);
        let queue = queue.unwrap_or(TEMPORARY).to_owned();
        let outcome = |outcome| counter!(OUTCOMES, "queue" => queue.clone(), "outcome" => outcome);
        let labels = [("queue", queue.clone())];
        Self {
            received: counter!(RECEIVED, &labels),
            acked: outcome("acked"),
            retried: outcome("retried"),
            delayed: outcome("delayed"),
            parked: outcome("parked"),
            rejected: outcome("rejected"),
            requeued: outcome("requeued"),
            discarded: outcome("discarded"),
            throttled: outcome("throttled"),
            held: outcome("held"),
            unroutable_replies: counter!(NOWHERE, &labels),
            consumer_failures: counter!(FAILURES, &labels),
            call_duration: histogram!(DURATION, &labels),
            workers: gauge("rabbit_listener_workers", "Subscribed workers"),
            in_flight: gauge("rabbit_listener_in_flight", "Deliveries in a listener call"),
            backlog: gauge("rabbit_listener_backlog", "Messages that wait on the broker"),
            message_age: histogram!(AGE, &labels),
        }
    }
}

#[derive(Debug)]
pub(crate) struct CopyMeters {
    pub(crate) parked: Gauge,
    pub(crate) delayed: Gauge,
}

impl CopyMeters {
    pub(crate) fn new(queue: Option<&str>) -> Self {
        let (parked, delayed) = ("rabbit_listener_parked", "rabbit_listener_delayed");
        Self {
            parked: queue_gauge(parked, "Messages in the parking queue", queue),
            delayed: queue_gauge(delayed, "Messages that wait on the broker for a retry", queue),
        }
    }
}

#[derive(Debug)]
pub(crate) struct PartitionMeters {
    pub(crate) serving: Gauge,
}

impl PartitionMeters {
    pub(crate) fn new(queue: &str) -> Self {
        let help = "1 if this replica serves the partition";
        Self { serving: queue_gauge("rabbit_listener_partition_serving", help, Some(queue)) }
    }
}

fn queue_gauge(name: &'static str, help: &'static str, queue: Option<&str>) -> Gauge {
    describe_gauge!(name, help);
    gauge!(name, "queue" => queue.unwrap_or(TEMPORARY).to_owned())
}

#[derive(Debug)]
pub(crate) struct SendMeters {
    confirmed: Counter,
}

impl SendMeters {
    const SENT: &str = "rabbit_listener_sends_total";

    pub(crate) fn new() -> Self {
        describe_counter!(Self::SENT, "Sends, by how they ended");
        Self { confirmed: counter!(Self::SENT, "outcome" => "confirmed") }
    }

    pub(crate) fn count(&self, failure: Option<ErrorKind>) {
        let outcome = match failure {
            None => return self.confirmed.increment(1),
            Some(ErrorKind::Unroutable) => "unroutable",
            Some(ErrorKind::NotSent) => "not_sent",
            Some(ErrorKind::Unknown) => "unknown",
            Some(ErrorKind::Timeout | ErrorKind::Connection) => "unanswered",
            Some(_) => "refused",
        };
        counter!(Self::SENT, "outcome" => outcome).increment(1);
    }
}

#[cfg(any(feature = "postgres", feature = "sqlite"))]
#[derive(Debug)]
pub(crate) struct OutboxMeters {
    pub(crate) sent: Counter,
    pub(crate) refusals: Counter,
    pub(crate) backlog: Gauge,
    pub(crate) oldest: Gauge,
    pub(crate) refused: Gauge,
    pub(crate) shards: Gauge,
}

#[cfg(any(feature = "postgres", feature = "sqlite"))]
impl OutboxMeters {
    pub(crate) fn new() -> Self {
        const SENDS: &str = "rabbit_listener_outbox_sends_total";
        describe_counter!(SENDS, "Sends of this process's relay, by how they ended");
        let gauge = |name, help| {
            describe_gauge!(name, help);
            gauge!(name)
        };
        Self {
            sent: counter!(SENDS, "outcome" => "confirmed"),
            refusals: counter!(SENDS, "outcome" => "refused"),
            backlog: gauge("rabbit_listener_outbox_backlog", "Messages that are due and not sent"),
            oldest: gauge("rabbit_listener_outbox_oldest_seconds", "Age of the oldest of them"),
            refused: gauge("rabbit_listener_outbox_refused", "Those that the broker has refused"),
            shards: gauge("rabbit_listener_outbox_shards", "Shards that this relay serves, of 64"),
        }
    }
}
