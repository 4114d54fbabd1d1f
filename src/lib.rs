//! A RabbitMQ listener container for tokio. With default settings no message is lost, no consumer
//! dies silently, and no call hangs.
//!
//! ```no_run
//! use rabbit_listener::{Broker, Error, ListenerContainer, Message, Queue, shutdown_signal};
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Error> {
//!     let broker = Broker::connect("amqp://localhost").await?;
//!     let container = ListenerContainer::builder(&broker)
//!         .queue(Queue::quorum("greetings"))
//!         .handler(async |name: String| println!("hello, {name}"))
//!         .start()
//!         .await?;
//!     broker.publisher().send("greetings", Message::text("world")).await?;
//!     container.run_until(shutdown_signal()).await?;
//!     Ok(())
//! }
//! ```
//!
//! **If you are new, start with [the guide](manual::guide).** It goes from an empty project to a
//! tested, observable service. The [recipes](manual::recipes) each solve one common task, and the
//! rest of [the manual](manual) has a page for each topic.
//!
//! | to | see |
//! |---|---|
//! | connect and declare | [`Broker`], [`BrokerSettings`], [`Queue`], [`Exchange`], [`Binding`] |
//! | consume | [`ListenerContainer`], [`ContainerSettings`], [`ContainerGroup`], [`Partitioned`] |
//! | write a listener | [`Handler`], [`MessageListener`], [`Router`], [`BatchHandler`], [`Middleware`] |
//! | deal with failures | [`Failure`], [`classify`], [`RetryPolicy`], [`CircuitBreaker`], [`RateLimit`], [`parked`], [`idempotency`] |
//! | send | [`Publisher`], [`Message`], [`TypedMessage`], [`Destination`] |
//! | watch and test | [`Health`], [`Event`], [`testing`] |
//!
//! The features `redis`, `postgres` and `sqlite` add idempotency stores, the last two an `outbox`, and make a message wait
//! when that database fails. `opentelemetry` adds trace context to messages, `tower` makes a
//! `Service` a listener, and `cli` builds the command line.
//!
//! `aws-lc-rs` (the default) or `ring` provides the cryptography for `amqps://`.

#![cfg_attr(docsrs, feature(doc_cfg))]
#![forbid(unsafe_code)]

// Each module imports only from those above it.
mod causes;
mod error;
mod util;

mod lenient;

mod message;

mod topology;

mod telemetry;

mod amqp;

mod connection;

mod publisher;

mod broker;

#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod sql;

mod listener;

mod retry;

pub mod parked;

mod protocol;

mod consumer;

mod container;

pub mod idempotency;

#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub mod outbox;

pub mod testing;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli_support;

#[cfg(any(doc, doctest))]
pub mod manual;

#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use tokio_rustls::rustls;

#[cfg(feature = "tower")]
pub use self::listener::TowerListener;
pub use self::{
    broker::{Broker, BrokerHealth, QueueInfo},
    connection::{BrokerSettings, Credentials, CredentialsProvider, Secret, TlsSettings},
    container::{
        Consumers, ContainerBuilder, ContainerGroup, ContainerSettings, HasListener, Health,
        ListenerContainer, NeedsListener, QueueHealth, QueueState, StopReport, shutdown_signal,
    },
    error::{Error, ErrorKind},
    listener::{
        AckHandle, AckMode, BatchHandler, BatchListener, BatchOutcome, Blocking, Delivery, Failure,
        FailureError, FailureKind, FromDelivery, FromRef, Handler, IntoReply, Json, MarkFailure,
        MessageListener, Middleware, Next, Router, State, TypedArguments, blocking, classify,
    },
    message::{
        DeliveryMode, Destination, HeaderValue, Headers, IntoDestination, Message, OpaqueValue,
        Priority, TypedMessage,
    },
    publisher::{Publisher, SendError},
    retry::{CircuitBreaker, Exhausted, RateLimit, RetryPolicy},
    telemetry::{Event, Trouble},
    topology::{Binding, Declaration, Exchange, Overflow, Partitioned, Partitions, Queue},
};
