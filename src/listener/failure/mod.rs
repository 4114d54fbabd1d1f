//! How a listener says that a delivery failed, and what should happen to it.

mod kind;
mod marks;
mod origin;
#[cfg(feature = "redis")]
mod redis;
#[cfg(test)]
mod tests;

use std::{
    error::Error as StdError,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;

pub(crate) use self::kind::Action;
use self::origin::Origin;
pub use self::{
    kind::FailureKind,
    marks::{FailureError, MarkFailure, classify},
};
use crate::{
    Error, causes,
    error::BoxError,
    util::{cut, panic_text},
};

/// Error text is cut to this many bytes before it is logged or stored.
const MAX_TEXT: usize = 4096;

/// Why a listener could not handle a delivery.
///
/// `?` turns any error into a failure. It looks through `anyhow`, `thiserror` and boxes for the
/// kind:
///
/// | among the error's causes is | the failure is |
/// |---|---|
/// | another failure, or a [marked](MarkFailure) error | of that one's kind |
/// | an error from [`to_json`](crate::Message::to_json) or [`to_text`](crate::Message::to_text) | [permanent](Self::permanent) |
/// | a lost connection, a deadlock or another passing error of PostgreSQL, SQLite or Redis, with that feature | [unavailable](Self::unavailable) |
/// | none of these | [retried](Self::retry) |
///
/// [`classify`] adds rules for your own error type. For `?` to work with every error type,
/// `Failure` does not itself implement [`std::error::Error`]. It converts to `anyhow::Error`, and
/// [`into_error`](Self::into_error) serves for other types.
#[derive(Clone)]
pub struct Failure {
    action: Action,
    /// The action was asked for, and not read from the error.
    chosen: bool,
    origin: Arc<Origin>,
}

impl Failure {
    /// Retries by the [policy](crate::RetryPolicy), as `?` does for most errors.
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
        Self { action, chosen: true, origin: Arc::new(Origin::boxed(error.into())) }
    }

    /// What it asks for.
    pub fn kind(&self) -> FailureKind {
        self.action.kind()
    }

    /// The outermost error inside. To look for a type among its causes too, use
    /// [`find`](Self::find).
    pub fn error(&self) -> &(dyn StdError + Send + Sync + 'static) {
        self.origin.error()
    }

    /// The error, or the first of its causes, that is an `E`. It looks through `anyhow` and its
    /// contexts. An `#[error(transparent)]` variant hides the type of its field, so look for the
    /// enum that has the variant.
    pub fn find<E: StdError + Send + Sync + 'static>(&self) -> Option<&E> {
        self.origin.find()
    }

    /// Makes a [`std::error::Error`] of it, for a function that returns a boxed error or your own
    /// type. It keeps its kind.
    pub fn into_error(self) -> FailureError {
        FailureError(self)
    }

    /// Whether it counts towards the policy's retries, as those from `?`, [`retry`](Self::retry)
    /// and [`retry_after`](Self::retry_after) do.
    pub fn is_retryable(&self) -> bool {
        self.action.is_retryable()
    }

    /// The failure of a whole batch, as that of each of its items.
    pub(crate) fn for_each_of(self, items: usize) -> Vec<Result<(), Self>> {
        let action =
            if items == 1 || self.action.is_blameless() { self.action } else { Action::Repeat };
        vec![Err(Self { action, ..self }); items]
    }

    fn marked(self, kind: FailureKind) -> Self {
        let action = Action::from(kind);
        // The error of a whole batch does not say which item is to blame.
        let stays = self.action == Action::Repeat && !action.is_blameless();
        Self { action: if stays { self.action } else { action }, chosen: true, ..self }
    }

    /// Keeps a database's passing error from using up a retry, even one that was asked for.
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) fn excusing_outage(self) -> Self {
        let excused = self.chosen && self.is_retryable() && self.origin.is_passing();
        if excused { self.marked(FailureKind::Unavailable) } else { self }
    }

    /// Runs user code, and makes a failure of its panic.
    pub(crate) fn catching<T>(
        call: impl Future<Output = Result<T, Self>>,
    ) -> impl Future<Output = Result<T, Self>> {
        // An `async fn` would have room for the call twice.
        let caught = AssertUnwindSafe(call).catch_unwind();
        caught.map(|result| result.unwrap_or_else(|panic| Err(Self::panicked(panic))))
    }

    pub(crate) fn panicked(payload: Box<dyn std::any::Any + Send>) -> Self {
        let failure = Self::retry(format!("panicked: {}", panic_text(&*payload)));
        discard(payload);
        failure
    }
}

impl<E: Into<BoxError> + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        let origin = Origin::of(error);
        let (action, chosen) = match origin.carried() {
            Some(earlier) => (earlier.action, earlier.chosen),
            None => (origin.meaning(), false),
        };
        Self { action, chosen, origin: Arc::new(origin) }
    }
}

/// Shows the error and its causes.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&causes::describe(self.error()))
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
