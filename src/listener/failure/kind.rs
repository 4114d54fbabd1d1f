//! What a failure asks for.

use std::time::Duration;

/// What a [`Failure`](super::Failure) asks the container to do. Each kind has a constructor there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// See [`Failure::retry`](super::Failure::retry).
    Retry,
    /// See [`Failure::retry_after`](super::Failure::retry_after).
    RetryAfter(Duration),
    /// See [`Failure::permanent`](super::Failure::permanent).
    Permanent,
    /// See [`Failure::reject`](super::Failure::reject).
    Reject,
    /// See [`Failure::requeue`](super::Failure::requeue).
    Requeue,
    /// See [`Failure::unavailable`](super::Failure::unavailable).
    Unavailable,
    /// See [`Failure::throttled`](super::Failure::throttled).
    Throttled(Duration),
}

/// The kinds of failure, with those that only the container can find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Retry,
    RetryAfter(Duration),
    Permanent,
    Reject,
    Requeue,
    Unavailable,
    Throttled(Duration),
    /// It may not be to blame: its batch failed as a whole, or it was kept from all other calls.
    /// It is called again, singly, and that uses up no retry.
    Repeat,
    /// No call can finish it: it kills the process, or the broker is about to delete it.
    Undeliverable,
    /// The circuit breaker has given up on it.
    SkipInProcess,
}

impl Action {
    pub(crate) fn is_retryable(self) -> bool {
        matches!(self, Self::Retry | Self::RetryAfter(_) | Self::Repeat | Self::SkipInProcess)
    }

    /// Whether it says nothing against the message, and so holds for every item of a batch.
    pub(crate) fn is_blameless(self) -> bool {
        matches!(self, Self::Unavailable | Self::Throttled(_))
    }

    pub(super) fn kind(self) -> FailureKind {
        match self {
            Self::Retry | Self::Repeat | Self::SkipInProcess => FailureKind::Retry,
            Self::RetryAfter(delay) => FailureKind::RetryAfter(delay),
            Self::Permanent | Self::Undeliverable => FailureKind::Permanent,
            Self::Reject => FailureKind::Reject,
            Self::Requeue => FailureKind::Requeue,
            Self::Unavailable => FailureKind::Unavailable,
            Self::Throttled(wait) => FailureKind::Throttled(wait),
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Permanent | Self::Undeliverable => "permanent",
            Self::Reject => "reject",
            Self::Requeue => "requeue",
            Self::Unavailable => "unavailable",
            Self::Throttled(_) => "throttled",
            _ => "retryable",
        }
    }
}

impl From<FailureKind> for Action {
    fn from(kind: FailureKind) -> Self {
        match kind {
            FailureKind::Retry => Self::Retry,
            FailureKind::RetryAfter(delay) => Self::RetryAfter(delay),
            FailureKind::Permanent => Self::Permanent,
            FailureKind::Reject => Self::Reject,
            FailureKind::Requeue => Self::Requeue,
            FailureKind::Unavailable => Self::Unavailable,
            FailureKind::Throttled(wait) => Self::Throttled(wait),
        }
    }
}
