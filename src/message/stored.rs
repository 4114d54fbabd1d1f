//! A message as a database keeps it: a version byte, its destination, its properties and its body.

use bytes::Bytes;

use super::{
    Destination, Message, Text,
    wire::{Cursor, put_short},
};
use crate::Error;

pub(crate) const VERSION: u8 = 1;

const NO_DESTINATION: u8 = 0;
const MANDATORY: u8 = 1;
const MAY_BE_UNROUTABLE: u8 = 2;

/// The record is of a message to be sent, and cannot say what was carried in. So that is left out.
pub(crate) fn encode(message: &Message) -> Result<Vec<u8>, Error> {
    let mut message = message.clone();
    message.shed_carried();
    let mut out = vec![VERSION];
    match message.destination.as_deref() {
        None => out.push(NO_DESTINATION),
        Some(destination) => {
            let destination = destination.clone().for_message(&message);
            destination.check()?;
            out.push(if destination.mandatory { MANDATORY } else { MAY_BE_UNROUTABLE });
            for name in [&destination.exchange, &destination.routing_key].map(Text::as_bytes) {
                put_short(&mut out, name);
            }
        }
    }
    out.extend(message.encode_properties()?);
    out.extend(message.body());
    Ok(out)
}

pub(crate) fn decode(record: &[u8]) -> Option<Message> {
    let mut input = Cursor(record.strip_prefix(&[VERSION])?);
    let destination = match input.u8()? {
        NO_DESTINATION => None,
        kind @ (MANDATORY | MAY_BE_UNROUTABLE) => Some(Box::new(Destination {
            exchange: Text::from_bytes(input.short()?),
            routing_key: Text::from_bytes(input.short()?),
            mandatory: kind == MANDATORY,
            partitioning: None,
        })),
        _ => return None,
    };
    let mut properties = Message::decode_properties(&mut input)?;
    properties.mark_own();
    Some(Message { destination, body: Bytes::copy_from_slice(input.0), ..properties })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[test]
    fn a_message_has_the_documented_bytes() {
        let plain = Message::default().with_id("r").with_body("ok");
        let to = |destination| plain.clone().with_destination(destination);
        for (message, bytes) in [
            (plain.clone(), &b"\x01\x00\x00\x80\x01rok"[..]),
            (to(Destination::queue("q")), b"\x01\x01\x00\x01q\x00\x80\x01rok"),
            (to(Destination::topic("t")), b"\x01\x02\x09amq.topic\x01t\x00\x80\x01rok"),
        ] {
            assert_eq!(encode(&message).unwrap(), bytes);
            assert_eq!(decode(bytes), Some(message));
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn no_record_causes_a_panic(kind in 0_u8..4, rest in vec(any::<u8>(), 0..40)) {
            decode(&[&[VERSION, kind], &rest[..]].concat());
        }
    }
}
