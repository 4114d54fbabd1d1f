//! Bindings.

use crate::message::{HeaderValue, Headers};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Target {
    Queue(String),
    Exchange(String),
}

/// A route from an exchange to a queue or to another exchange.
///
/// ```
/// # use rabbit_listener::Binding;
/// Binding::queue("eu-orders", "orders").key("*.eu");
/// Binding::queue("pdf-reports", "documents").match_all([("format", "pdf"), ("kind", "report")]);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Binding {
    pub(crate) target: Target,
    pub(crate) source: String,
    pub(crate) key: String,
    pub(crate) arguments: Headers,
}

impl Binding {
    /// Feeds `queue` from the exchange `source`.
    pub fn queue(queue: impl Into<String>, source: impl Into<String>) -> Self {
        Self::new(Target::Queue(queue.into()), source.into())
    }

    /// Feeds `exchange` from the exchange `source`.
    pub fn exchange(exchange: impl Into<String>, source: impl Into<String>) -> Self {
        Self::new(Target::Exchange(exchange.into()), source.into())
    }

    fn new(target: Target, source: String) -> Self {
        Self { target, source, key: String::new(), arguments: Headers::new() }
    }

    /// Sets the routing key or the topic pattern.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: key.into(), ..self }
    }

    /// On a headers exchange, takes the messages that have all of these headers.
    pub fn match_all<N: Into<String>, V: Into<HeaderValue>>(
        mut self,
        headers: impl IntoIterator<Item = (N, V)>,
    ) -> Self {
        self.arguments.extend(headers);
        self.argument("x-match", "all")
    }

    /// On a headers exchange, takes the messages that have any of these headers.
    pub fn match_any<N: Into<String>, V: Into<HeaderValue>>(
        self,
        headers: impl IntoIterator<Item = (N, V)>,
    ) -> Self {
        self.match_all(headers).argument("x-match", "any")
    }

    /// Sets any other argument.
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<HeaderValue>) -> Self {
        self.arguments.insert(name, value);
        self
    }
}
