//! One AMQP connection, from its handshake to its end.

use std::{
    fmt,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use backon::{ExponentialBuilder, Retryable};
use futures::FutureExt;
use lapin::{
    AsyncTcpStream, ConnectionProperties,
    uri::{AMQPAuthority, AMQPQueryString, AMQPUri, AMQPUserInfo, SASLMechanism},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    runtime::{Kit, Pipe},
    slots::{Slot, Slots},
};
use crate::{
    Error, ErrorKind,
    amqp::{
        Ceilings, Channel, Endpoint, Inbox, OnBlocked, TlsConnector,
        wire::{
            dial::dial,
            io_thread::IoThread,
            socket::{Liveness, Route, Socket},
        },
    },
    util::{after, lock},
};

/// How long the broker has to answer a close before the socket is dropped.
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

/// The pauses while a channel's slot is free but its number, or its place on the broker, is not.
const UNTIL_CLOSED: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(1))
    .with_max_delay(Duration::from_millis(100))
    .with_jitter()
    .without_max_times();

pub(crate) struct Login<'a> {
    pub(crate) username: &'a str,
    pub(crate) password: &'a str,
    pub(crate) vhost: &'a str,
    /// The client certificate logs in, by SASL EXTERNAL.
    pub(crate) external: bool,
    /// Shown in the management UI.
    pub(crate) connection_name: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tuning {
    pub(crate) heartbeat: Duration,
    pub(crate) frame_max: Option<u32>,
    pub(crate) channel_max: Option<u16>,
    /// The deadline of each call on the connection and its channels.
    pub(crate) call_limit: Duration,
}

/// Dropping it closes the connection, or failing that its socket.
pub(crate) struct Connection {
    lapin: Arc<lapin::Connection>,
    socket: Arc<Socket>,
    slots: Slots,
    call_limit: Duration,
    thread_finished: CancellationToken,
    _release: DropGuard,
}

impl Connection {
    /// Has no deadline of its own. Dropping the future releases the socket.
    pub(crate) async fn open(
        endpoint: &Endpoint,
        tls: Option<&TlsConnector>,
        login: Login<'_>,
        tuning: Tuning,
        on_blocked: OnBlocked,
        ceilings: Arc<Mutex<Ceilings>>,
    ) -> Result<Self, Error> {
        let (reader, writer) = dial(endpoint, tls).await?;
        let thread = IoThread::start().await?;
        let (socket, pipe) = Socket::spawn(reader, writer, &thread, on_blocked, ceilings);
        let _release = socket.released.clone().drop_guard();

        let properties = ConnectionProperties::default()
            .with_connection_name(login.connection_name.into())
            .with_client_property("product".into(), env!("CARGO_PKG_NAME").into())
            .with_client_property("version".into(), env!("CARGO_PKG_VERSION").into());
        let ended = socket.liveness.token();
        let (runtime, thread_finished) =
            (Kit::runtime(thread.runtime.clone(), ended.clone()), thread.finished.clone());
        let pipe = Mutex::new(Some(pipe));
        let hand_over_pipe = async move |_, _| {
            // lapin's own thread keeps this closure to its end, and uses our runtime until then.
            let _outlives_lapin = &thread;
            let pipe =
                lock(&pipe).take().ok_or(std::io::Error::from(std::io::ErrorKind::NotConnected))?;
            Ok(AsyncTcpStream::Plain(Pipe::new(pipe)))
        };
        let handshake =
            lapin::Connection::connector(uri(&login, tuning), runtime, hand_over_pipe, properties);
        let handshake = pin!(handshake);
        // Dropped ahead of the handshake, whose end lapin's tasks would log as an error.
        let given_up = ended.drop_guard();
        let lapin = call(&socket.liveness, Duration::MAX, handshake).await?;
        given_up.disarm();
        socket
            .heartbeat
            .get_or_init(|| Duration::from_secs(lapin.configuration().heartbeat().into()));
        let slots = Slots::new(lapin.configuration().channel_max());
        let call_limit = tuning.call_limit;
        Ok(Self { lapin: Arc::new(lapin), socket, slots, call_limit, thread_finished, _release })
    }

    /// Opens a channel whose inbox has room for at least `capacity` events. It fails at once if
    /// channels that were opened this way have used up the connection's limit.
    pub(crate) async fn channel(&self, capacity: usize) -> Result<(Channel, Inbox), Error> {
        let deadline = after(Instant::now(), self.call_limit);
        let slot = self.socket.liveness.unless_ended(self.slots.lasting(deadline)).await?;
        self.channel_in(slot, capacity).await
    }

    /// Waits in turn for room for a channel that will soon be closed again.
    pub(crate) async fn brief_slot(&self, deadline: Instant) -> Result<Slot, Error> {
        self.socket.liveness.unless_ended(self.slots.brief(deadline)).await
    }

    pub(crate) async fn channel_in(
        &self,
        slot: Slot,
        capacity: usize,
    ) -> Result<(Channel, Inbox), Error> {
        // A dropped channel gives up its slot at once, but lapin keeps its number until the broker
        // has answered the close, and does not tell when that is.
        let lapin = (|| self.create_channel(&slot))
            .retry(UNTIL_CLOSED)
            .sleep(sleep)
            .when(|error| error.is_none() && Instant::now() < slot.deadline)
            .await
            .map_err(|error| error.unwrap_or_else(|| self.none_came_free()))?;
        let (events, receiver) = mpsc::channel(capacity);
        let liveness = Arc::new(Liveness::default());
        let budget = Arc::default();
        let route = Route { events, liveness: Arc::clone(&liveness), budget: Arc::clone(&budget) };
        self.socket.register(lapin.id(), route)?;
        let inbox = Inbox::new(receiver, Arc::clone(&liveness));
        let frame_max = self.frame_max();
        Ok((
            Channel {
                lapin,
                socket: Arc::clone(&self.socket),
                liveness,
                budget,
                frame_max,
                call_limit: self.call_limit,
                consumers: Mutex::default(),
                _slot: slot,
            },
            inbox,
        ))
    }

    /// Fails with `None` if waiting can help.
    async fn create_channel(&self, slot: &Slot) -> Result<lapin::Channel, Option<Error>> {
        self.socket.liveness.check()?;
        if !self.reserve(slot)? {
            return Err(None);
        }
        // lapin goes on with an open whose caller has left, and only its outcome tells whether the
        // reserved place is used. So a task sees it through.
        let (lapin, socket) = (Arc::clone(&self.lapin), Arc::clone(&self.socket));
        let create = self.socket.liveness.token().run_until_cancelled_owned(async move {
            match lapin.create_channel().await {
                Err(error) if matches!(error.kind(), lapin::ErrorKind::ChannelsLimitReached) => {
                    lock(&socket.roster).unreserve();
                    Ok(None)
                }
                created => created.map(Some),
            }
        });
        let create = tokio::spawn(create).map(|done| done.ok().flatten().unwrap_or(Ok(None)));
        let created = call(&self.socket.liveness, self.call_limit, create).await;
        let created = created.inspect_err(|error| {
            // No queue has a part in this, so silence means that the connection itself is stuck.
            if error.kind() == ErrorKind::Timeout && self.blocked().is_none() {
                self.socket.kill(error.clone());
            }
        })?;
        created.ok_or(None)
    }

    /// Takes a place under the broker's limit on channels, if one is free. It fails if lasting
    /// channels have them all.
    fn reserve(&self, slot: &Slot) -> Result<bool, Error> {
        let (mut roster, mut ceilings) = (lock(&self.socket.roster), lock(&self.socket.ceilings));
        ceilings
            .check(self.slots.promised() + usize::from(!slot.is_lasting()), || roster.open())?;
        let room = ceilings.room(roster.last_closed, Instant::now());
        let reserved = roster.reserve(room);
        if !reserved && room > 0 {
            ceilings.want_more();
        }
        Ok(reserved)
    }

    fn none_came_free(&self) -> Error {
        lock(&self.socket.ceilings).cause().unwrap_or_else(|| self.slots.none_came_free())
    }

    pub(crate) async fn update_secret(&self, secret: &str) -> Result<(), Error> {
        call(
            &self.socket.liveness,
            self.call_limit,
            self.lapin.update_secret(secret.into(), "renewal".into()),
        )
        .await
    }

    pub(crate) fn frame_max(&self) -> usize {
        self.lapin.configuration().frame_max() as usize
    }

    pub(crate) fn is_open(&self) -> bool {
        self.socket.liveness.check().is_ok()
    }

    /// Resolves when the connection has ended, without keeping it alive.
    pub(crate) fn ended(&self) -> impl Future<Output = Error> + use<> {
        let socket = Arc::clone(&self.socket);
        async move { socket.liveness.ended().await }
    }

    /// Why the broker is not reading from this connection, if it is not.
    pub(crate) fn blocked(&self) -> Option<String> {
        self.socket.blocked()
    }

    /// Closes politely if the broker lets us, and at any rate closes the socket.
    pub(crate) async fn close(&self) {
        if self.blocked().is_none() {
            let _ =
                call(&self.socket.liveness, CLOSE_LIMIT, self.lapin.close(200, "closing".into()))
                    .await;
        }
        self.socket.kill(Error::new(ErrorKind::Connection, "the connection was closed"));
        let _ = timeout(CLOSE_LIMIT, self.thread_finished.cancelled()).await;
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("open", &self.is_open()).finish_non_exhaustive()
    }
}

/// Awaits a lapin call, which has no deadline, until `limit` passes or its channel or connection
/// ends. The guard saw why that ended, and lapin did not.
pub(super) async fn call<T>(
    liveness: &Liveness,
    limit: Duration,
    call: impl Future<Output = lapin::Result<T>>,
) -> Result<T, Error> {
    let answer = timeout(limit, call).map(|answer| answer.map_err(|_| Error::unanswered(limit)));
    let answer = liveness.unless_ended(answer).await?;
    answer.map_err(|error| liveness.check().err().unwrap_or_else(|| from_lapin(&error)))
}

fn from_lapin(error: &lapin::Error) -> Error {
    let kind = match error.kind() {
        lapin::ErrorKind::SerialisationError(_) => ErrorKind::InvalidInput,
        _ => ErrorKind::Connection,
    };
    Error::new(kind, error)
}

/// lapin takes the login and the tuning as a URI. It never dials the host in it.
fn uri(login: &Login<'_>, tuning: Tuning) -> AMQPUri {
    let userinfo =
        AMQPUserInfo { username: login.username.to_owned(), password: login.password.to_owned() };
    let heartbeat = tuning.heartbeat.as_millis().div_ceil(1000);
    AMQPUri {
        authority: AMQPAuthority { userinfo, ..AMQPAuthority::default() },
        vhost: login.vhost.to_owned(),
        query: AMQPQueryString {
            heartbeat: Some(heartbeat.try_into().unwrap_or(u16::MAX)),
            frame_max: tuning.frame_max,
            channel_max: tuning.channel_max,
            auth_mechanism: login.external.then_some(SASLMechanism::External),
            ..AMQPQueryString::default()
        },
        ..AMQPUri::default()
    }
}
