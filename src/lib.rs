#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

// Each module imports only from those above it.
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

mod listener;

mod retry;

pub mod parked;

mod container;

pub mod idempotency;

pub mod testing;

#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use tokio_rustls::rustls;

#[cfg(feature = "tower")]
pub use self::listener::TowerListener;
pub use self::{
    broker::{Broker, QueueInfo},
    connection::{BrokerSettings, Credentials, CredentialsProvider, Secret, TlsSettings},
    container::{
        Consumers, ContainerBuilder, ContainerGroup, ContainerSettings, HasListener, Health,
        ListenerContainer, NeedsListener, QueueHealth, QueueState, StopReport, Trouble,
        shutdown_signal,
    },
    error::{Error, ErrorKind},
    listener::{
        AckHandle, AckMode, BatchHandler, BatchListener, BatchOutcome, Blocking, Delivery, Failure,
        FromDelivery, Handler, IntoReply, Json, MessageListener, Middleware, Next, Router, State,
        blocking,
    },
    message::{DeliveryMode, Destination, HeaderValue, Headers, Message, OpaqueValue, Priority},
    publisher::{Publisher, SendError},
    retry::{CircuitBreaker, Exhausted, RetryPolicy},
    telemetry::Event,
    topology::{Binding, Declaration, Exchange, Overflow, Queue},
};
