//! A container's state at one moment.

use std::time::Duration;

use serde::Serialize;

use crate::{Trouble, telemetry::seconds};

/// A container's state at one moment; see
/// [`ListenerContainer::health`](crate::ListenerContainer::health).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Health {
    /// The container's name.
    pub name: String,
    /// Whether it has been started and not stopped.
    pub running: bool,
    /// The broker's reason, while a resource alarm blocks publishing.
    pub publishing_blocked: Option<String>,
    /// Each of its queues.
    pub queues: Vec<QueueHealth>,
}

impl Health {
    /// Whether every queue is doing what it was asked to: consuming, standing by or paused. A
    /// starved partition counts too, since the cause is in another process.
    pub fn is_ready(&self) -> bool {
        let fine = |queue: &QueueHealth| {
            matches!(
                queue.state,
                QueueState::Consuming
                    | QueueState::StandingBy
                    | QueueState::Starved
                    | QueueState::Paused
            )
        };
        self.running && self.queues.iter().all(fine)
    }

    /// Whether the container is still running. It stays live through an outage, which a restart
    /// would not cure.
    pub fn is_live(&self) -> bool {
        self.running
    }
}

/// The state of one queue of a container.
///
/// The three counts are read from the broker every 10 s, and more rarely if there are over 250 queues
/// to count. Each is `None` while the broker cannot be asked.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct QueueHealth {
    /// The queue's name.
    pub queue: String,
    /// What its workers are doing. If they differ, the worst.
    pub state: QueueState,
    /// The workers that it should have.
    pub wanted_workers: usize,
    /// The workers whose subscription the broker has confirmed.
    pub workers: usize,
    /// The deliveries in a listener call.
    pub in_flight: usize,
    /// The messages that wait on the broker, without those that a consumer holds. It is `None` for a
    /// [temporary](crate::Queue::temporary) queue.
    pub backlog: Option<u32>,
    /// The messages in its parking queue, which for a partition is its group's. It is `None` if
    /// failed messages go to no queue by name.
    pub parked: Option<u32>,
    /// The messages that wait in its delay queues for a retry.
    pub delayed: Option<u32>,
    /// How long before its call the latest message was sent, by its
    /// [timestamp](crate::Message::timestamp). It is `None` once the queue has been idle for 10 s,
    /// and is serialized in seconds.
    #[serde(rename = "message_age_seconds", serialize_with = "seconds")]
    pub message_age: Option<Duration>,
    /// The age of the oldest delivery that is not settled. It is serialized in seconds.
    #[serde(rename = "oldest_unacked_seconds", serialize_with = "seconds")]
    pub oldest_unacked: Option<Duration>,
    /// Why it is stalled, slowed or recovering, or last was.
    pub last_error: Option<Trouble>,
}

impl QueueHealth {
    pub(super) fn stopped(queue: &str) -> Self {
        Self {
            queue: queue.to_owned(),
            state: QueueState::Stopped,
            wanted_workers: 0,
            workers: 0,
            in_flight: 0,
            backlog: None,
            parked: None,
            delayed: None,
            message_age: None,
            oldest_unacked: None,
            last_error: None,
        }
    }
}

/// What a queue's workers are doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum QueueState {
    /// They are subscribed. A client cannot tell whether it is a queue's single active consumer.
    /// A partition in this state is one that this replica serves.
    Consuming,
    /// Another exclusive consumer has the queue, or another replica has the partition.
    StandingBy,
    /// The partition should be this replica's, and has had a backlog but no delivery for 10 s.
    /// Another consumer is holding it.
    Starved,
    /// The container has been paused.
    Paused,
    /// They hold messages that they cannot finish: parking is impossible, the listener's dependency
    /// is unavailable, the circuit breaker is open, a call has run far longer than is usual, or
    /// they wait for a message that may be crashing the process to run alone.
    Stalled,
    /// They are not subscribed, and are trying to be.
    Recovering,
    /// The container is stopped or stopping.
    Stopped,
}
