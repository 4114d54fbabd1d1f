//! The frames that we write ourselves.

use bytes::{BufMut, BytesMut};

use crate::{
    Error,
    error::ensure,
    message::{
        Destination,
        wire::{Cursor, put_short},
    },
};

pub(in crate::amqp) const METHOD: u8 = 1;
pub(in crate::amqp) const HEADER: u8 = 2;
pub(in crate::amqp) const BODY: u8 = 3;
pub(in crate::amqp) const END: u8 = 0xCE;
pub(in crate::amqp) const PROTOCOL_HEADER: &[u8] = b"AMQP\0\0\x09\x01";
pub(in crate::amqp) const HEARTBEAT_FRAME: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, END];

/// The type, channel and length in front of a payload.
pub(in crate::amqp) const PREFIX: usize = 7;
pub(in crate::amqp) const OVERHEAD: usize = PREFIX + 1;
/// The class, weight and body size in front of the properties.
const CONTENT_PREFIX: usize = 12;
/// Room to leave in a header frame for what the broker adds, such as `x-death`.
pub(crate) const FRAME_HEADROOM: usize = 1536;

/// A class id and a method id.
pub(in crate::amqp) type Method = (u16, u16);
pub(in crate::amqp) const CONNECTION_START: Method = (10, 10);
pub(in crate::amqp) const CONNECTION_CLOSE: Method = (10, 50);
pub(in crate::amqp) const CONNECTION_CLOSE_OK: Method = (10, 51);
pub(in crate::amqp) const CONNECTION_BLOCKED: Method = (10, 60);
pub(in crate::amqp) const CONNECTION_UNBLOCKED: Method = (10, 61);
pub(in crate::amqp) const CHANNEL_OPEN: Method = (20, 10);
pub(in crate::amqp) const CHANNEL_OPEN_OK: Method = (20, 11);
pub(in crate::amqp) const CHANNEL_CLOSE: Method = (20, 40);
pub(in crate::amqp) const CHANNEL_CLOSE_OK: Method = (20, 41);
pub(in crate::amqp) const BASIC_CANCEL: Method = (60, 30);
pub(in crate::amqp) const BASIC_PUBLISH: Method = (60, 40);
pub(in crate::amqp) const BASIC_RETURN: Method = (60, 50);
pub(in crate::amqp) const BASIC_DELIVER: Method = (60, 60);
pub(in crate::amqp) const BASIC_GET: Method = (60, 70);
pub(in crate::amqp) const BASIC_GET_OK: Method = (60, 71);
pub(in crate::amqp) const BASIC_GET_EMPTY: Method = (60, 72);
pub(in crate::amqp) const BASIC_ACK: Method = (60, 80);
pub(in crate::amqp) const BASIC_REJECT: Method = (60, 90);
pub(in crate::amqp) const BASIC_NACK: Method = (60, 120);

/// The channel and the method, if this is a method frame.
pub(in crate::amqp) fn method_of(frame: &[u8]) -> Option<(u16, Method)> {
    let mut input = Cursor(frame.strip_prefix(&[METHOD])?);
    let (channel, _length) = (input.u16()?, input.u32()?);
    Some((channel, (input.u16()?, input.u16()?)))
}

/// Appends a `channel.close-ok`.
pub(in crate::amqp) fn put_close_ok(out: &mut BytesMut, channel: u16) {
    Frames { out, channel, frame_max: 0 }.method(CHANNEL_CLOSE_OK, |_| {});
}

pub(in crate::amqp) fn put_open_ok(out: &mut BytesMut, channel: u16) {
    // Its one field is a long string, which is reserved and empty.
    Frames { out, channel, frame_max: 0 }.method(CHANNEL_OPEN_OK, |out| out.put_u32(0));
}

/// Properties cannot be split over frames, and a frame over the limit ends the connection.
pub(crate) fn check_header_size(properties: usize, frame_max: usize) -> Result<(), Error> {
    let room = frame_max - OVERHEAD - CONTENT_PREFIX;
    ensure!(
        properties <= room,
        TooLarge,
        "the headers and properties take {properties} bytes, and the broker's frame size allows {room}"
    );
    Ok(())
}

/// Appends frames for one channel to the bytes that wait for the socket.
pub(crate) struct Frames<'a> {
    pub(in crate::amqp) out: &'a mut BytesMut,
    pub(in crate::amqp) channel: u16,
    pub(in crate::amqp) frame_max: usize,
}

impl Frames<'_> {
    pub(crate) fn ack(&mut self, tag: u64, multiple: bool) {
        self.settle(BASIC_ACK, tag, multiple.into());
    }

    /// For a delivery that failed.
    pub(crate) fn reject(&mut self, tag: u64, requeue: bool) {
        self.settle(BASIC_REJECT, tag, requeue.into());
    }

    /// A `basic.nack` with requeue, for a delivery that goes back untouched.
    pub(crate) fn hand_back(&mut self, tag: u64) {
        self.settle(BASIC_NACK, tag, 0b10);
    }

    /// The caller has checked the destination and the size of the properties.
    pub(crate) fn publish(&mut self, destination: &Destination, properties: &[u8], body: &[u8]) {
        self.method(BASIC_PUBLISH, |out| {
            out.put_u16(0);
            put_short(out, destination.exchange.as_bytes());
            put_short(out, destination.routing_key.as_bytes());
            out.put_u8(destination.mandatory.into());
        });
        self.content(properties, body);
    }

    /// The caller has checked the name. The message will need an ack.
    pub(in crate::amqp) fn get(&mut self, queue: &str) {
        self.method(BASIC_GET, |out| {
            out.put_u16(0);
            put_short(out, queue.as_bytes());
            out.put_u8(0);
        });
    }

    pub(in crate::amqp) fn content(&mut self, properties: &[u8], body: &[u8]) {
        self.frame(HEADER, |out| {
            out.put_u16(BASIC_PUBLISH.0);
            out.put_u16(0);
            out.put_u64(body.len() as u64);
            out.put_slice(properties);
        });
        for chunk in body.chunks(self.frame_max - OVERHEAD) {
            self.frame(BODY, |out| out.put_slice(chunk));
        }
    }

    fn settle(&mut self, method: Method, tag: u64, bits: u8) {
        self.method(method, |out| {
            out.put_u64(tag);
            out.put_u8(bits);
        });
    }

    pub(in crate::amqp) fn method(
        &mut self,
        (class, method): Method,
        arguments: impl FnOnce(&mut BytesMut),
    ) {
        self.frame(METHOD, |out| {
            out.put_u16(class);
            out.put_u16(method);
            arguments(out);
        });
    }

    fn frame(&mut self, kind: u8, payload: impl FnOnce(&mut BytesMut)) {
        self.out.put_u8(kind);
        self.out.put_u16(self.channel);
        self.out.put_u32(0);
        let start = self.out.len();
        payload(self.out);
        let length = (self.out.len() - start) as u32;
        self.out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        self.out.put_u8(END);
    }
}

/// The length of the frame at the front of `bytes`, once its prefix is there.
pub(in crate::amqp) fn frame_length(bytes: &[u8]) -> Option<usize> {
    let [_, _, _, size @ ..] = *bytes.first_chunk::<PREFIX>()?;
    Some((u32::from_be_bytes(size) as usize).saturating_add(OVERHEAD))
}
