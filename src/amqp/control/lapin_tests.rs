//! What we lean on in lapin beyond its documentation. Each test fails if a release changes it.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::Context,
    thread::{self, ThreadId},
    time::Duration,
};

use futures::{
    FutureExt,
    task::{ArcWake, waker},
};
use harness::{PATIENCE, Rabbit, eventually, throughout, within};
use lapin::AsyncTcpStream;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream, ReadBuf},
    runtime::Handle,
    sync::mpsc,
};

use super::runtime::{Kit, Pipe, runtime_shutdown};
use crate::{
    ErrorKind,
    amqp::{
        Tuning,
        tests::{TUNING, connect, connect_at},
    },
    util::lock,
};

const ONE_CHANNEL: Tuning = Tuning { channel_max: Some(1), ..TUNING };

/// Reports what happened, and on which thread.
struct Witness(&'static str, mpsc::UnboundedSender<(&'static str, ThreadId)>);

impl Witness {
    fn report(&self, what: &'static str) {
        let _ = self.1.send((what, thread::current().id()));
    }

    /// Reports when the other end next writes or is dropped.
    fn watch(self, pipe: &mut DuplexStream) {
        let waker = waker(Arc::new(self));
        let (mut context, mut byte) = (Context::from_waker(&waker), [0]);
        assert!(Pin::new(pipe).poll_read(&mut context, &mut ReadBuf::new(&mut byte)).is_pending());
    }
}

impl ArcWake for Witness {
    fn wake_by_ref(witness: &Arc<Self>) {
        witness.report(witness.0);
    }
}

struct ReportsDrop(Witness);

impl Drop for ReportsDrop {
    fn drop(&mut self) {
        self.0.report(self.0.0);
    }
}

/// The pipe hushes the thread that builds it, and the connector keeps our thread running.
#[tokio::test]
async fn one_thread_of_its_own_builds_uses_and_drops_the_pipe_and_then_drops_the_connector() {
    let (reports, mut reported) = mpsc::unbounded_channel();
    let (mut ours, lapins) = tokio::io::duplex(64);
    Witness("written", reports.clone()).watch(&mut ours);
    let held = ReportsDrop(Witness("connector dropped", reports.clone()));
    let lapins = Mutex::new(Some(lapins));
    let connector = async move |_, _| {
        let held = &held;
        held.0.report("built");
        Ok(AsyncTcpStream::Plain(Pipe::new(lock(&lapins).take().unwrap())))
    };
    let (uri, runtime) = (Default::default(), Kit::runtime(Handle::current(), Default::default()));
    let handshake = lapin::Connection::connector(uri, runtime, connector, Default::default());
    let hang_up = async {
        let (built, lapins_thread) = reported.recv().await.unwrap();
        assert_eq!(built, "built");
        assert_ne!(lapins_thread, thread::current().id());
        assert_eq!(reported.recv().await.unwrap(), ("written", lapins_thread));
        ours.read_exact(&mut [0; 8]).await.unwrap();
        Witness("pipe dropped", reports).watch(&mut ours);
        ours.shutdown().await.unwrap();
        for step in ["pipe dropped", "connector dropped"] {
            assert_eq!(reported.recv().await.unwrap(), (step, lapins_thread));
        }
    };
    let (opened, ()) = within(PATIENCE, async { tokio::join!(handshake, hang_up) }).await;
    assert!(opened.is_err());
}

#[tokio::test]
async fn one_poll_queues_a_close() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_classic("q").await;
    rabbit.publish("q", "held").await;
    let connection = connect(&rabbit, TUNING).await;
    let (channel, mut inbox) = connection.channel(1).await.unwrap();
    channel.get(&mut inbox, "q").await.unwrap().unwrap();
    // While a handle is left, lapin does not close the channel by itself.
    let _handle = channel.lapin.clone();
    drop(channel);
    eventually("the message is back", || async { rabbit.ready("q").await == 1 }).await;
    assert!(connection.is_open());
}

#[tokio::test]
async fn the_pipes_error_is_taken_for_the_end_of_the_runtime() {
    let runtime = Kit::runtime(Handle::current(), Default::default());
    assert!(runtime.is_runtime_shutdown_error(&runtime_shutdown()));
}

#[tokio::test]
async fn a_made_up_close_ok_ends_an_unanswered_call_and_frees_the_channels_number() {
    let rabbit = Rabbit::shared().await;
    let connection = connect(&rabbit, ONE_CHANNEL).await;
    for _ in 0..20 {
        let (channel, _inbox) = connection.channel(1).await.unwrap();
        let error = channel.inspect_queue("missing").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound, "{error}");
    }
}

#[tokio::test]
async fn an_open_that_was_given_up_on_frees_the_channels_number() {
    let rabbit = Rabbit::shared().await;
    let connection = connect(&rabbit, ONE_CHANNEL).await;
    for _ in 0..3 {
        drop(connection.channel(1).now_or_never());
        connection.channel(1).await.unwrap();
    }
}

#[tokio::test]
async fn an_open_that_was_given_up_on_and_found_no_number_gives_back_its_place() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let connection = connect_at(proxy.address(), &rabbit, ONE_CHANNEL).await;
    let (channel, _inbox) = connection.channel(1).await.unwrap();
    let (socket, stalled) = (Arc::clone(&channel.socket), proxy.stall_before("channel.close"));
    // Its slot is free now, and its number is not.
    drop(channel);
    stalled.fired().await;
    drop(connection.channel(1).now_or_never());
    eventually("the place is free", || async { lock(&socket.roster).opening() == 0 }).await;
}

/// The guard keeps the broker's own heartbeats from lapin, which would give up after two seconds.
#[tokio::test]
async fn made_up_heartbeats_keep_an_idle_connection_open() {
    let rabbit = Rabbit::shared().await;
    let heartbeat = Duration::from_secs(1);
    let connection = connect(&rabbit, Tuning { heartbeat, ..TUNING }).await;
    throughout(4 * heartbeat, "it is open", || async { connection.is_open() }).await;
    connection.channel(1).await.unwrap();
}
