//! How a listener says that a delivery failed, and what should happen to it.

use std::{
    error::Error as StdError,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;

use crate::{
    Error, ErrorKind,
    error::BoxError,
    util::{cut, panic_text},
};

/// Error text is cut to this many bytes before it is logged or stored.
const MAX_TEXT: usize = 4096;

/// What a failure asks for.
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

/// Why a listener could not handle a delivery.
///
/// `?` turns any error into a failure that is retried, except that an error from
/// [`to_json`](crate::Message::to_json) or [`to_text`](crate::Message::to_text) is permanent. For
/// that to work with every error type, `Failure` does not itself implement [`std::error::Error`].
#[derive(Clone)]
pub struct Failure {
    action: Action,
    error: Arc<dyn StdError + Send + Sync>,
}

impl Failure {
    /// Retries by the [policy](crate::RetryPolicy), as `?` does.
    pub fn retry(error: impl Into<BoxError>) -> Self {
        Self::new(Action::Retry, error)
    }

    /// Retries this message after `delay`, and never sooner. That uses up a retry. To hold back the
    /// other messages too, use [`throttled`](Self::throttled).
    pub fn retry_after(delay: Duration, error: impl Into<BoxError>) -> Self {
        Self::new(Action::RetryAfter(delay), error)
    }

    /// Skips the retries, since they cannot help. By default that parks the message.
    pub fn permanent(error: impl Into<BoxError>) -> Self {
        Self::new(Action::Permanent, error)
    }

    /// Leaves the message to the queue's own dead-lettering. **A queue without a dead-letter
    /// exchange deletes it.**
    pub fn reject(error: impl Into<BoxError>) -> Self {
        Self::new(Action::Reject, error)
    }

    /// Returns the message to its queue after half a second, so that another consumer can try. On a
    /// quorum queue its tenth failure parks it, before the broker can delete it. Under
    /// [`order_by`](crate::ContainerBuilder::order_by), and for a fragment of a Spring batch, those
    /// ten attempts are made in process.
    pub fn requeue(error: impl Into<BoxError>) -> Self {
        Self::new(Action::Requeue, error)
    }

    /// Says that something the listener needs is down, through no fault of this message. The
    /// message is held and tried again with backoff, for as long as it takes. That uses up no
    /// retry, and the container reports itself [stalled](crate::QueueState::Stalled).
    pub fn unavailable(error: impl Into<BoxError>) -> Self {
        Self::new(Action::Unavailable, error)
    }

    /// Says that something the listener calls has asked it to stop for `wait`, as HTTP's 429 does.
    /// No call for this queue starts in this container until then, and this message is the first to
    /// be called again. That uses up no retry, and the container stays ready.
    pub fn throttled(wait: Duration, error: impl Into<BoxError>) -> Self {
        Self::new(Action::Throttled(wait), error)
    }

    fn new(action: Action, error: impl Into<BoxError>) -> Self {
        Self { action, error: error.into().into() }
    }

    /// The error inside, for middleware to downcast.
    pub fn error(&self) -> &(dyn StdError + Send + Sync + 'static) {
        &*self.error
    }

    /// Whether it counts towards the policy's retries, as those from `?`, [`retry`](Self::retry)
    /// and [`retry_after`](Self::retry_after) do.
    pub fn is_retryable(&self) -> bool {
        self.action.is_retryable()
    }

    /// The failure of a whole batch, as that of each of its items.
    pub(crate) fn for_each_of(self, items: usize) -> Vec<Result<(), Self>> {
        let action =
            if items == 1 || matches!(self.action, Action::Unavailable | Action::Throttled(_)) {
                self.action
            } else {
                Action::Repeat
            };
        vec![Err(Self { action, ..self }); items]
    }

    /// Runs user code, and makes a failure of its panic.
    pub(crate) async fn catching<T>(
        call: impl Future<Output = Result<T, Self>>,
    ) -> Result<T, Self> {
        AssertUnwindSafe(call)
            .catch_unwind()
            .await
            .unwrap_or_else(|panic| Err(Self::panicked(panic)))
    }

    pub(crate) fn panicked(payload: Box<dyn std::any::Any + Send>) -> Self {
        let failure = Self::retry(format!("panicked: {}", panic_text(&*payload)));
        discard(payload);
        failure
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let undecodable =
            error.downcast_ref::<Error>().is_some_and(|error| error.kind() == ErrorKind::Decode);
        Self::new(if undecodable { Action::Permanent } else { Action::Retry }, error)
    }
}

/// Shows the error and its causes.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.error.to_string();
        for cause in std::iter::successors(self.error.source(), |&cause| cause.source()).take(16) {
            // Many errors already quote their cause.
            let cause = cause.to_string();
            if !text.contains(&cause) {
                text.extend([": ", &cause]);
            }
        }
        f.write_str(&text)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.action)
    }
}

/// A failure with no user code left in it: the one form that is retried and settled.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub(crate) action: Action,
    pub(crate) text: String,
}

impl Fault {
    pub(crate) fn permanent(text: impl fmt::Display) -> Self {
        Self { action: Action::Permanent, text: text.to_string() }
    }

    pub(crate) fn unsendable_reply(error: Error) -> Self {
        Self::permanent(error.context("the listener succeeded, but its reply cannot be sent"))
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        // The error's `Display` is user code too.
        let text =
            catch_unwind(AssertUnwindSafe(|| cut(&failure.to_string(), MAX_TEXT).to_owned()));
        let text = text.unwrap_or_else(|panic| {
            discard(panic);
            "the error panicked when it was shown".to_owned()
        });
        let action = failure.action;
        discard(failure);
        Self { action, text }
    }
}

/// Drops a user's value, whose `Drop` may panic.
fn discard<T>(value: T) {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| drop(value))) {
        // Dropping this one could panic again.
        std::mem::forget(panic);
    }
}
