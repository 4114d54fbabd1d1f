//! Reply addresses, as Spring AMQP and RabbitMQ's protocols write them.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};

use super::{DIRECT_REPLY_TO, Destination, TOPIC_EXCHANGE, Text};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

impl Destination {
    /// What an address means in the protocol whose form it has.
    pub(crate) fn from_address(address: &[u8]) -> Self {
        from_path(address).unwrap_or_else(|| Self::from_spring_address(address))
    }

    /// Reads `queue`, `/queue`, `exchange/key` or `type://exchange/key`.
    pub(super) fn from_spring_address(address: &[u8]) -> Self {
        match split(address) {
            // The broker ends a direct reply address with base64, which has slashes.
            _ if address.starts_with(DIRECT_REPLY_TO.as_bytes()) => to(b"", address),
            Some(([.., b':'], [b'/', rest @ ..])) => {
                let (exchange, key) = split(rest).unwrap_or((rest, b""));
                to(exchange, key)
            }
            Some((exchange, key)) => to(exchange, key),
            None => to(b"", address),
        }
    }

    /// All that an address can mean, likeliest first. A queue can have any name, so only the broker
    /// knows which is right.
    pub(crate) fn readings_of(address: &[u8]) -> Vec<Self> {
        let (spring, name) = (Self::from_spring_address(address), to(b"", address));
        // Nothing marks `a/b` as an address, and an exchange `a` could pass the reply to strangers.
        let unmarked = matches!(split(address), Some(([.., last], _)) if *last != b':');
        let rest = if unmarked { [name, spring] } else { [spring, name] };
        let mut readings: Vec<_> = from_path(address).into_iter().chain(rest).collect();
        readings.dedup();
        readings
    }

    /// The inverse of [`Self::from_address`].
    pub(crate) fn to_address(&self) -> Text {
        match self.queue_name() {
            Some(name) if !name.contains('/') || self.is_direct_reply() => self.routing_key.clone(),
            // Spring's forms cannot name it.
            None if self.exchange_name().contains('/') => {
                let [exchange, key] = [&self.exchange, &self.routing_key]
                    .map(|name| percent_encode(name.as_bytes(), ESCAPED));
                format!("/exchanges/{exchange}/{key}").into()
            }
            _ => {
                let short = [self.exchange.as_bytes(), b"/", self.routing_key.as_bytes()].concat();
                // The exchange `a:` with the key `/b` would read as a type, and the queue `topic/b`
                // as STOMP's form.
                let read = Self::from_address(&short);
                let misread =
                    (&read.exchange, &read.routing_key) != (&self.exchange, &self.routing_key);
                Text::from_bytes(&[if misread { &b"direct://"[..] } else { b"" }, &short].concat())
            }
        }
    }

    pub(crate) fn is_direct_reply(&self) -> bool {
        self.queue_name().is_some_and(|name| name.starts_with(DIRECT_REPLY_TO))
    }
}

/// Reads the forms of AMQP 1.0 and of STOMP.
fn from_path(address: &[u8]) -> Option<Destination> {
    let (kind, rest) = split(address.strip_prefix(b"/")?)?;
    let unescape = |part: &[u8]| match kind {
        b"queues" | b"exchanges" => percent_decode(part).collect(),
        _ => unescape_slashes(part),
    };
    let parts: Vec<_> = rest.split(|&byte| byte == b'/').map(unescape).collect();
    Some(match (kind, &parts[..]) {
        (_, [first, ..]) if first.is_empty() => return None,
        (b"queues" | b"queue", [name]) => to(b"", name),
        (b"amq", [word, name]) if word == b"queue" => to(b"", name),
        (b"reply-queue", _) => to(b"", &unescape(rest)),
        (b"topic", [key]) => to(TOPIC_EXCHANGE.as_bytes(), key),
        (b"exchanges" | b"exchange", [exchange]) => to(exchange, b""),
        (b"exchanges" | b"exchange", [exchange, key]) => to(exchange, key),
        _ => return None,
    })
}

/// STOMP has no other escape, so any other `%` stands for itself.
fn unescape_slashes(mut rest: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(rest.len());
    loop {
        let byte;
        (byte, rest) = match rest {
            [b'%', b'2', b'F', rest @ ..] => (b'/', rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return plain,
        };
        plain.push(byte);
    }
}

fn split(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let slash = bytes.iter().position(|&byte| byte == b'/')?;
    Some((&bytes[..slash], &bytes[slash + 1..]))
}

fn to(exchange: &[u8], key: &[u8]) -> Destination {
    Destination::received(Text::from_bytes(exchange), Text::from_bytes(key))
}

#[cfg(test)]
mod tests {
    use percent_encoding::utf8_percent_encode;
    use proptest::prelude::*;

    use super::*;

    const NAME: &str = "(queues?|exchanges?|topic|amq|%2F|[/:%é]){1,6}";

    #[test]
    fn each_protocols_forms_are_read() {
        for (address, exchange, key) in [
            ("replies", "", "replies"),
            ("/replies", "", "replies"),
            ("/a/b", "", "a/b"),
            ("ex/", "ex", ""),
            ("ex/a/b", "ex", "a/b"),
            ("direct://ex/key", "ex", "key"),
            ("amq.rabbitmq.reply-to.g1/x+y==", "", "amq.rabbitmq.reply-to.g1/x+y=="),
            ("/queues/amq.rabbitmq.reply-to.g1%2Fx%3D", "", "amq.rabbitmq.reply-to.g1/x="),
            ("/exchanges/e%20x", "e x", ""),
            ("/queue/a%2Fb%20", "", "a/b%20"),
            ("/amq/queue/a", "", "a"),
            ("/reply-queue/a/b", "", "a/b"),
            ("/exchange/ex/key", "ex", "key"),
            ("/topic/a.b", "amq.topic", "a.b"),
            ("/queue/a/b", "", "queue/a/b"),
            ("/queue/", "", "queue/"),
        ] {
            let read = Destination::from_address(address.as_bytes());
            assert_eq!((read.exchange_name(), read.routing_key()), (exchange, key), "{address}");
        }
    }

    #[test]
    fn an_address_that_looks_like_another_form_reads_back_as_its_destination() {
        for (exchange, key) in
            [("ee:", "/key"), ("ee:", "/ee:/key"), (DIRECT_REPLY_TO, "key"), ("", "queue/a")]
        {
            let destination = Destination::exchange(exchange, key);
            assert_eq!(Destination::from_address(destination.to_address().as_bytes()), destination);
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn an_address_reads_back_as_its_destination(exchange in "([a-z./:]{1,6})?", key in NAME) {
            let destination = Destination::exchange(exchange, key);
            prop_assert_eq!(
                Destination::from_address(destination.to_address().as_bytes()),
                destination
            );
        }

        #[test]
        fn any_name_survives_its_protocols_escapes(exchange in NAME, key in NAME) {
            let read = |address: String| Destination::from_address(address.as_bytes());
            let [x, k] = [&exchange, &key].map(|name| utf8_percent_encode(name, NON_ALPHANUMERIC));
            prop_assert_eq!(read(format!("/queues/{k}")), Destination::queue(&key));
            prop_assert_eq!(
                read(format!("/exchanges/{x}/{k}")),
                Destination::exchange(&exchange, &key)
            );
            let stomp = key.replace("%2F", "/");
            let escaped = stomp.replace('/', "%2F");
            prop_assert_eq!(read(format!("/queue/{escaped}")), Destination::queue(stomp));
        }

        #[test]
        fn the_readings_have_the_queue_of_that_name_and_every_grammars_meaning(address in NAME) {
            let bytes = address.as_bytes();
            let readings = Destination::readings_of(bytes);
            prop_assert!(readings.contains(&Destination::queue(&address)));
            prop_assert!(readings.contains(&Destination::from_address(bytes)));
            prop_assert!(readings.contains(&Destination::from_spring_address(bytes)));
            prop_assert_eq!(readings.len() == 1, !address.contains('/'));
        }
    }
}
