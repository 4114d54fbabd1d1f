//! A message on its way into the outbox, checked.

use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Destination, Error, ErrorKind, Message,
    amqp::check_header_size,
    error::ensure,
    message::{DIRECT_REPLY_TO, stored},
    telemetry,
};

/// RabbitMQ's default, which is also the most that it advises.
const FRAME_MAX: usize = 128 << 10;
/// The most that RabbitMQ has ever taken by default.
const MAX_BODY: usize = 128 << 20;

pub(super) struct Entry {
    pub(super) id: String,
    /// The hash of its key, which is a stored format. With no key it is random, so that the message
    /// waits for no other.
    pub(super) key: i64,
    pub(super) keyed: bool,
    pub(super) record: Vec<u8>,
}

impl Entry {
    pub(super) fn new(
        destination: Option<Destination>,
        mut message: Message,
    ) -> Result<Self, Error> {
        let destination = destination.or_else(|| message.destination.take().map(|own| *own));
        let destination = destination.ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, "no destination is set on the send or the message")
        })?;
        message.priority.get_or_insert_default();
        message.stamp();
        telemetry::inject(&telemetry::send_span(&destination, &message), &mut message.headers);

        let size = message.body().len();
        ensure!(
            size <= MAX_BODY,
            TooLarge,
            "the body has {size} bytes, and an outbox takes 128 MiB"
        );
        ensure!(
            message.reply_to.as_ref().is_none_or(|address| address.as_str() != DIRECT_REPLY_TO),
            InvalidInput,
            "a relay cannot wait for a direct reply; name a queue in `reply_to`"
        );
        check_header_size(message.encode_properties()?.len(), FRAME_MAX)?;

        let key = message.key_bytes().map(|key| xxh3_64(key) as i64);
        Ok(Self {
            id: message.id().unwrap_or_default().to_owned(),
            keyed: key.is_some(),
            key: key.unwrap_or_else(|| fastrand::i64(..)),
            record: stored::encode(&message.with_destination(destination))?,
        })
    }
}

/// Takes the destination out of a stored message.
pub(super) fn open(record: &[u8]) -> Result<(Destination, Message), Error> {
    let opened = stored::decode(record).and_then(|mut it| Some((*it.destination.take()?, it)));
    opened.ok_or_else(|| {
        Error::new(ErrorKind::Decode, "the row is damaged, or was written by a later release")
    })
}
