//! A connection with one channel.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Range;

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame};
use amq_protocol::protocol::constants::{FRAME_BODY, FRAME_HEADER, FRAME_METHOD};
use amq_protocol::protocol::{AMQPClass, BasicProperties, basic, channel, confirm, connection};
use amq_protocol::uri::AMQPUri;
use anyhow::{Error, Result, bail, ensure};
use scripted_peer::wire;

const CHANNEL: u16 = 1;
const DELIVER: [u8; 4] = [0, 60, 0, 60];

#[derive(Debug, PartialEq)]
pub enum Frame {
    /// A message's body, which has to fit in one frame.
    Message,
    Header,
    Method(Box<AMQPClass>),
    Other,
}

pub struct Connection {
    socket: TcpStream,
    input: Vec<u8>,
    unread: Range<usize>,
    latest: Range<usize>,
    /// It is written before the next read that waits.
    pub output: Vec<u8>,
}

impl Connection {
    pub fn open(url: &str) -> Result<Self> {
        use connection::AMQPMethod as Method;
        let AMQPUri { authority, vhost, .. } = url.parse().map_err(Error::msg)?;
        let socket = TcpStream::connect((authority.host, authority.port))?;
        socket.set_nodelay(true)?;
        let (input, output) = (vec![0; 1 << 20], b"AMQP\0\0\x09\x01".to_vec());
        let mut this = Self { socket, input, unread: 0..0, latest: 0..0, output };
        this.answer()?;
        let login = format!("\0{}\0{}", authority.userinfo.username, authority.userinfo.password);
        let start = connection::StartOk {
            mechanism: "PLAIN".into(),
            response: login.into(),
            locale: "en_US".into(),
            ..Default::default()
        };
        this.call(0, AMQPClass::Connection(Method::StartOk(start)))?;
        let tune =
            connection::TuneOk { channel_max: 1, frame_max: wire::FRAME_MAX as u32, heartbeat: 0 };
        wire::encode_method(0, AMQPClass::Connection(Method::TuneOk(tune)), &mut this.output);
        let open = connection::Open { virtual_host: vhost.into() };
        this.call(0, AMQPClass::Connection(Method::Open(open)))?;
        this.call(CHANNEL, AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})))?;
        Ok(this)
    }

    pub fn select_confirms(&mut self) -> Result<()> {
        let select = confirm::AMQPMethod::Select(confirm::Select { nowait: false });
        self.call(CHANNEL, AMQPClass::Confirm(select))
    }

    /// With no prefetch, it does not ack.
    pub fn consume(&mut self, queue: &str, prefetch: Option<u16>) -> Result<()> {
        if let Some(prefetch_count) = prefetch {
            let qos = basic::Qos { prefetch_count, global: false };
            self.call(CHANNEL, AMQPClass::Basic(basic::AMQPMethod::Qos(qos)))?;
        }
        let (queue, no_ack) = (queue.into(), prefetch.is_none());
        let consume = basic::Consume { queue, no_ack, ..Default::default() };
        self.call(CHANNEL, AMQPClass::Basic(basic::AMQPMethod::Consume(consume)))
    }

    pub fn ack(&mut self, delivery_tag: u64) {
        let ack = basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple: true });
        wire::encode_method(CHANNEL, AMQPClass::Basic(ack), &mut self.output);
    }

    pub fn next(&mut self) -> Result<Frame> {
        let length = loop {
            if let Some(frame) = wire::first_frame(&self.input[self.unread.clone()]) {
                break frame.len();
            }
            self.flush()?;
            self.input.copy_within(self.unread.clone(), 0);
            let read = self.socket.read(&mut self.input[self.unread.len()..])?;
            ensure!(read > 0, "the connection has ended");
            self.unread = 0..self.unread.len() + read;
        };
        self.latest = self.unread.start..self.unread.start + length;
        self.unread.start += length;
        let frame = &self.input[self.latest.clone()];
        Ok(match frame[0] {
            FRAME_BODY => Frame::Message,
            FRAME_HEADER => Frame::Header,
            FRAME_METHOD if !frame[wire::FRAME_HEADER_SIZE..].starts_with(&DELIVER) => {
                let Some(AMQPFrame::Method(_, method)) = wire::decode(frame)? else {
                    bail!("not a method")
                };
                Frame::Method(Box::new(method))
            }
            _ => Frame::Other,
        })
    }

    /// The bytes of the frame that `next` has just given.
    pub fn latest(&self) -> &[u8] {
        &self.input[self.latest.clone()]
    }

    pub fn flush(&mut self) -> Result<()> {
        self.socket.write_all(&self.output)?;
        self.output.clear();
        Ok(())
    }

    /// A quorum queue takes in the last acks only while their channel is open.
    pub fn close(mut self) -> Result<()> {
        self.flush()?;
        std::thread::sleep(std::time::Duration::from_millis(100));
        let close = connection::Close { reply_code: 200, ..Default::default() };
        self.call(0, AMQPClass::Connection(connection::AMQPMethod::Close(close)))
    }

    fn call(&mut self, channel: u16, method: AMQPClass) -> Result<()> {
        wire::encode_method(channel, method, &mut self.output);
        self.answer()
    }

    fn answer(&mut self) -> Result<()> {
        while !matches!(self.next()?, Frame::Method(_)) {}
        Ok(())
    }
}

/// The frames of a message to `queue`.
pub fn publish(queue: &str, mandatory: bool, properties: BasicProperties, body: &[u8]) -> Vec<u8> {
    let publish = basic::Publish { routing_key: queue.into(), mandatory, ..Default::default() };
    let (class_id, body_size) = (publish.get_amqp_class_id(), body.len() as u64);
    let mut frames = Vec::new();
    wire::encode_method(
        CHANNEL,
        AMQPClass::Basic(basic::AMQPMethod::Publish(publish)),
        &mut frames,
    );
    let header = AMQPContentHeader { class_id, body_size, properties };
    wire::encode(&AMQPFrame::Header(CHANNEL, header), &mut frames);
    wire::encode(&AMQPFrame::Body(CHANNEL, body.to_vec()), &mut frames);
    frames
}
