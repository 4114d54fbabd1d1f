//! The method frames that a proxy records.

use std::time::Instant;

use crate::wire::Reader;

/// Which way a frame travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client.
    ToBroker,
    /// From the broker.
    ToClient,
}

/// A method frame that passed the proxy.
#[derive(Clone, Debug)]
pub struct Frame {
    /// Its connection, counted from 0 in the order of arrival.
    pub connection: usize,
    /// Its channel.
    pub channel: u16,
    /// Which way it went.
    pub direction: Direction,
    /// A name such as `basic.ack` or `queue.declare-ok`.
    pub method: &'static str,
    /// Its arguments.
    pub fields: Fields,
    /// When it passed.
    pub at: Instant,
}

/// The arguments of the methods that tests ask about, named as in the AMQP specification.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Fields {
    Ack {
        tag: u64,
        multiple: bool,
    },
    Nack {
        tag: u64,
        multiple: bool,
        requeue: bool,
    },
    Reject {
        tag: u64,
        requeue: bool,
    },
    Qos {
        prefetch: u16,
        global: bool,
    },
    Consume {
        queue: String,
        consumer_tag: String,
        no_ack: bool,
        exclusive: bool,
    },
    Cancel {
        consumer_tag: String,
    },
    Publish {
        exchange: String,
        routing_key: String,
        mandatory: bool,
    },
    Deliver {
        consumer_tag: String,
        tag: u64,
        redelivered: bool,
    },
    QueueDeclare {
        queue: String,
        passive: bool,
    },
    /// Of `channel.close` or `connection.close`.
    Close {
        code: u16,
        text: String,
    },
    /// Of any other method.
    Other,
}

impl Fields {
    pub(super) fn decode(method: &str, mut reader: Reader<'_>) -> Option<Self> {
        let bit = |bits: u8, place: u8| bits & (1 << place) != 0;
        Some(match method {
            "basic.ack" => Self::Ack { tag: reader.u64()?, multiple: bit(reader.u8()?, 0) },
            "basic.nack" => {
                let (tag, bits) = (reader.u64()?, reader.u8()?);
                Self::Nack { tag, multiple: bit(bits, 0), requeue: bit(bits, 1) }
            }
            "basic.reject" => Self::Reject { tag: reader.u64()?, requeue: bit(reader.u8()?, 0) },
            "basic.qos" => {
                let _size = reader.u32()?;
                Self::Qos { prefetch: reader.u16()?, global: bit(reader.u8()?, 0) }
            }
            "basic.consume" => {
                let _ticket = reader.u16()?;
                let (queue, consumer_tag, bits) = (reader.text()?, reader.text()?, reader.u8()?);
                Self::Consume { queue, consumer_tag, no_ack: bit(bits, 1), exclusive: bit(bits, 2) }
            }
            "basic.cancel" => Self::Cancel { consumer_tag: reader.text()? },
            "basic.publish" => {
                let _ticket = reader.u16()?;
                let (exchange, routing_key) = (reader.text()?, reader.text()?);
                Self::Publish { exchange, routing_key, mandatory: bit(reader.u8()?, 0) }
            }
            "basic.deliver" => {
                let (consumer_tag, tag) = (reader.text()?, reader.u64()?);
                Self::Deliver { consumer_tag, tag, redelivered: bit(reader.u8()?, 0) }
            }
            "queue.declare" => {
                let _ticket = reader.u16()?;
                Self::QueueDeclare { queue: reader.text()?, passive: bit(reader.u8()?, 0) }
            }
            "channel.close" | "connection.close" => {
                Self::Close { code: reader.u16()?, text: reader.text()? }
            }
            _ => Self::Other,
        })
    }
}
