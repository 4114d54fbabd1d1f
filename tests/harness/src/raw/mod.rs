//! A bare AMQP client, for messages that RabbitMQ accepts and lapin can neither write nor read.

mod properties;

use std::net::SocketAddr;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufStream},
    net::TcpStream,
};

pub use self::properties::{RawProperties, RawTable};
use crate::{
    PATIENCE,
    rabbit::CONNECTION_NAME,
    wire::{self, Reader, put_long, put_short},
    within,
};

/// The largest frame that the broker takes by default, with its eight bytes of framing.
pub const FRAME_MAX: usize = 131_072;

const FRAME_END: u8 = 0xCE;
const CHANNEL: u16 = 1;

/// A message as the broker sent it.
#[derive(Clone, Debug)]
pub struct RawMessage {
    /// The exchange that it was published to.
    pub exchange: Vec<u8>,
    /// Its routing key.
    pub routing_key: Vec<u8>,
    /// Its properties.
    pub properties: RawProperties,
    /// Its body.
    pub body: Vec<u8>,
}

/// One connection with one channel, from [`Rabbit::raw`](crate::Rabbit::raw). It does not
/// reconnect.
#[derive(Debug)]
pub struct RawClient(BufStream<TcpStream>);

impl RawClient {
    pub(crate) async fn connect(address: SocketAddr, vhost: &str) -> Self {
        let socket = TcpStream::connect(address).await.expect("connect to the broker");
        socket.set_nodelay(true).expect("set TCP_NODELAY");
        let mut client = Self(BufStream::new(socket));
        client.write(wire::PROTOCOL_HEADER).await;
        client.expect("connection.start").await;

        let mut login = Vec::new();
        put_long(&mut login, RawTable::new().string("connection_name", CONNECTION_NAME).as_bytes());
        put_short(&mut login, b"PLAIN");
        put_long(&mut login, b"\0guest\0guest");
        put_short(&mut login, b"en_US");
        client.send(0, "connection.start-ok", &login).await;

        // Take the broker's limits, and turn heartbeats off so that the connection may idle.
        let mut tuning = client.expect("connection.tune").await;
        tuning[6..].fill(0);
        client.send(0, "connection.tune-ok", &tuning).await;

        let mut open = Vec::new();
        put_short(&mut open, vhost.as_bytes());
        open.extend([0, 0]);
        client.send(0, "connection.open", &open).await;
        client.expect("connection.open-ok").await;
        client.send(CHANNEL, "channel.open", &[0]).await;
        client.expect("channel.open-ok").await;
        client.send(CHANNEL, "confirm.select", &[0]).await;
        client.expect("confirm.select-ok").await;
        client
    }

    /// Publishes and waits for the confirm. Panics if the message is refused or unroutable.
    /// A fanout exchange routes any key.
    pub async fn publish(
        &mut self,
        exchange: &str,
        routing_key: impl AsRef<[u8]>,
        properties: &RawProperties,
        body: impl AsRef<[u8]>,
    ) {
        self.publish_encoded(exchange, routing_key.as_ref(), &properties.encode(), body.as_ref())
            .await;
    }

    /// Like [`publish`](Self::publish), with the property flags and list already encoded.
    pub async fn publish_encoded(
        &mut self,
        exchange: &str,
        routing_key: &[u8],
        properties: &[u8],
        body: &[u8],
    ) {
        const MANDATORY: u8 = 1;
        let mut arguments = vec![0, 0];
        put_short(&mut arguments, exchange.as_bytes());
        put_short(&mut arguments, routing_key);
        arguments.push(MANDATORY);
        self.send(CHANNEL, "basic.publish", &arguments).await;

        let (class, _) = wire::method_id("basic.publish");
        let size = (body.len() as u64).to_be_bytes();
        let header = [&class.to_be_bytes()[..], &[0, 0], &size, properties].concat();
        self.write_frame(wire::HEADER, CHANNEL, &header).await;
        for chunk in body.chunks(FRAME_MAX - wire::FRAME_OVERHEAD) {
            self.write_frame(wire::BODY, CHANNEL, chunk).await;
        }
        self.expect("basic.ack").await;
    }

    /// Removes and returns the first ready message of a queue, which must exist.
    pub async fn get(&mut self, queue: &str) -> Option<RawMessage> {
        const NO_ACK: u8 = 1;
        let mut arguments = vec![0, 0];
        put_short(&mut arguments, queue.as_bytes());
        arguments.push(NO_ACK);
        self.send(CHANNEL, "basic.get", &arguments).await;
        match self.next_method().await {
            ("basic.get-empty", _) => None,
            ("basic.get-ok", fields) => Some(self.content(&fields).await.expect("a whole message")),
            (name, _) => panic!("the broker answered basic.get with {name}"),
        }
    }

    async fn content(&mut self, get_ok: &[u8]) -> Option<RawMessage> {
        let mut fields = Reader(get_ok);
        let (_tag, _redelivered) = (fields.u64()?, fields.u8()?);
        let (exchange, routing_key) = (fields.short()?.to_vec(), fields.short()?.to_vec());

        let header = self.read_frame().await;
        let mut header = Reader(&header);
        let size = header.body_size()?;
        let properties = RawProperties::decode(header.0)?;
        let mut body = Vec::new();
        while (body.len() as u64) < size {
            body.extend(self.read_frame().await);
        }
        Some(RawMessage { exchange, routing_key, properties, body })
    }

    async fn send(&mut self, channel: u16, name: &str, arguments: &[u8]) {
        let (class, method) = wire::method_id(name);
        let payload = [&class.to_be_bytes(), &method.to_be_bytes(), arguments].concat();
        self.write_frame(wire::METHOD, channel, &payload).await;
    }

    async fn expect(&mut self, wanted: &str) -> Vec<u8> {
        let (name, fields) = self.next_method().await;
        assert!(name == wanted, "wanted {wanted}, got {name}: {}", fields.escape_ascii());
        fields
    }

    async fn next_method(&mut self) -> (&'static str, Vec<u8>) {
        let payload = self.read_frame().await;
        let mut reader = Reader(&payload);
        let name = reader.method().expect("a method frame");
        assert!(!name.ends_with(".close"), "{name}: {}", reader.0.escape_ascii());
        (name, reader.0.to_vec())
    }

    async fn write_frame(&mut self, kind: u8, channel: u16, payload: &[u8]) {
        let mut frame = vec![kind];
        frame.extend(channel.to_be_bytes());
        put_long(&mut frame, payload);
        frame.push(FRAME_END);
        self.write(&frame).await;
    }

    async fn write(&mut self, bytes: &[u8]) {
        within(PATIENCE, self.0.write_all(bytes)).await.expect("write to the broker");
    }

    /// Flushes what was written, and returns the payload of the next frame.
    async fn read_frame(&mut self) -> Vec<u8> {
        let stream = &mut self.0;
        let read = async {
            stream.flush().await?;
            let (_kind, _channel) = (stream.read_u8().await?, stream.read_u16().await?);
            let mut payload = vec![0; stream.read_u32().await? as usize];
            stream.read_exact(&mut payload).await?;
            stream.read_u8().await?;
            std::io::Result::Ok(payload)
        };
        within(PATIENCE, read).await.expect("read from the broker")
    }
}
