//! The error in a failure, and what it means when the listener has not said.

use std::{
    any::Any,
    error::Error as StdError,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use super::{Action, Failure, FailureError, discard};
use crate::{Error, ErrorKind, causes, error::BoxError};

pub(super) struct Origin {
    error: Held,
    /// The outermost [`FailureError`] or [`Error`] in its chain.
    ours: Option<Arc<dyn StdError + Send + Sync>>,
}

enum Held {
    Boxed(BoxError),
    /// Kept as it is, because its conversion to a box hides the type inside.
    Anyhow(anyhow::Error),
}

impl Held {
    fn outermost(&self) -> &(dyn StdError + Send + Sync + 'static) {
        match self {
            Self::Boxed(error) => &**error,
            Self::Anyhow(error) => &**error,
        }
    }
}

impl Origin {
    pub(super) fn boxed(error: BoxError) -> Self {
        Self::holding(Held::Boxed(error))
    }

    pub(super) fn of(error: impl Into<BoxError> + 'static) -> Self {
        let mut slot = Some(error);
        let anyhow = (&mut slot as &mut dyn Any).downcast_mut().and_then(Option::take);
        let held = anyhow.map(Held::Anyhow).or_else(|| slot.map(|error| Held::Boxed(error.into())));
        Self::holding(held.expect("the slot is emptied only once"))
    }

    fn holding(error: Held) -> Self {
        Self { ours: examine(|| causes::announced(error.outermost())), error }
    }

    pub(super) fn error(&self) -> &(dyn StdError + Send + Sync + 'static) {
        let error = self.error.outermost();
        error.downcast_ref::<FailureError>().map_or(error, |carrier| carrier.0.error())
    }

    /// The failure that this error was made from, on its way through other error types.
    pub(super) fn carried(&self) -> Option<&Failure> {
        self.ours.as_ref()?.downcast_ref::<FailureError>().map(|carrier| &carrier.0)
    }

    pub(super) fn find<E: StdError + Send + Sync + 'static>(&self) -> Option<&E> {
        // Neither an error given as context, nor a box given to `anyhow!`, is a link of the chain.
        let in_anyhow = || match &self.error {
            Held::Anyhow(error) => {
                error.downcast_ref().or_else(|| error.downcast_ref::<BoxError>()?.downcast_ref())
            }
            Held::Boxed(_) => None,
        };
        (causes::find(self.error()))
            .or_else(in_anyhow)
            .or_else(|| self.carried()?.find())
            .or_else(|| self.ours.as_ref()?.downcast_ref())
    }

    pub(super) fn meaning(&self) -> Action {
        let ours = self.ours.as_ref().and_then(|error| error.downcast_ref::<Error>());
        if ours.is_some_and(|error| error.kind() == ErrorKind::Decode) {
            Action::Permanent
        } else if self.is_passing() {
            Action::Unavailable
        } else {
            Action::Retry
        }
    }

    /// Whether it speaks of a database's condition, and not of the message.
    pub(super) fn is_passing(&self) -> bool {
        const TESTS: &[fn(&causes::AnyError) -> bool] = &[
            #[cfg(any(feature = "postgres", feature = "sqlite"))]
            crate::sql::is_passing,
            #[cfg(feature = "redis")]
            super::redis::is_passing,
        ];
        // An error of ours keeps its cause out of the chain.
        let ours = self.ours.as_ref().and_then(|error| error.downcast_ref::<Error>()?.cause());
        examine(|| TESTS.iter().any(|test| test(self.error()) || ours.is_some_and(test)))
    }
}

/// An error's `source` and `Display` are user code.
fn examine<T: Default>(look: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(look)).map_err(discard).unwrap_or_default()
}
