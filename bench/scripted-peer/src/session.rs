//! One connection: the handshake, its channels, and agreeable answers to declarations.

use std::collections::BTreeMap;

use amq_protocol::frame::AMQPFrame;
use amq_protocol::protocol::{AMQPClass, channel, confirm, connection, exchange, queue};
use amq_protocol::types::{AMQPValue, FieldTable};
use anyhow::{Context, Result, bail};

use crate::channel::Channel;
use crate::ledger::Ledger;
use crate::wire;

/// Deliveries wait while this much is unwritten, which bounds memory with large bodies.
const OUTPUT_LIMIT: usize = 256 * 1024;

#[derive(Debug, Default)]
pub struct Session {
    channels: BTreeMap<u16, Channel>,
}

impl Session {
    pub fn greet(output: &mut Vec<u8>) -> Self {
        let mut server_properties = FieldTable::default();
        // Clients choose their behaviour by the version.
        for (name, value) in [("product", "scripted peer"), ("version", "4.2.0")] {
            server_properties.insert(name.into(), AMQPValue::LongString(value.into()));
        }
        let start = connection::AMQPMethod::Start(connection::Start {
            version_major: 0,
            version_minor: 9,
            server_properties,
            mechanisms: "PLAIN".into(),
            locales: "en_US".into(),
        });
        wire::encode_method(0, AMQPClass::Connection(start), output);
        Self::default()
    }

    /// Answers the whole frames in `input`, and gives their length.
    pub fn receive(
        &mut self,
        input: &[u8],
        ledger: &mut Ledger,
        output: &mut Vec<u8>,
    ) -> Result<usize> {
        let mut used = 0;
        while let Some(frame) = wire::first_frame(&input[used..]) {
            used += frame.len();
            match wire::decode(frame)? {
                Some(AMQPFrame::Method(id, method)) => {
                    if let Some(answer) = self.call(id, method, ledger)? {
                        wire::encode_method(id, answer, output);
                    }
                }
                Some(AMQPFrame::Heartbeat) => wire::encode(&AMQPFrame::Heartbeat, output),
                _ => {}
            }
        }
        Ok(used)
    }

    /// Writes the confirms and deliveries that are due.
    pub fn send(&mut self, ledger: &mut Ledger, output: &mut Vec<u8>) {
        for channel in self.channels.values_mut() {
            channel.confirm(output);
            channel.deliver(ledger, output, OUTPUT_LIMIT);
        }
    }

    fn call(
        &mut self,
        id: u16,
        method: AMQPClass,
        ledger: &mut Ledger,
    ) -> Result<Option<AMQPClass>> {
        Ok(match method {
            AMQPClass::Basic(method) => {
                self.channel(id)?.call(method, ledger)?.map(AMQPClass::Basic)
            }
            AMQPClass::Connection(method) => {
                self.call_connection(method)?.map(AMQPClass::Connection)
            }
            AMQPClass::Queue(method) => call_queue(method, ledger)?.map(AMQPClass::Queue),
            AMQPClass::Channel(channel::AMQPMethod::Open(_)) => {
                self.channels.insert(id, Channel::new(id));
                Some(AMQPClass::Channel(channel::AMQPMethod::OpenOk(channel::OpenOk {})))
            }
            AMQPClass::Channel(channel::AMQPMethod::Close(_)) => {
                self.channels.remove(&id);
                Some(AMQPClass::Channel(channel::AMQPMethod::CloseOk(channel::CloseOk {})))
            }
            AMQPClass::Confirm(confirm::AMQPMethod::Select(select)) => {
                self.channel(id)?.confirming = true;
                let answer = confirm::AMQPMethod::SelectOk(confirm::SelectOk {});
                (!select.nowait).then_some(AMQPClass::Confirm(answer))
            }
            AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare)) => {
                let answer = exchange::AMQPMethod::DeclareOk(exchange::DeclareOk {});
                (!declare.nowait).then_some(AMQPClass::Exchange(answer))
            }
            other => bail!("{other:?} is not scripted"),
        })
    }

    fn call_connection(
        &mut self,
        method: connection::AMQPMethod,
    ) -> Result<Option<connection::AMQPMethod>> {
        use connection::AMQPMethod as Connection;
        Ok(match method {
            Connection::StartOk(_) => Some(Connection::Tune(connection::Tune {
                channel_max: 2047,
                frame_max: wire::FRAME_MAX as u32,
                heartbeat: 60,
            })),
            Connection::TuneOk(_) => None,
            Connection::Open(_) => Some(Connection::OpenOk(connection::OpenOk {})),
            Connection::Close(_) => {
                self.channels.clear();
                Some(Connection::CloseOk(connection::CloseOk {}))
            }
            other => bail!("{other:?} is not scripted"),
        })
    }

    fn channel(&mut self, id: u16) -> Result<&mut Channel> {
        self.channels.get_mut(&id).with_context(|| format!("channel {id} is not open"))
    }
}

fn call_queue(method: queue::AMQPMethod, ledger: &Ledger) -> Result<Option<queue::AMQPMethod>> {
    use queue::AMQPMethod as Queue;
    Ok(match method {
        Queue::Declare(queue::Declare { queue: name, nowait, .. }) => {
            let depth = ledger.find(name.as_str()).map_or(0, |queue| ledger.depth(queue));
            (!nowait).then_some(Queue::DeclareOk(queue::DeclareOk {
                queue: if name.as_str().is_empty() { "amq.gen-scripted".into() } else { name },
                message_count: depth.try_into()?,
                consumer_count: 0,
            }))
        }
        Queue::Unbind(_) => Some(Queue::UnbindOk(queue::UnbindOk {})),
        Queue::Bind(bind) => (!bind.nowait).then_some(Queue::BindOk(queue::BindOk {})),
        other => bail!("{other:?} is not scripted"),
    })
}
