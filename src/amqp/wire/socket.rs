//! The tasks that own a connection's socket, and what they share with the connection's channels.

use std::{
    collections::HashMap,
    future::pending,
    pin::pin,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::{Buf, BytesMut};
use futures::{FutureExt, future::select};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf},
    sync::{Notify, mpsc},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    budget::Budget,
    ceilings::Ceilings,
    fault,
    frames::{
        HEARTBEAT_FRAME, PROTOCOL_HEADER, frame_length, method_of, put_close_ok, put_open_ok,
    },
    guard::{ChannelEvent, Guard, Sink},
    io_thread::IoThread,
    roster::{Relay, Roster},
    stand_in,
    write_buffer::{WriteBuffer, Writer},
};
use crate::{Error, ErrorKind, util::lock};

/// How long lapin's thread has to write the opens that were queued when the connection ended.
const LAST_OPENS: Duration = Duration::from_millis(100);
pub(in crate::amqp) type Reader = Box<dyn AsyncRead + Send + Unpin>;

/// Told the reason when the broker blocks publishing, and `None` when that ends.
pub(crate) type OnBlocked = Arc<dyn Fn(Option<&str>) + Send + Sync>;

const READ_SIZE: usize = 64 << 10;
/// How long a dropped connection has to say goodbye.
const LINGER: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(500);

/// Whether a channel or a connection has ended, and the first cause.
#[derive(Debug, Default)]
pub(in crate::amqp) struct Liveness {
    cause: OnceLock<Error>,
    signal: CancellationToken,
}

impl Liveness {
    pub(in crate::amqp) fn end(&self, cause: Error) {
        self.cause.get_or_init(|| cause);
        self.signal.cancel();
    }

    pub(in crate::amqp) fn check(&self) -> Result<(), Error> {
        self.cause.get().cloned().map_or(Ok(()), Err)
    }

    /// Cancelled at the end. Cancelling it ends nothing.
    pub(in crate::amqp) fn token(&self) -> CancellationToken {
        self.signal.child_token()
    }

    pub(in crate::amqp) async fn ended(&self) -> Error {
        self.signal.cancelled().await;
        self.cause.wait().clone()
    }

    /// The result of `work`, or the cause if the end comes first.
    pub(in crate::amqp) async fn unless_ended<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.check()?;
        tokio::select! {
            biased;
            result = work => result,
            cause = self.ended() => Err(cause),
        }
    }
}

pub(in crate::amqp) struct Route {
    pub(in crate::amqp) events: mpsc::Sender<Vec<ChannelEvent>>,
    pub(in crate::amqp) liveness: Arc<Liveness>,
    pub(in crate::amqp) budget: Arc<OnceLock<Budget>>,
}

pub(in crate::amqp) struct Socket {
    pub(in crate::amqp) write_buffer: WriteBuffer,
    /// Ending it is the kill switch.
    pub(in crate::amqp) liveness: Liveness,
    /// Cancelled when the connection's owner lets go of it.
    pub(in crate::amqp) released: CancellationToken,
    /// As negotiated.
    pub(in crate::amqp) heartbeat: OnceLock<Duration>,
    pub(in crate::amqp) version: OnceLock<(u32, u32)>,
    pub(in crate::amqp) roster: Mutex<Roster>,
    pub(in crate::amqp) ceilings: Arc<Mutex<Ceilings>>,
    routes: Mutex<HashMap<u16, Route>>,
    blocked: Mutex<Option<String>>,
    on_blocked: OnBlocked,
    heard: AtomicBool,
    /// lapin takes the broker's greeting only once it has written its own.
    lapin_listens: Notify,
}

impl Socket {
    /// Starts the tasks, and returns the pipe that stands in for the socket towards lapin.
    pub(in crate::amqp) fn spawn(
        reader: Reader,
        writer: Writer,
        thread: &IoThread,
        on_blocked: OnBlocked,
        ceilings: Arc<Mutex<Ceilings>>,
    ) -> (Arc<Self>, DuplexStream) {
        let socket = Arc::new(Self {
            write_buffer: WriteBuffer::new(writer),
            liveness: Liveness::default(),
            released: CancellationToken::new(),
            heartbeat: OnceLock::new(),
            version: OnceLock::new(),
            roster: Mutex::default(),
            ceilings,
            routes: Mutex::default(),
            blocked: Mutex::default(),
            on_blocked,
            heard: AtomicBool::new(true),
            lapin_listens: Notify::new(),
        });
        let (ours, lapins) = tokio::io::duplex(READ_SIZE);
        let (from_lapin, to_lapin) = tokio::io::split(ours);
        let to_lapin = Arc::new(ToLapin(to_lapin.into()));
        let running = || Running(Arc::clone(&socket));
        let stand_in = stand_in::spawn(running().use_socket(reader, Arc::clone(&to_lapin)));
        let (keep_alive, kept) = (running().keep_alive(from_lapin, to_lapin), thread.clone());
        thread.runtime.spawn(async move {
            let _thread = kept;
            tokio::select! {
                () = keep_alive => {}
                // Its end kills the socket, and `keep_alive` has work to do after that.
                () = stand_in.then(|()| pending()) => {}
            }
        });
        (socket, lapins)
    }

    pub(in crate::amqp) fn register(&self, channel: u16, route: Route) -> Result<(), Error> {
        let mut routes = lock(&self.routes);
        self.liveness.check()?;
        routes.insert(channel, route);
        Ok(())
    }

    /// Forgets a channel, unless a new one has taken over its number.
    pub(in crate::amqp) fn unregister(&self, channel: u16, liveness: &Arc<Liveness>) {
        let mut routes = lock(&self.routes);
        if routes.get(&channel).is_some_and(|route| Arc::ptr_eq(&route.liveness, liveness)) {
            routes.remove(&channel);
        }
    }

    pub(in crate::amqp) fn blocked(&self) -> Option<String> {
        lock(&self.blocked).clone()
    }

    fn set_blocked(&self, reason: Option<String>) {
        let before = std::mem::replace(&mut *lock(&self.blocked), reason.clone());
        if before.is_some() != reason.is_some() {
            (self.on_blocked)(reason.as_deref());
        }
    }

    /// Closes the socket without a word, and ends every channel.
    pub(in crate::amqp) fn kill(&self, cause: Error) {
        self.liveness.end(cause.clone());
        let cause = self.liveness.check().err().unwrap_or(cause);
        self.write_buffer.close();
        for (_, route) in lock(&self.routes).drain() {
            route.liveness.end(cause.clone());
        }
        self.set_blocked(None);
    }

    async fn read_broker(&self, mut reader: Reader, lapin: &ToLapin) -> Error {
        let (mut guard, mut buffer, mut forward) = (Guard::default(), BytesMut::new(), Vec::new());
        self.lapin_listens.notified().await;
        loop {
            buffer.reserve(READ_SIZE);
            if let Err(cause) = fault::check_read(reader.read_buf(&mut buffer).await) {
                return cause;
            }
            self.heard.store(true, Relaxed);
            let fed = guard.feed(
                &buffer,
                &mut Dispatch {
                    socket: self,
                    routes: lock(&self.routes),
                    forward: &mut forward,
                    run: (0, Vec::new()),
                },
            );
            if let Err(error) = &fed {
                let granted = lock(&self.roster).open();
                lock(&self.ceilings).learn(error, granted, Instant::now());
            }
            // Even ahead of a fault, since the roster has counted these answers as given.
            if !forward.is_empty() {
                lapin.write(&forward).await;
                forward.clear();
            }
            match fed {
                Ok(used) => buffer.advance(used),
                Err(error) => return error,
            }
        }
    }

    /// Passes on whole frames only, so that ours can go between them.
    async fn read_lapin(&self, mut lapin: ReadHalf<DuplexStream>, to_lapin: &ToLapin) -> Error {
        let (mut buffer, mut answers) = (BytesMut::new(), BytesMut::new());
        // The broker has had its header from us.
        if lapin.read_exact(&mut [0; PROTOCOL_HEADER.len()]).await.is_ok() {
            self.lapin_listens.notify_one();
        }
        while lapin.read_buf(&mut buffer).await.is_ok_and(|read| read > 0) {
            while let Some(length) = frame_length(&buffer).filter(|&n| n <= buffer.len()) {
                self.relay(&buffer[..length], &mut answers);
                buffer.advance(length);
            }
            if !answers.is_empty() {
                to_lapin.write(&answers.split()).await;
            }
        }
        Error::new(ErrorKind::Connection, "the connection was closed")
    }

    /// Writes a frame of lapin's, unless the broker has closed its channel.
    fn relay(&self, frame: &[u8], answers: &mut BytesMut) {
        // Kept over the write, or the frame could follow our answer to the broker's close.
        let mut roster = lock(&self.roster);
        let (channel, method) = method_of(frame).unwrap_or_default();
        match roster.outgoing(channel, method) {
            Relay::Pass => self.write_buffer.write(|out| out.extend_from_slice(frame)),
            Relay::ConfirmClose => put_close_ok(answers, channel),
            Relay::Discard => {}
        }
    }

    /// lapin keeps an unanswered open in a cycle with its channel. It breaks that only where it also
    /// logs the connection's end, so we answer in the broker's place.
    async fn answer_last_opens(&self, lapin: &ToLapin) {
        loop {
            let Some(channels) = lock(&self.roster).take_unanswered() else { return };
            let mut answers = BytesMut::new();
            channels.into_iter().for_each(|channel| put_open_ok(&mut answers, channel));
            lapin.write(&answers).await;
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// lapin sees none of the traffic that shows the broker to be alive, so we reassure it and keep
    /// the watch ourselves. Counting ticks means that a stalled process does not blame the broker.
    async fn watch_heartbeats(&self, lapin: &ToLapin) -> Error {
        let mut silence = Duration::ZERO;
        loop {
            sleep(TICK).await;
            let Some(&heartbeat) = self.heartbeat.get() else { continue };
            silence = if self.heard.swap(false, Relaxed) { Duration::ZERO } else { silence + TICK };
            if !heartbeat.is_zero() && silence >= heartbeat * 2 {
                return Error::new(
                    ErrorKind::Connection,
                    format_args!("no heartbeat from the broker for {silence:?}"),
                );
            }
            lapin.write(&HEARTBEAT_FRAME).await;
        }
    }
}

struct ToLapin(tokio::sync::Mutex<WriteHalf<DuplexStream>>);

impl ToLapin {
    async fn write(&self, frames: &[u8]) {
        // If lapin has gone, `read_lapin` says so.
        let _ = self.0.lock().await.write_all(frames).await;
    }
}

/// Kills the socket when its task ends, even by a panic.
struct Running(Arc<Socket>);

impl Running {
    async fn use_socket(self, reader: Reader, lapin: Arc<ToLapin>) {
        let cause = tokio::select! {
            biased;
            error = self.0.write_buffer.drain_backlog() => fault::from_io("the connection was lost", error),
            cause = self.0.read_broker(reader, &lapin) => cause,
        };
        self.0.kill(cause);
    }

    async fn keep_alive(self, from_lapin: ReadHalf<DuplexStream>, to_lapin: Arc<ToLapin>) {
        let socket = &self.0;
        let released = async {
            socket.released.cancelled().await;
            sleep(LINGER).await;
        };
        let mut reading = pin!(socket.read_lapin(from_lapin, &to_lapin));
        let cause = tokio::select! {
            biased;
            cause = socket.liveness.ended() => cause,
            () = released => dropped(),
            cause = &mut reading => return socket.kill(cause),
            cause = socket.watch_heartbeats(&to_lapin) => cause,
        };
        socket.kill(cause);
        let answering = pin!(socket.answer_last_opens(&to_lapin));
        let _ = timeout(LAST_OPENS, select(reading, answering)).await;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill(dropped());
    }
}

fn dropped() -> Error {
    Error::new(ErrorKind::Connection, "the connection was dropped")
}

struct Dispatch<'a> {
    socket: &'a Socket,
    routes: MutexGuard<'a, HashMap<u16, Route>>,
    forward: &'a mut Vec<u8>,
    /// The latest events, which are all for this channel. They are handed over together.
    run: (u16, Vec<ChannelEvent>),
}

impl Dispatch<'_> {
    fn end_run(&mut self) {
        let (channel, events) = std::mem::take(&mut self.run);
        let Some(route) = self.routes.get(&channel).filter(|_| !events.is_empty()) else { return };
        if let Err(mpsc::error::TrySendError::Full(_)) = route.events.try_send(events) {
            let cause = Error::new(ErrorKind::Connection, "the broker exceeded the prefetch");
            route.liveness.end(cause);
            self.routes.remove(&channel);
        }
    }
}

impl Drop for Dispatch<'_> {
    fn drop(&mut self) {
        self.end_run();
    }
}

impl Sink for Dispatch<'_> {
    fn event(&mut self, channel: u16, event: ChannelEvent) {
        if self.run.0 != channel {
            self.end_run();
            self.run.0 = channel;
        }
        self.run.1.push(event);
    }

    fn channel_closed(&mut self, channel: u16, cause: Error) {
        self.end_run();
        if let Some(route) = self.routes.remove(&channel) {
            route.liveness.end(cause);
        }
        // Kept over the write, or the number's next channel could open ahead of this answer.
        let mut roster = lock(&self.socket.roster);
        roster.dismiss(channel);
        self.socket.write_buffer.write(|out| put_close_ok(out, channel));
    }

    fn budget(&self, channel: u16) -> Option<Budget> {
        self.routes.get(&channel)?.budget.get().cloned()
    }

    fn blocked(&mut self, reason: Option<String>) {
        self.socket.set_blocked(reason);
    }

    fn version(&mut self, version: (u32, u32)) {
        self.socket.version.get_or_init(|| version);
    }

    fn forward(&mut self, frame: &[u8]) {
        let (channel, method) = method_of(frame).unwrap_or_default();
        if lock(&self.socket.roster).incoming(channel, method) {
            self.forward.extend_from_slice(frame);
        }
    }
}
