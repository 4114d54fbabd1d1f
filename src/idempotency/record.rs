//! What is stored for a finished message: a version byte, and then its reply if it had one.

use bytes::Bytes;

use crate::{
    Delivery, Destination, Error, Failure, Message,
    message::{
        Text, unique_id,
        wire::{Cursor, put_short},
    },
};

const VERSION: u8 = 1;
pub(super) const NO_REPLY: &[u8] = &[VERSION];

const NO_DESTINATION: u8 = 0;
const MANDATORY: u8 = 1;
const MAY_BE_UNROUTABLE: u8 = 2;

/// The record of a call that has succeeded.
pub(super) fn capture(delivery: &Delivery) -> Bytes {
    let Some(mut reply) = delivery.take_reply() else { return Bytes::from_static(NO_REPLY) };
    // Every copy of the reply has one id, so that its receiver can recognise duplicates too.
    reply.id.get_or_insert_with(|| unique_id().into());
    // The effect has happened even if AMQP cannot carry the reply, which the container reports.
    let record = encode(&reply).map_or(Bytes::from_static(NO_REPLY), Bytes::from);
    delivery.reply(reply);
    record
}

/// Gives a duplicate the outcome of the first call.
pub(super) fn replay(record: &[u8], delivery: &Delivery) -> Result<(), Failure> {
    tracing::debug!(queue = delivery.queue(), message_id = delivery.id(), "skipped a duplicate");
    if record != NO_REPLY {
        delivery.reply(decode(record).ok_or_else(|| {
            Failure::permanent(
                "the message has been handled before, but its stored record is damaged or from a newer version",
            )
        })?);
    }
    Ok(())
}

fn encode(reply: &Message) -> Result<Vec<u8>, Error> {
    let mut out = vec![VERSION];
    match reply.destination.as_deref() {
        None => out.push(NO_DESTINATION),
        Some(destination) => {
            destination.check()?;
            out.push(if destination.mandatory { MANDATORY } else { MAY_BE_UNROUTABLE });
            for name in [&destination.exchange, &destination.routing_key].map(Text::as_bytes) {
                put_short(&mut out, name);
            }
        }
    }
    out.extend(reply.encode_properties()?);
    out.extend(reply.body());
    Ok(out)
}

fn decode(record: &[u8]) -> Option<Message> {
    let mut input = Cursor(record.strip_prefix(&[VERSION])?);
    let destination = match input.u8()? {
        NO_DESTINATION => None,
        kind @ (MANDATORY | MAY_BE_UNROUTABLE) => Some(Box::new(Destination {
            exchange: Text::from_bytes(input.short()?),
            routing_key: Text::from_bytes(input.short()?),
            mandatory: kind == MANDATORY,
        })),
        _ => return None,
    };
    let properties = Message::decode_properties(&mut input)?;
    Some(Message { destination, body: Bytes::copy_from_slice(input.0), ..properties })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[test]
    fn a_reply_has_the_documented_bytes() {
        let plain = Message::default().with_id("r").with_body("ok");
        let to = |destination| plain.clone().with_destination(destination);
        for (reply, bytes) in [
            (plain.clone(), &b"\x01\x00\x00\x80\x01rok"[..]),
            (to(Destination::queue("q")), b"\x01\x01\x00\x01q\x00\x80\x01rok"),
            (to(Destination::topic("t")), b"\x01\x02\x09amq.topic\x01t\x00\x80\x01rok"),
        ] {
            assert_eq!(encode(&reply).unwrap(), bytes);
            assert_eq!(decode(bytes), Some(reply));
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
