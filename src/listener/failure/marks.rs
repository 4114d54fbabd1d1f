//! Says what an error means from code that does not return a [`Failure`].

use std::{error::Error as StdError, fmt, marker::PhantomData};

use async_trait::async_trait;

use super::{Failure, FailureKind};
use crate::{
    causes,
    listener::{Delivery, Middleware, Next},
};

/// A [`Failure`] as a [`std::error::Error`], so that it can travel in a box or in your own error
/// type. It shows the error inside and nothing else. When it comes back to the container, under
/// however many wrappers, it is the same kind of failure again.
#[derive(Clone, Debug)]
pub struct FailureError(pub(super) Failure);

impl fmt::Display for FailureError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.error())
    }
}

impl StdError for FailureError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        causes::announce(self);
        self.0.error().source()
    }
}

/// Lets `?` take a failure through a function that returns `anyhow::Result`, and keep its kind.
impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        Self::new(failure.into_error())
    }
}

/// Gives the error of one result a [kind](FailureKind), in a function that returns a [`Failure`],
/// an `anyhow::Error` or a boxed error.
///
/// ```
/// use anyhow::Context;
/// use rabbit_listener::MarkFailure;
///
/// async fn restock(text: String) -> anyhow::Result<()> {
///     let count: u32 = text.parse().context("not a count").permanent()?;
///     println!("{count} more");
///     Ok(())
/// }
/// ```
pub trait MarkFailure<T>: Sized {
    /// Makes the error a failure of this kind, whatever it was before.
    ///
    /// # Errors
    /// If `self` is one.
    fn mark(self, kind: FailureKind) -> Result<T, FailureError>;

    /// Makes the error a [permanent](Failure::permanent) failure.
    ///
    /// # Errors
    /// If `self` is one.
    fn permanent(self) -> Result<T, FailureError> {
        self.mark(FailureKind::Permanent)
    }
}

impl<T, E: Into<Failure>> MarkFailure<T> for Result<T, E> {
    fn mark(self, kind: FailureKind) -> Result<T, FailureError> {
        self.map_err(|error| error.into().marked(kind).into_error())
    }
}

/// Makes middleware that says once what the errors of type `E` mean.
///
/// `rule` is asked about each failure in which an `E` can be [found](Failure::find). `None` leaves
/// it as `?` made it. A failure whose kind the listener chose itself is left alone.
///
/// ```
/// use rabbit_listener::{ContainerBuilder, FailureKind, classify};
///
/// #[derive(Debug, thiserror::Error)]
/// enum OrderError {
///     #[error("no such product")]
///     UnknownProduct,
///     #[error(transparent)]
///     Io(#[from] std::io::Error),
/// }
///
/// fn configure(builder: ContainerBuilder) -> ContainerBuilder {
///     builder.middleware(classify(|error: &OrderError| match error {
///         OrderError::UnknownProduct => Some(FailureKind::Permanent),
///         OrderError::Io(_) => None,
///     }))
/// }
/// ```
pub fn classify<E: StdError + Send + Sync + 'static>(
    rule: impl Fn(&E) -> Option<FailureKind> + Send + Sync + 'static,
) -> impl Middleware {
    Classify(rule, PhantomData)
}

struct Classify<F, E>(F, PhantomData<fn(&E)>);

#[async_trait]
impl<F, E> Middleware for Classify<F, E>
where
    F: Fn(&E) -> Option<FailureKind> + Send + Sync + 'static,
    E: StdError + Send + Sync + 'static,
{
    async fn handle(&self, delivery: &Delivery, next: &Next) -> Result<(), Failure> {
        next.run(delivery).await.map_err(|failure| {
            match failure.find().filter(|_| !failure.chosen).and_then(&self.0) {
                Some(kind) => failure.marked(kind),
                None => failure,
            }
        })
    }
}
