//! Rust types that are messages.

use serde::{Serialize, de::DeserializeOwned};

use super::{Destination, Message};
use crate::{Error, ErrorKind};

/// Where Spring AMQP's JSON converter puts the type.
const SPRING_TYPE_ID: &str = "__TypeId__";

/// A type that travels as JSON, with its name, its usual destination and its key declared once.
/// [`typed_message!`](crate::typed_message) implements it in one line.
///
/// [`Publisher::publish`](crate::Publisher::publish) and the outbox send it. A handler takes it as
/// an argument, and [`Router::on`](crate::Router::on) routes by that argument.
///
/// ```no_run
/// use rabbit_listener::{Broker, Destination, Error, ListenerContainer, Queue, Router, typed_message};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct OrderPlaced {
///     customer: String,
/// }
/// typed_message!(OrderPlaced, "order.placed", to = Destination::topic(Self::TYPE));
///
/// async fn bill(order: OrderPlaced) {
///     println!("billing {}", order.customer);
/// }
///
/// async fn run(broker: Broker) -> Result<ListenerContainer, Error> {
///     let billing = ListenerContainer::builder(&broker)
///         .queue(Queue::quorum("billing").receiving::<OrderPlaced>())
///         .handler(Router::by_type().on(bill))
///         .start()
///         .await?;
///     broker.publisher().publish(&OrderPlaced { customer: "alice".into() }).await?;
///     Ok(billing)
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a typed message",
    note = "declare it with `typed_message!`, or send `Message::json(&value)?` with `send`"
)]
pub trait TypedMessage: Serialize + DeserializeOwned {
    /// Its name, which travels in the [`type`](Message::message_type) property. Stored messages have
    /// it, so keep it when you rename the Rust type.
    const TYPE: &'static str;

    /// Where it goes, unless a send names another place.
    fn destination() -> Destination;

    /// The [key](Message::with_key) that it is ordered by. By default it has none.
    fn key(&self) -> Option<String> {
        None
    }
}

/// Implements [`TypedMessage`], with the type's name, its destination and perhaps its key.
///
/// `to` is a queue's name or a [`Destination`]. `key` gives anything that can be displayed.
///
/// ```
/// use rabbit_listener::{Message, typed_message};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Charge {
///     customer: u64,
/// }
/// typed_message!(Charge, "payment.charge", to = "payments", key = |charge| charge.customer);
///
/// let message = Message::typed(&Charge { customer: 7 })?;
/// assert_eq!((message.message_type(), message.key()), (Some("payment.charge"), Some("7")));
/// # Ok::<(), rabbit_listener::Error>(())
/// ```
#[macro_export]
macro_rules! typed_message {
    ($type:ty, $name:expr, to = $to:expr $(, key = |$value:pat_param| $key:expr)? $(,)?) => {
        impl $crate::TypedMessage for $type {
            const TYPE: &'static str = $name;

            fn destination() -> $crate::Destination {
                ::std::convert::Into::into($to)
            }

            $(fn key(&self) -> ::std::option::Option<::std::string::String> {
                let $value = self;
                ::std::option::Option::Some(::std::string::ToString::to_string(&$key))
            })?
        }
    };
}

impl Message {
    /// A message with `value` as its JSON body, and with its type, destination and key. Use it to
    /// set more before a `send`, or to give a value to a test.
    ///
    /// # Errors
    /// As [`json`](Self::json).
    pub fn typed<T: TypedMessage>(value: &T) -> Result<Self, Error> {
        let message =
            Self::json(value)?.with_message_type(T::TYPE).with_destination(T::destination());
        Ok(value.key().into_iter().fold(message, Self::with_key))
    }

    /// The body as a `T`. A message that names no type is taken to be one.
    ///
    /// # Errors
    /// If its `type` property names another type, or as [`to_json`](Self::to_json).
    pub fn to_typed<T: TypedMessage>(&self) -> Result<T, Error> {
        match self.message_type() {
            Some(other) if !other.is_empty() && !self.type_names().any(|name| name == T::TYPE) => {
                let text = format!("the message has the type {other:?}, not {:?}", T::TYPE);
                Err(Error::new(ErrorKind::Decode, text))
            }
            _ => self.to_json(),
        }
    }

    pub(crate) fn type_names(&self) -> impl Iterator<Item = &str> + Clone {
        [self.message_type(), self.headers.get_str(SPRING_TYPE_ID)].into_iter().flatten()
    }
}
