//! The arguments of a function handler.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::{Delivery, Failure};
use crate::message::{Headers, Message};

/// A type that a [`Handler`](crate::Handler) can take as an argument. `S` is the container's
/// [state](crate::ContainerBuilder::state).
///
/// ```
/// # use rabbit_listener::{Delivery, Failure, FromDelivery};
/// struct Tenant(String);
///
/// impl<S> FromDelivery<S> for Tenant {
///     fn from_delivery(delivery: &Delivery, _: &S) -> Result<Self, Failure> {
///         let name = delivery.headers().get_str("tenant");
///         name.map(|name| Self(name.to_owned())).ok_or_else(|| Failure::permanent("no tenant header"))
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a handler's argument",
    note = "take `Json<T>`, `String`, `Bytes`, `Headers`, `Message`, `Delivery` or `State<S>`, or implement `FromDelivery`"
)]
pub trait FromDelivery<S = ()>: Sized {
    /// Makes the argument. A body that does not decode should be a [permanent](Failure::permanent)
    /// failure.
    fn from_delivery(delivery: &Delivery, state: &S) -> Result<Self, Failure>;
}

/// The body [as JSON](Message::to_json), or a reply to be sent as JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Json<T>(pub T);

impl<S, T: DeserializeOwned> FromDelivery<S> for Json<T> {
    fn from_delivery(delivery: &Delivery, _: &S) -> Result<Self, Failure> {
        Ok(Self(delivery.to_json()?))
    }
}

/// A clone of the container's [state](crate::ContainerBuilder::state).
#[derive(Clone, Copy, Debug, Default)]
pub struct State<S>(pub S);

impl<S: Clone> FromDelivery<S> for State<S> {
    fn from_delivery(_: &Delivery, state: &S) -> Result<Self, Failure> {
        Ok(Self(state.clone()))
    }
}

macro_rules! transparent {
    ($($wrapper:ident),*) => {$(
        impl<T> Deref for $wrapper<T> {
            type Target = T;

            fn deref(&self) -> &T {
                &self.0
            }
        }

        impl<T> DerefMut for $wrapper<T> {
            fn deref_mut(&mut self) -> &mut T {
                &mut self.0
            }
        }
    )*};
}
transparent!(Json, State);

macro_rules! extractors {
    ($($(#[$doc:meta])* $type:ty = |$delivery:ident| $value:expr;)*) => {$(
        $(#[$doc])*
        impl<S> FromDelivery<S> for $type {
            fn from_delivery($delivery: &Delivery, _: &S) -> Result<Self, Failure> {
                Ok($value)
            }
        }
    )*};
}
extractors! {
    /// The body [as text](Message::to_text).
    String = |delivery| delivery.to_text()?.into_owned();
    /// The body, without a copy.
    Bytes = |delivery| delivery.body.clone();
    /// A copy of the body.
    Vec<u8> = |delivery| delivery.body().to_vec();
    Headers = |delivery| delivery.headers().clone();
    Message = |delivery| delivery.message().clone();
    Delivery = |delivery| delivery.clone();
}

/// Lets the handler deal with a failure to extract.
impl<S, T: FromDelivery<S>> FromDelivery<S> for Result<T, Failure> {
    fn from_delivery(delivery: &Delivery, state: &S) -> Result<Self, Failure> {
        Ok(T::from_delivery(delivery, state))
    }
}

/// Calls a macro with each list of type parameters that a handler can have.
macro_rules! for_each_arity {
    ($implement:ident) => {
        $implement!();
        $implement!(A);
        $implement!(A, B);
        $implement!(A, B, C);
        $implement!(A, B, C, D);
        $implement!(A, B, C, D, E);
        $implement!(A, B, C, D, E, G);
        $implement!(A, B, C, D, E, G, H);
        $implement!(A, B, C, D, E, G, H, I);
    };
}
pub(crate) use for_each_arity;

macro_rules! tuple {
    ($($T:ident),*) => {
        impl<S, $($T: FromDelivery<S>),*> FromDelivery<S> for ($($T,)*) {
            fn from_delivery(_delivery: &Delivery, _state: &S) -> Result<Self, Failure> {
                Ok(($($T::from_delivery(_delivery, _state)?,)*))
            }
        }
    };
}
for_each_arity!(tuple);
