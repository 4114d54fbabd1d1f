//! The frame guard: splits what the broker sends into our events and lapin's frames. It never
//! touches the socket.

use super::{
    arena::Arena,
    body::{Body, SMALL},
    budget::{Budget, Charge},
    fault,
    frames::*,
    spill::{SpillFiles, Spilled},
};
use crate::{
    Error, ErrorKind,
    error::ensure,
    message::{Destination, Headers, Message, Text, wire::Cursor},
};

/// The broker adds to headers that already fill a frame, so `frame_max` is no limit on the way in.
const MAX_FRAME: usize = 16 << 20;
/// No RabbitMQ can be configured to take a larger message.
const MAX_BODY: u64 = 512 << 20;

/// How a message came to us.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Envelope {
    pub(crate) tag: u64,
    /// The number that ends the consumer's tag, or 0 if no consumer received it.
    pub(crate) consumer: u32,
    pub(crate) redelivered: bool,
    pub(crate) destination: Destination,
}

#[derive(Debug)]
pub(crate) struct Inbound {
    pub(crate) envelope: Envelope,
    pub(crate) message: Message,
    /// What is in memory, on a channel that limits bytes. A small message has none.
    pub(crate) charge: Option<Charge>,
    /// The body, if it is in a file. That of `message` is then empty.
    pub(crate) spilled: Option<Spilled>,
}

impl Inbound {
    pub(crate) fn new(envelope: Envelope, message: Message) -> Self {
        Self { envelope, message, charge: None, spilled: None }
    }
}

#[cfg(any(test, fuzzing))]
impl PartialEq for Inbound {
    fn eq(&self, other: &Self) -> bool {
        let spilled = |inbound: &Self| inbound.spilled.as_ref().map(Spilled::len);
        (&self.envelope, &self.message, spilled(self))
            == (&other.envelope, &other.message, spilled(other))
    }
}

#[derive(Debug)]
#[cfg_attr(any(test, fuzzing), derive(PartialEq))]
pub(crate) enum ChannelEvent {
    Delivered(Box<Inbound>),
    Returned(Box<Inbound>),
    /// The answer to a `basic.get`, which the call that asked takes out of the inbox.
    Got(Option<Box<Inbound>>),
    Confirmed {
        tag: u64,
        multiple: bool,
        accepted: bool,
    },
    /// The broker has cancelled a consumer.
    Cancelled,
}

/// Takes what the guard finds, in the order of the stream.
pub(in crate::amqp) trait Sink {
    fn event(&mut self, channel: u16, event: ChannelEvent);
    /// The broker waits for an answer, and lapin is not told.
    fn channel_closed(&mut self, channel: u16, cause: Error);
    /// What limits the bytes of this channel's deliveries, if anything does.
    fn budget(&self, channel: u16) -> Option<Budget>;
    fn blocked(&mut self, reason: Option<String>);
    /// The broker's major and minor version, which lapin hides.
    fn version(&mut self, version: (u32, u32));
    fn forward(&mut self, frame: &[u8]);
}

/// The method that announced a message.
#[derive(Clone, Copy, PartialEq)]
enum Arrival {
    Deliver,
    Return,
    Get,
}

/// A message whose frames are still arriving.
struct Partial {
    channel: u16,
    arrival: Arrival,
    inbound: Box<Inbound>,
    awaited: Awaited,
}

enum Awaited {
    Header,
    /// A small body of this size, which nearly always comes in one frame.
    Small(usize),
    Body(Box<Body>),
}

#[derive(Default)]
pub(in crate::amqp) struct Guard {
    /// At most one for each channel, and nearly always at most one in all.
    partials: Vec<Partial>,
    files: SpillFiles,
    arena: Arena,
}

impl Guard {
    /// Handles the whole frames at the front of `bytes`, and returns their length. An error ends
    /// the connection.
    pub(in crate::amqp) fn feed(
        &mut self,
        bytes: &[u8],
        sink: &mut impl Sink,
    ) -> Result<usize, Error> {
        let mut rest = bytes;
        while let Some(length) = frame_length(rest) {
            ensure!(
                !matches!(rest, [0x15 | 0x16, 3, ..]),
                Tls,
                "the server expects TLS on this port; use amqps://"
            );
            ensure!(
                matches!(rest[0], METHOD | HEADER | BODY | 8) && length <= MAX_FRAME,
                Connection,
                "the server does not speak AMQP 0-9-1; check the port"
            );
            let Some(frame) = rest.split_off(..length) else { break };
            let handled = if frame.ends_with(&[END]) { self.frame(frame, sink) } else { None };
            handled.unwrap_or_else(|| {
                Err(Error::new(ErrorKind::Connection, "the broker sent a malformed frame"))
            })?;
        }
        Ok(bytes.len() - rest.len())
    }

    /// `None` means that the frame is malformed.
    fn frame(&mut self, frame: &[u8], sink: &mut impl Sink) -> Option<Result<(), Error>> {
        let channel = u16::from_be_bytes([frame[1], frame[2]]);
        let payload = Cursor(&frame[PREFIX..frame.len() - 1]);
        match frame[0] {
            METHOD => self.method(channel, payload, frame, sink),
            HEADER | BODY => self.content(channel, frame[0], payload, sink),
            _ => Some(Ok(())),
        }
    }

    fn method(
        &mut self,
        channel: u16,
        mut input: Cursor<'_>,
        frame: &[u8],
        sink: &mut impl Sink,
    ) -> Option<Result<(), Error>> {
        // A method frame cuts short any content that its channel was receiving.
        if !self.partials.is_empty() {
            self.partials.retain(|partial| partial.channel != channel);
        }
        match (input.u16()?, input.u16()?) {
            BASIC_DELIVER => {
                let consumer = consumer_number(input.short()?);
                self.begin(channel, Arrival::Deliver, read_envelope(consumer, &mut input)?);
            }
            BASIC_GET_OK => self.begin(channel, Arrival::Get, read_envelope(0, &mut input)?),
            BASIC_GET_EMPTY => sink.event(channel, ChannelEvent::Got(None)),
            BASIC_RETURN => {
                let (_code, _text) = (input.u16()?, input.short()?);
                let destination = read_destination(&mut input)?;
                self.begin(
                    channel,
                    Arrival::Return,
                    Envelope { tag: 0, consumer: 0, redelivered: false, destination },
                );
            }
            method @ (BASIC_ACK | BASIC_NACK) => {
                let (tag, multiple) = (input.u64()?, input.u8()? & 1 != 0);
                sink.event(
                    channel,
                    ChannelEvent::Confirmed { tag, multiple, accepted: method == BASIC_ACK },
                );
            }
            BASIC_CANCEL => {
                sink.event(channel, ChannelEvent::Cancelled);
                sink.forward(frame);
            }
            CHANNEL_CLOSE => {
                sink.channel_closed(channel, fault::closed_by_broker(input.u16()?, input.short()?));
            }
            CONNECTION_START => {
                let _protocol = input.u16()?;
                let properties = Headers::decode(input.long()?)?;
                let mut numbers = properties
                    .get_str("version")
                    .unwrap_or_default()
                    .split('.')
                    .map(|n| n.parse().unwrap_or(0));
                sink.version((numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)));
                sink.forward(frame);
            }
            CONNECTION_CLOSE => {
                return Some(Err(fault::closed_by_broker(input.u16()?, input.short()?)));
            }
            // lapin logs an error if this comes right behind a channel's own close.
            CONNECTION_CLOSE_OK => {
                return Some(Err(Error::new(ErrorKind::Connection, "the connection was closed")));
            }
            CONNECTION_BLOCKED => {
                sink.blocked(Some(String::from_utf8_lossy(input.short()?).into()))
            }
            CONNECTION_UNBLOCKED => sink.blocked(None),
            _ => sink.forward(frame),
        }
        Some(Ok(()))
    }

    fn begin(&mut self, channel: u16, arrival: Arrival, envelope: Envelope) {
        let inbound = Box::new(Inbound::new(envelope, Message::default()));
        self.partials.push(Partial { channel, arrival, inbound, awaited: Awaited::Header });
    }

    fn content(
        &mut self,
        channel: u16,
        kind: u8,
        mut input: Cursor<'_>,
        sink: &mut impl Sink,
    ) -> Option<Result<(), Error>> {
        let index = self.partials.iter().position(|partial| partial.channel == channel)?;
        let partial = &mut self.partials[index];
        let Partial { arrival, inbound, awaited, .. } = partial;
        if let (BODY, &Awaited::Small(size)) = (kind, &*awaited)
            && input.0.len() != size
        {
            *awaited = Awaited::Body(Body::new(0, size, || None, &mut self.files).into());
        }
        let missing = match (kind, &mut *awaited) {
            (HEADER, Awaited::Header) => {
                let _class_and_weight = input.u32()?;
                let size = input.u64().filter(|&size| size <= MAX_BODY)? as usize;
                let properties = input.0.len();
                inbound.message.read_properties(&mut input, |table| self.arena.keep(table))?;
                let budget = || sink.budget(channel).filter(|_| *arrival != Arrival::Return);
                *awaited = if properties + size < SMALL {
                    Awaited::Small(size)
                } else {
                    Awaited::Body(Body::new(properties, size, budget, &mut self.files).into())
                };
                size
            }
            (BODY, Awaited::Small(_)) => {
                inbound.message.body = self.arena.keep(input.0);
                0
            }
            (BODY, Awaited::Body(body)) if input.0.len() <= body.missing() => {
                if let Err(error) = body.append(input.0, &mut self.files) {
                    return Some(Err(error));
                }
                body.missing()
            }
            _ => return None,
        };
        if missing == 0 {
            let Partial { arrival, mut inbound, awaited, .. } = self.partials.swap_remove(index);
            if let Awaited::Body(body) = awaited {
                body.complete(&mut inbound);
            }
            let event = match arrival {
                Arrival::Deliver => ChannelEvent::Delivered(inbound),
                Arrival::Return => ChannelEvent::Returned(inbound),
                Arrival::Get => ChannelEvent::Got(Some(inbound)),
            };
            sink.event(channel, event);
        }
        Some(Ok(()))
    }
}

fn read_envelope(consumer: u32, input: &mut Cursor<'_>) -> Option<Envelope> {
    let (tag, redelivered) = (input.u64()?, input.u8()? != 0);
    Some(Envelope { tag, consumer, redelivered, destination: read_destination(input)? })
}

fn read_destination(input: &mut Cursor<'_>) -> Option<Destination> {
    Some(Destination::received(Text::from_bytes(input.short()?), Text::from_bytes(input.short()?)))
}

fn consumer_number(tag: &[u8]) -> u32 {
    let digits = tag.rsplit(|&byte| byte == b'-').next().unwrap_or_default();
    let add =
        |number: u32, &digit| number.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?);
    digits.iter().try_fold(0, add).unwrap_or(0)
}

/// What a guard made of a stream: its events, the bytes for lapin, and whether it gave up.
#[cfg(any(test, fuzzing))]
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Split {
    pub(crate) events: Vec<(u16, ChannelEvent)>,
    pub(crate) forwarded: Vec<u8>,
    pub(crate) failed: bool,
}

#[cfg(any(test, fuzzing))]
impl Sink for Split {
    fn event(&mut self, channel: u16, event: ChannelEvent) {
        self.events.push((channel, event));
    }
    fn channel_closed(&mut self, _: u16, _: Error) {}
    /// Odd channels spill all that can be spilled.
    fn budget(&self, channel: u16) -> Option<Budget> {
        (channel % 2 == 1).then(|| Budget::new(0))
    }
    fn blocked(&mut self, _: Option<String>) {}
    fn version(&mut self, _: (u32, u32)) {}
    fn forward(&mut self, frame: &[u8]) {
        self.forwarded.extend(frame);
    }
}

/// Runs a guard over `stream`, as if the socket gave it `step` bytes at a time.
#[cfg(any(test, fuzzing))]
pub(crate) fn split_stream(stream: &[u8], step: usize) -> Split {
    let (mut guard, mut split, mut buffer) = (Guard::default(), Split::default(), Vec::new());
    for chunk in stream.chunks(step) {
        buffer.extend(chunk);
        let Ok(used) = guard.feed(&buffer, &mut split) else {
            return Split { failed: true, ..split };
        };
        buffer.drain(..used);
    }
    split
}

#[cfg(test)]
mod tests {
    use bytes::{BufMut, BytesMut};
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::message::wire::put_short;

    const QOS_OK: [u8; 12] = [METHOD, 0, 9, 0, 0, 0, 4, 0, 60, 0, 11, END];

    /// Deliveries with these keys and bodies on three channels, each followed by a frame for lapin.
    fn stream(deliveries: &[(Vec<u8>, Vec<u8>)]) -> Vec<u8> {
        let mut out = BytesMut::new();
        for (tag, (key, body)) in (1..).zip(deliveries) {
            let mut frames = Frames { out: &mut out, channel: 1 + tag as u16 % 3, frame_max: 24 };
            frames.method(BASIC_DELIVER, |out| {
                put_short(out, b"my-app-7");
                out.put_u64(tag);
                out.put_u8(0);
                put_short(out, b"");
                put_short(out, key);
            });
            let message =
                Message { correlation_id: Some(Text::from_bytes(key)), ..Message::default() };
            frames.content(&message.encode_properties().unwrap(), body);
            out.extend(QOS_OK);
        }
        out.into()
    }

    fn deliveries() -> impl Strategy<Value = Vec<(Vec<u8>, Vec<u8>)>> {
        vec((vec(any::<u8>(), 0..6), vec(any::<u8>(), 0..60)), 1..6)
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn deliveries_come_out_whole_however_the_stream_is_cut(
            sent in deliveries(),
            step in 1_usize..200,
        ) {
            let split = split_stream(&stream(&sent), step);
            prop_assert_eq!(split.forwarded, QOS_OK.repeat(sent.len()));
            prop_assert_eq!(split.events.len(), sent.len());
            for ((_, event), (key, body)) in split.events.iter().zip(&sent) {
                let ChannelEvent::Delivered(inbound) = event else { panic!("{event:?}") };
                prop_assert_eq!(inbound.envelope.consumer, 7);
                prop_assert_eq!(inbound.envelope.destination.routing_key.as_bytes(), key);
                prop_assert_eq!(inbound.message.correlation_id.as_ref().unwrap().as_bytes(), key);
                prop_assert_eq!(inbound.message.body(), body);
            }
        }

        #[test]
        fn a_large_body_goes_to_a_file_only_on_a_channel_with_a_budget(
            sent in vec((Just(Vec::new()), vec(any::<u8>(), 1024..1200)), 1..4),
            step in 1_usize..2000,
        ) {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let events = split_stream(&stream(&sent), step).events;
            prop_assert_eq!(events.len(), sent.len());
            for ((channel, event), (_, body)) in events.into_iter().zip(&sent) {
                let ChannelEvent::Delivered(inbound) = event else { panic!("{event:?}") };
                let Inbound { message, spilled, .. } = *inbound;
                prop_assert_eq!(spilled.is_some(), channel % 2 == 1);
                let read = spilled.map(|spilled| runtime.block_on(spilled.read()).unwrap());
                prop_assert_eq!(&[message.body, read.unwrap_or_default()].concat(), body);
            }
        }

        #[test]
        fn a_damaged_stream_gives_the_same_result_however_it_is_cut(
            sent in deliveries(),
            at in any::<prop::sample::Index>(),
            byte in any::<u8>(),
            step in 1_usize..50,
        ) {
            let mut bytes = stream(&sent);
            *at.get_mut(&mut bytes) = byte;
            prop_assert_eq!(split_stream(&bytes, step), split_stream(&bytes, bytes.len()));
        }
    }
}
