//! The queues that hold copies and marks. Their names and arguments are a stored format.

use std::time::Duration;

use crate::{
    message::{Destination, MAX_TTL, millis},
    topology::{Overflow, Queue, UNREACHABLE_LIMIT},
    util::cut,
};

pub(crate) fn parking_queue_name(queue: &str) -> String {
    format!("{queue}.dlq")
}

/// Reading parked messages returns them to the queue, and that must never delete them. Nor must a
/// policy's length limit, which by default drops the oldest.
pub(crate) fn parking_queue(name: &str) -> Queue {
    Queue::quorum(name).plain().delivery_limit(UNREACHABLE_LIMIT).overflow(Overflow::RejectPublish)
}

/// Holds marks for `queue`, or for what `suffix` names. They are forgotten after an hour
/// without use, which outlasts the pauses of a restart loop.
pub(crate) fn crash_queue(queue: &str, suffix: &str) -> Queue {
    const KEPT: Duration = Duration::from_secs(3600);
    const LONGEST_NAME: usize = 208;
    let name = format!("{}.crashes{suffix}", cut(queue, LONGEST_NAME));
    // Marks go with their unused queue, since a policy could dead-letter ones that expired.
    Queue::classic(name).expires(KEPT)
}

pub(crate) fn delay_queue_prefix(queue: &str) -> String {
    format!("{queue}.delay.")
}

pub(crate) fn delay_queue_name(queue: &str, delay: Duration) -> String {
    let wait = match millis(delay) {
        whole if whole % 1000 == 0 => format!("{}s", whole / 1000),
        millis => format!("{millis}ms"),
    };
    delay_queue_prefix(queue) + &wait
}

/// The wait of the delay queue for any asked one: whole seconds, with three significant bits. So
/// there are at most four queues for each doubling.
pub(super) fn round_up(wait: Duration) -> Duration {
    let seconds = (millis(wait.min(MAX_TTL)) as u64).div_ceil(1000).max(1);
    Duration::from_secs(seconds.next_multiple_of(1 << seconds.ilog2().saturating_sub(2)))
        .min(MAX_TTL)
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
