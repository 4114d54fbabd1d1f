//! Exchanges.

use crate::message::{HeaderValue, Headers};

/// A durable exchange to declare.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Exchange {
    pub(crate) name: String,
    pub(crate) kind: String,
    pub(crate) auto_delete: bool,
    pub(crate) internal: bool,
    pub(crate) arguments: Headers,
}

impl Exchange {
    /// Routes to the bindings whose key equals the routing key.
    pub fn direct(name: impl Into<String>) -> Self {
        Self::custom(name, "direct")
    }

    /// Routes to the bindings whose pattern matches the routing key.
    pub fn topic(name: impl Into<String>) -> Self {
        Self::custom(name, "topic")
    }

    /// Routes to every binding.
    pub fn fanout(name: impl Into<String>) -> Self {
        Self::custom(name, "fanout")
    }

    /// Routes on headers; see [`Binding::match_all`](crate::Binding::match_all).
    pub fn headers(name: impl Into<String>) -> Self {
        Self::custom(name, "headers")
    }

    /// An exchange of any other type, such as a plugin's `x-consistent-hash`.
    pub fn custom(name: impl Into<String>, kind: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            kind: kind.into(),
            auto_delete: false,
            internal: false,
            arguments: Headers::new(),
        }
    }

    /// Has the broker delete the exchange when its last binding goes.
    pub fn auto_delete(self) -> Self {
        Self { auto_delete: true, ..self }
    }

    /// Lets only other exchanges send to this one.
    pub fn internal(self) -> Self {
        Self { internal: true, ..self }
    }

    /// Passes what this exchange cannot route to another one.
    pub fn alternate(self, exchange: impl Into<String>) -> Self {
        self.argument("alternate-exchange", exchange.into())
    }

    /// Sets any other argument.
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<HeaderValue>) -> Self {
        self.arguments.insert(name, value);
        self
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }
}
