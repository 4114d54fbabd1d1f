//! Where a message goes.

use std::fmt;

use super::Text;
use crate::Error;

pub(crate) const TOPIC_EXCHANGE: &str = "amq.topic";
pub(crate) const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

/// Where a message goes: a queue, a topic, or an exchange and a routing key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub(crate) exchange: Text,
    pub(crate) routing_key: Text,
    pub(crate) mandatory: bool,
}

impl Destination {
    /// The queue of that name. A send fails if it does not exist.
    pub fn queue(name: impl Into<String>) -> Self {
        Self::exchange("", name)
    }

    /// Every [subscription](crate::Queue::subscribe) that matches `topic`, such as
    /// `orders.eu.created`. Having no subscriber is not an error.
    pub fn topic(topic: impl Into<String>) -> Self {
        Self::exchange(TOPIC_EXCHANGE, topic).allow_unroutable()
    }

    /// The queues that `exchange` routes `routing_key` to. A send fails if there are none.
    pub fn exchange(exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        Self {
            exchange: exchange.into().into(),
            routing_key: routing_key.into().into(),
            mandatory: true,
        }
    }

    /// Lets a send succeed when no queue takes the message, which the broker then drops.
    #[must_use]
    pub fn allow_unroutable(self) -> Self {
        Self { mandatory: false, ..self }
    }

    /// The exchange. It is empty for a queue.
    pub fn exchange_name(&self) -> &str {
        self.exchange.as_str()
    }

    /// The routing key: for a queue its name, and for a topic the topic.
    pub fn routing_key(&self) -> &str {
        self.routing_key.as_str()
    }

    /// The destination that a message with this exchange and key was sent to.
    pub(crate) fn received(exchange: Text, routing_key: Text) -> Self {
        Self { mandatory: exchange.as_str() != TOPIC_EXCHANGE, exchange, routing_key }
    }

    pub(crate) fn queue_name(&self) -> Option<&str> {
        self.exchange_name().is_empty().then(|| self.routing_key())
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.exchange.check("exchange name")?;
        self.routing_key.check(if self.queue_name().is_some() {
            "queue name"
        } else {
            "routing key"
        })
    }

    /// Reads an address as Spring AMQP writes it: `queue`, `/queue`, `exchange/key` or
    /// `type://exchange/key`.
    pub(crate) fn from_address(address: &[u8]) -> Self {
        fn split(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
            let slash = bytes.iter().position(|&byte| byte == b'/')?;
            Some((&bytes[..slash], &bytes[slash + 1..]))
        }
        let (exchange, key) = match split(address) {
            // The broker ends a direct reply address with base64, which has slashes.
            _ if address.starts_with(DIRECT_REPLY_TO.as_bytes()) => (&[][..], address),
            Some(([.., b':'], [b'/', rest @ ..])) => split(rest).unwrap_or((rest, &[])),
            Some(parts) => parts,
            None => (&[][..], address),
        };
        Self::received(Text::from_bytes(exchange), Text::from_bytes(key))
    }

    /// The inverse of [`Self::from_address`].
    pub(crate) fn to_address(&self) -> Text {
        match self.queue_name() {
            Some(name) if !name.contains('/') || name.starts_with(DIRECT_REPLY_TO) => {
                self.routing_key.clone()
            }
            _ => {
                let short = [self.exchange.as_bytes(), b"/", self.routing_key.as_bytes()].concat();
                // With the exchange `a:` and the key `/b`, the short form would read as a type.
                let read = Self::from_address(&short);
                let misread =
                    (&read.exchange, &read.routing_key) != (&self.exchange, &self.routing_key);
                let needs_type = misread && !self.exchange_name().contains('/');
                Text::from_bytes(
                    &[if needs_type { &b"direct://"[..] } else { b"" }, &short].concat(),
                )
            }
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.exchange_name() {
            "" => write!(f, "queue {:?}", self.routing_key),
            TOPIC_EXCHANGE => write!(f, "topic {:?}", self.routing_key),
            _ => write!(f, "exchange {:?} with key {:?}", self.exchange, self.routing_key),
        }
    }
}

impl crate::lenient::Setting for Destination {
    const EXPECTED: &'static str = r#"a queue name or "exchange/key""#;

    fn parse(text: &str) -> Option<Self> {
        (!text.is_empty()).then(|| Self::from_address(text.as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reply_addresses_follow_springs_grammar() {
        for (address, exchange, key) in [
            ("replies", "", "replies"),
            ("/replies", "", "replies"),
            ("/a/b", "", "a/b"),
            ("ex/", "ex", ""),
            ("ex/a/b", "ex", "a/b"),
            ("direct://ex/key", "ex", "key"),
            ("amq.rabbitmq.reply-to.g1/x+y==", "", "amq.rabbitmq.reply-to.g1/x+y=="),
        ] {
            assert_eq!(
                Destination::from_address(address.as_bytes()),
                Destination::exchange(exchange, key)
            );
        }
    }

    #[test]
    fn an_address_that_looks_like_another_form_reads_back_as_its_destination() {
        for (exchange, key) in [("ee:", "/key"), ("ee:", "/ee:/key"), (DIRECT_REPLY_TO, "key")] {
            let destination = Destination::exchange(exchange, key);
            assert_eq!(Destination::from_address(destination.to_address().as_bytes()), destination);
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn an_address_reads_back_as_its_destination(
            exchange in "[a-z.]{0,6}",
            key in "[a-z/:é]{0,9}",
        ) {
            let destination = Destination::exchange(exchange, key);
            prop_assert_eq!(
                Destination::from_address(destination.to_address().as_bytes()),
                destination
            );
        }
    }
}
