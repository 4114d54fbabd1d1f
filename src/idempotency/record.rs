//! What is stored for a finished message: a version byte, and then its reply if it had one.

use bytes::Bytes;

use crate::{
    Delivery, Failure,
    message::{stored, unique_id},
};

pub(super) const NO_REPLY: &[u8] = &[stored::VERSION];

/// The record of a call that has succeeded.
pub(super) fn capture(delivery: &Delivery) -> Bytes {
    let Some(mut reply) = delivery.take_reply() else { return Bytes::from_static(NO_REPLY) };
    // Every copy of the reply has one id, so that its receiver can recognise duplicates too.
    reply.id.get_or_insert_with(|| unique_id().into());
    // The effect has happened even if AMQP cannot carry the reply, which the container reports.
    let record = stored::encode(&reply).map_or(Bytes::from_static(NO_REPLY), Bytes::from);
    delivery.reply(reply);
    record
}

/// Gives a duplicate the outcome of the first call.
pub(super) fn replay(record: &[u8], delivery: &Delivery) -> Result<(), Failure> {
    tracing::debug!(queue = delivery.queue(), message_id = delivery.id(), "skipped a duplicate");
    if record != NO_REPLY {
        delivery.reply(stored::decode(record).ok_or_else(|| {
            Failure::permanent(
                "the message has been handled before, but its stored record is damaged or from a newer version",
            )
        })?);
    }
    Ok(())
}
