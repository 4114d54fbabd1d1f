//! Moving frames between a client and the broker.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::JoinSet,
};

use super::{
    Direction, Fields, Frame,
    state::{Action, Admission, Flow, Link, State},
};
use crate::wire::{self, Reader};

/// A stalled link still reads this much, so that it can tell when the client hangs up.
const STALL_BUFFER: usize = 4 << 20;

/// How long the broker gets to act on a last frame before it loses the connection.
const LINGER: Duration = Duration::from_millis(100);

/// Serves connections until aborted, which closes them all.
pub(super) async fn accept(listener: TcpListener, broker: SocketAddr, state: Arc<Mutex<State>>) {
    let mut relays = JoinSet::new();
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        while relays.try_join_next().is_some() {}

        let mut locked = state.lock().unwrap();
        let first = match locked.admission {
            Admission::Forward => Flow::Running,
            Admission::Refuse => Flow::Cut,
            Admission::Silence => Flow::Stalled,
        };
        let (sender, flow) = watch::channel(first);
        let relay = Relay { connection: locked.links.len(), flow, state: state.clone() };
        locked.links.push(Link { flow: sender, open: first != Flow::Cut });
        relays.spawn(relay.run(client, broker));
    }
}

struct Relay {
    connection: usize,
    flow: watch::Receiver<Flow>,
    state: Arc<Mutex<State>>,
}

/// Why a direction stopped.
#[derive(PartialEq)]
enum End {
    Now,
    AfterLinger,
}

impl Relay {
    async fn run(self, mut client: TcpStream, broker: SocketAddr) {
        let mut flow = self.flow.clone();
        tokio::select! {
            biased;
            _ = flow.wait_for(|flow| *flow == Flow::Cut) => {}
            _ = self.join(&mut client, broker) => {}
        }
        self.state.lock().unwrap().links[self.connection].set(Flow::Cut);
    }

    async fn join(&self, client: &mut TcpStream, broker: SocketAddr) -> io::Result<()> {
        let mut broker = TcpStream::connect(broker).await?;
        client.set_nodelay(true)?;
        broker.set_nodelay(true)?;
        let (from_client, to_client) = client.split();
        let (from_broker, to_broker) = broker.split();
        let end = tokio::select! {
            end = self.pump(Direction::ToBroker, from_client, to_broker) => end?,
            end = self.pump(Direction::ToClient, from_broker, to_client) => end?,
        };
        if end == End::AfterLinger {
            tokio::time::sleep(LINGER).await;
        }
        Ok(())
    }

    async fn pump(
        &self,
        direction: Direction,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
    ) -> io::Result<End> {
        let mut flow = self.flow.clone();
        let mut sieve = Sieve { direction, opaque: false, last_message: None };
        let (mut input, mut output) = (Vec::new(), Vec::new());
        let mut hung_up = false;
        loop {
            if *flow.borrow_and_update() == Flow::Running {
                let end = sieve.sift(self, &mut input, &mut output);
                to.write_all(&output).await?;
                output.clear();
                if let Some(end) = end {
                    return Ok(end);
                }
                if hung_up && *flow.borrow() == Flow::Running {
                    return Ok(End::Now);
                }
            }
            let has_room = input.len() < STALL_BUFFER || *flow.borrow() == Flow::Running;
            input.reserve(64 << 10);
            tokio::select! {
                read = from.read_buf(&mut input), if !hung_up && has_room => {
                    hung_up = !matches!(read, Ok(1..));
                    if hung_up && direction == Direction::ToBroker {
                        self.state.lock().unwrap().links[self.connection].open = false;
                    }
                }
                _ = flow.changed() => {}
            }
        }
    }
}

/// Splits one direction into frames and applies the proxy's rules to them.
struct Sieve {
    direction: Direction,
    /// The stream is not plain AMQP (it may be TLS), so it passes unread.
    opaque: bool,
    /// The message to finish before cutting: its channel, and the body bytes still to come.
    last_message: Option<(u16, u64)>,
}

impl Sieve {
    /// Moves whole frames from `input` to `output`, and says if the connection is then to end.
    fn sift(&mut self, relay: &Relay, input: &mut Vec<u8>, output: &mut Vec<u8>) -> Option<End> {
        let mut rest = &input[..];
        while let Some(length) = self.next_length(rest) {
            let (frame, after) = rest.split_at(length);
            match self.judge(relay, frame).unwrap_or(Action::Forward) {
                Action::Forward => output.extend(frame),
                Action::Discard => {}
                Action::StallBefore => break,
                Action::CutBefore => return Some(End::Now),
                Action::CutAfter => {
                    output.extend(frame);
                    return Some(End::AfterLinger);
                }
            }
            rest = after;
        }
        input.drain(..input.len() - rest.len());
        None
    }

    /// The length of the next piece, if all of it has arrived.
    fn next_length(&mut self, bytes: &[u8]) -> Option<usize> {
        let length = match *bytes.first()? {
            _ if self.opaque => bytes.len(),
            b'A' => wire::PROTOCOL_HEADER.len(),
            wire::METHOD | wire::HEADER | wire::BODY | wire::HEARTBEAT => {
                Reader(bytes.get(3..)?).u32()? as usize + wire::FRAME_OVERHEAD
            }
            _ => {
                self.opaque = true;
                bytes.len()
            }
        };
        (length <= bytes.len()).then_some(length)
    }

    /// `None` for a frame that no rule can concern.
    fn judge(&mut self, relay: &Relay, frame: &[u8]) -> Option<Action> {
        if self.opaque {
            return None;
        }
        let mut reader = Reader(frame);
        let (kind, channel) = (reader.u8()?, reader.u16()?);
        let mut payload = Reader(reader.long()?);
        if kind != wire::METHOD {
            let (_, left) = self.last_message.as_mut().filter(|(of, _)| *of == channel)?;
            *left = match kind {
                wire::HEADER => payload.body_size()?,
                _ => left.saturating_sub(payload.0.len() as u64),
            };
            return (*left == 0).then_some(Action::CutAfter);
        }

        let method = payload.method()?;
        let action = relay.state.lock().unwrap().judge(Frame {
            connection: relay.connection,
            channel,
            direction: self.direction,
            method,
            fields: Fields::decode(method, payload).unwrap_or(Fields::Other),
            at: Instant::now(),
        });
        if action == Action::CutAfter && method == "basic.publish" {
            self.last_message = Some((channel, u64::MAX));
            return None;
        }
        Some(action)
    }
}
