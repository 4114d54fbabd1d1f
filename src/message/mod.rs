//! Messages as plain data: headers, properties and a body.

mod address;
mod age;
mod amqp10;
mod body;
pub(crate) mod carried;
mod charset;
mod compression;
mod destination;
mod fragments;
mod headers;
mod partitioning;
mod quality;
pub(crate) mod stored;
mod text;
mod typed;
mod value;
pub(crate) mod wire;

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use self::carried::Carried;
pub(crate) use self::{
    carried::DELIVERY_COUNT,
    compression::DEFAULT_INFLATE_LIMIT,
    destination::{DIRECT_REPLY_TO, TOPIC_EXCHANGE},
    fragments::FRAGMENT,
    partitioning::{Partitioning, Scheme},
    text::{MAX_NAME, Text},
};
pub use self::{
    destination::{Destination, IntoDestination},
    headers::Headers,
    quality::{DeliveryMode, Priority},
    typed::TypedMessage,
    value::{HeaderValue, OpaqueValue},
};

pub(crate) const KEY: &str = "x-message-key";

/// A message: the JMS headers, the AMQP properties, user headers and a body.
///
/// ```
/// # use rabbit_listener::{Message, Priority};
/// # use std::time::Duration;
/// let message = Message::text("hello")
///     .with_id("greeting-1")
///     .with_priority(Priority::EXPEDITED)
///     .with_ttl(Duration::from_secs(60))
///     .with_header("tenant", "acme");
/// assert_eq!(message.to_text()?, "hello");
/// # Ok::<(), rabbit_listener::Error>(())
/// ```
///
/// What is left unset comes from the [`Publisher`](crate::Publisher). Another client can put any
/// bytes in a text property. The getters show U+FFFD for those that are not UTF-8, and the message
/// keeps the exact bytes when it is sent on.
///
/// A received message can be sent on, or returned as a reply. What acted on its way in is then left
/// out, unless you have set it since: its user id, its time to live, the headers `CC`, `BCC` and
/// `x-delay`, and the records of its deaths, deliveries and retries.
#[derive(Clone, Default, PartialEq)]
pub struct Message {
    pub(crate) body: Bytes,
    pub(crate) headers: Headers,
    pub(crate) destination: Option<Box<Destination>>,
    pub(crate) delivery_mode: Option<DeliveryMode>,
    pub(crate) priority: Option<Priority>,
    pub(crate) ttl: Option<Duration>,
    pub(crate) timestamp: Option<u64>,
    pub(crate) id: Option<Text>,
    pub(crate) correlation_id: Option<Text>,
    pub(crate) reply_to: Option<Text>,
    pub(crate) message_type: Option<Text>,
    pub(crate) user_id: Option<Text>,
    pub(crate) app_id: Option<Text>,
    pub(crate) content_type: Option<Text>,
    pub(crate) content_encoding: Option<Text>,
    pub(crate) carried: Carried,
}

macro_rules! text_properties {
    ($($(#[$doc:meta])* $field:ident, $setter:ident;)*) => {$(
        $(#[$doc])*
        pub fn $field(&self) -> Option<&str> {
            self.$field.as_ref().map(Text::as_str)
        }

        #[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), "), which holds up to 255 bytes.")]
        #[must_use]
        pub fn $setter(mut self, value: impl Into<String>) -> Self {
            self.$field = Some(value.into().into());
            self
        }
    )*};
}

impl Message {
    text_properties! {
        /// The message id. A send generates a UUIDv7 for a message that has none.
        id, with_id;
        /// The id that ties a reply to its request.
        correlation_id, with_correlation_id;
        /// The `type` property, which [`Router::by_type`](crate::Router::by_type) dispatches on.
        message_type, with_message_type;
        /// The application that sent the message.
        app_id, with_app_id;
        /// The MIME type of the body.
        content_type, with_content_type;
        /// The compression of the body, its charset, or both, as in `gzip, UTF-8`.
        content_encoding, with_content_encoding;
    }

    /// The sender's login. The broker refuses a message that names anyone else.
    pub fn user_id(&self) -> Option<&str> {
        self.user_id.as_ref().map(Text::as_str)
    }

    /// Sets [`user_id`](Self::user_id), which holds up to 255 bytes.
    #[must_use]
    pub fn with_user_id(mut self, value: impl Into<String>) -> Self {
        self.carried.claim(Carried::USER_ID);
        Self { user_id: Some(value.into().into()), ..self }
    }

    /// The body.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// Takes the body, without a copy.
    pub fn into_body(self) -> Bytes {
        self.body
    }

    /// Replaces the body and keeps everything else.
    #[must_use]
    pub fn with_body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// The user headers.
    pub fn headers(&self) -> &Headers {
        &self.headers
    }

    /// The user headers, to change them.
    pub fn headers_mut(&mut self) -> &mut Headers {
        &mut self.headers
    }

    /// Sets a user header.
    #[must_use]
    pub fn with_header(mut self, name: impl Into<String>, value: impl Into<HeaderValue>) -> Self {
        self.headers.insert(name, value);
        self
    }

    /// The key that it is ordered by, such as a customer's id.
    pub fn key(&self) -> Option<&str> {
        str::from_utf8(self.key_bytes()?).ok()
    }

    pub(crate) fn key_bytes(&self) -> Option<&[u8]> {
        self.headers.get(KEY)?.as_bytes()
    }

    /// Sets the key, which travels in the header `x-message-key`. An outbox sends the messages of one
    /// key in the order of their commits, and [partitions](crate::Partitioned) keep that order.
    #[must_use]
    pub fn with_key(self, key: impl Into<String>) -> Self {
        self.with_header(KEY, key.into())
    }

    /// Where it goes when its send names no destination. For where a received message was sent, see
    /// [`Delivery::destination`](crate::Delivery::destination).
    pub fn destination(&self) -> Option<&Destination> {
        self.destination.as_deref()
    }

    /// Sets where the message goes when its send names no destination.
    #[must_use]
    pub fn with_destination(self, destination: impl Into<Destination>) -> Self {
        Self { destination: Some(Box::new(destination.into())), ..self }
    }

    /// The delivery mode, if one is set. The broker treats a message without one as transient.
    pub fn delivery_mode(&self) -> Option<DeliveryMode> {
        self.delivery_mode
    }

    /// Sets the delivery mode.
    #[must_use]
    pub fn with_delivery_mode(self, mode: DeliveryMode) -> Self {
        Self { delivery_mode: Some(mode), ..self }
    }

    /// The priority, which is [`Priority::NORMAL`] if none is set.
    pub fn priority(&self) -> Priority {
        self.priority.unwrap_or_default()
    }

    /// Sets the priority.
    #[must_use]
    pub fn with_priority(self, priority: Priority) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// How long the message may wait in a queue, or `None` if it never expires.
    pub fn ttl(&self) -> Option<Duration> {
        self.ttl.filter(|ttl| !ttl.is_zero())
    }

    /// Sets the time to live, rounded up to a millisecond and at most ten years. As in JMS, zero
    /// means that the message never expires, whatever its publisher's default.
    #[must_use]
    pub fn with_ttl(mut self, ttl: Duration) -> Self {
        self.carried.claim(Carried::TTL);
        Self { ttl: Some(ttl), ..self }
    }

    /// When the message was sent, to the second.
    pub fn timestamp(&self) -> Option<SystemTime> {
        value::from_unix(self.timestamp?)
    }

    /// Sets the timestamp, which a send otherwise takes from the clock.
    #[must_use]
    pub fn with_timestamp(mut self, time: SystemTime) -> Self {
        self.timestamp = Some(value::to_unix(time));
        self
    }

    /// Where the sender wants a reply. As in Spring AMQP, `exchange/key` names an exchange. The
    /// addresses of AMQP 1.0 and STOMP, such as `/queues/name` and `/topic/key`, are read too.
    pub fn reply_to(&self) -> Option<Destination> {
        Some(Destination::from_address(self.reply_address()?.as_bytes()))
    }

    pub(crate) fn reply_address(&self) -> Option<&Text> {
        self.reply_to.as_ref().filter(|address| !address.as_str().trim().is_empty())
    }

    /// Sets where a reply should go. It is written as Spring AMQP reads it or, for an exchange
    /// that has a `/` in its name, in AMQP 1.0's form.
    #[must_use]
    pub fn with_reply_to(self, destination: Destination) -> Self {
        Self { reply_to: Some(destination.to_address()), ..self }
    }

    /// Makes it a new message: without what it carried in, and with what every message gets.
    pub(crate) fn stamp(&mut self) {
        self.shed_carried();
        self.delivery_mode.get_or_insert_default();
        self.timestamp.get_or_insert_with(|| value::to_unix(SystemTime::now()));
        self.id.get_or_insert_with(|| unique_id().into());
        // Only a queue can give this count, so it goes even if it was copied over by name.
        self.headers.remove(DELIVERY_COUNT);
    }
}

pub(crate) fn unique_id() -> String {
    uuid::Uuid::now_v7().hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()).to_owned()
}

/// A duration in whole milliseconds, rounded up so that a short one never becomes zero.
pub(crate) fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(i64::MAX)
}

/// RabbitMQ closes the channel over a longer time to live.
pub(crate) const MAX_TTL: Duration = Duration::from_secs(10 * 365 * 86_400);

// Shows neither the body nor the values of headers, which must not reach logs.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id)
            .field("type", &self.message_type)
            .field("content_type", &self.content_type)
            .field("headers", &self.headers.iter().map(|(name, _)| name).collect::<Vec<_>>())
            .field("body_bytes", &self.body.len())
            .finish_non_exhaustive()
    }
}
