//! The queues that hold copies. Their names and arguments are a stored format.

use std::time::Duration;

use crate::{
    message::{Destination, millis},
    topology::{Overflow, Queue, UNREACHABLE_LIMIT},
};

pub(crate) fn parking_queue_name(queue: &str) -> String {
    format!("{queue}.dlq")
}

/// Reading parked messages returns them to the queue, and that must never delete them.
pub(crate) fn parking_queue(name: &str) -> Queue {
    Queue::quorum(name).plain().delivery_limit(UNREACHABLE_LIMIT)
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
