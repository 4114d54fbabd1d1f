//! The queues that hold copies and marks. Their names and arguments are a stored format.

use std::time::Duration;

use crate::{
    message::{Destination, MAX_NAME, millis},
    topology::{Overflow, Queue, UNREACHABLE_LIMIT},
    util::cut,
};

pub(crate) fn parking_queue_name(queue: &str) -> String {
    format!("{queue}.dlq")
}

/// Reading parked messages returns them to the queue, and that must never delete them.
pub(crate) fn parking_queue(name: &str) -> Queue {
    Queue::quorum(name).plain().delivery_limit(UNREACHABLE_LIMIT)
}

/// Holds the marks of `queue`, or of its message with this fingerprint. They are forgotten after an
/// hour, which outlasts the pauses of a restart loop.
pub(crate) fn crash_queue(queue: &str, fingerprint: Option<u128>) -> Queue {
    const KEPT: Duration = Duration::from_secs(3600);
    let suffix = fingerprint.map_or(String::new(), |fingerprint| format!(".{fingerprint:032x}"));
    let name = format!("{}.crashes{suffix}", cut(queue, MAX_NAME - 41));
    Queue::classic(name).message_ttl(KEPT).expires(KEPT)
}

pub(super) fn delay_queue_prefix(queue: &str) -> String {
    format!("{queue}.delay.")
}

pub(crate) fn delay_queue_name(queue: &str, delay: Duration) -> String {
    let wait = match millis(delay) {
        whole if whole % 1000 == 0 => format!("{}s", whole / 1000),
        millis => format!("{millis}ms"),
    };
    delay_queue_prefix(queue) + &wait
}

/// Messages expire only at the head of a queue, so each wait has a queue of its own.
pub(crate) fn delay_queue(queue: &str, delay: Duration) -> Queue {
    Queue::quorum(delay_queue_name(queue, delay))
        .plain()
        .message_ttl(delay)
        .dead_letter_to(Destination::queue(queue))
        // Without both of these, dead-lettering is at most once.
        .argument("x-dead-letter-strategy", "at-least-once")
        .overflow(Overflow::RejectPublish)
}
