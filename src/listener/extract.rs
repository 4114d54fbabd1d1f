//! The arguments of a function handler.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::{Delivery, Failure};
use crate::{
    message::{Headers, Message, TypedMessage},
    publisher::Publisher,
};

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
    note = "for `State<_>`, call `.state(...)` before `.handler(...)`; for a part of the state, implement `FromRef<{S}>`",
    note = "`Json` and `State` must be `rabbit_listener`'s; axum's have the same names, and do not work here",
    note = "take `Json<T>`, a `TypedMessage`, `String`, `Bytes`, `Headers`, `Message`, `Delivery`, `Publisher` or `State<S>`, or implement `FromDelivery`"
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

/// The body [as that type](Message::to_typed).
#[diagnostic::do_not_recommend]
impl<S, T: TypedMessage> FromDelivery<S> for T {
    fn from_delivery(delivery: &Delivery, _: &S) -> Result<Self, Failure> {
        Ok(delivery.to_typed()?)
    }
}

/// A clone of the container's [state](crate::ContainerBuilder::state), or [a part](FromRef) of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct State<S>(pub S);

impl<S, T: FromRef<S>> FromDelivery<S> for State<T> {
    fn from_delivery(_: &Delivery, state: &S) -> Result<Self, Failure> {
        Ok(Self(T::from_ref(state)))
    }
}

/// A part of the state `S`, which a handler can take as [`State`] in place of the whole.
///
/// ```
/// use rabbit_listener::{ContainerBuilder, FromRef, HasListener, State};
///
/// #[derive(Clone)]
/// struct Mailer;
///
/// struct App {
///     mailer: Mailer,
/// }
///
/// impl FromRef<App> for Mailer {
///     fn from_ref(app: &App) -> Self {
///         app.mailer.clone()
///     }
/// }
///
/// async fn welcome(State(mailer): State<Mailer>, address: String) {}
///
/// fn listen(builder: ContainerBuilder, app: App) -> ContainerBuilder<HasListener> {
///     builder.state(app).handler(welcome)
/// }
/// ```
pub trait FromRef<S> {
    /// Takes the part, for each call.
    fn from_ref(state: &S) -> Self;
}

impl<S: Clone> FromRef<S> for S {
    fn from_ref(state: &S) -> Self {
        state.clone()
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
    /// A publisher of the container's broker.
    Publisher = |delivery| delivery.publisher().clone();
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
