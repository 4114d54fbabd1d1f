//! The runtime that lapin is given: that of the connection's thread, with a pipe in place of a
//! socket.
//!
//! lapin logs an error for each closed channel and each failed attempt, expected or not. We report
//! the same faults once and with their queue, so its thread and tasks run with logging off.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use async_rs::{
    Runtime, Tokio,
    traits::{Executor, Reactor, RuntimeKit},
    util::Task,
};
use futures::{AsyncRead, AsyncWrite, Stream};
use tokio::{io::DuplexStream, runtime::Handle};
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};
use tracing::{
    Dispatch,
    dispatcher::{self, DefaultGuard},
    instrument::WithSubscriber,
};

/// lapin's end of the pipe. It lives exactly as long as lapin's I/O thread.
pub(super) struct Pipe {
    stream: Compat<DuplexStream>,
    _quiet: DefaultGuard,
}

impl Pipe {
    /// To be called on lapin's I/O thread, which it silences.
    pub(super) fn new(stream: DuplexStream) -> Self {
        Self { stream: stream.compat(), _quiet: dispatcher::set_default(&Dispatch::none()) }
    }
}

impl AsyncRead for Pipe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[derive(Clone, Debug)]
pub(super) struct Kit {
    tokio: Tokio,
}

impl Kit {
    pub(super) fn runtime(handle: Handle) -> Runtime<Self> {
        Runtime::new(Self { tokio: Tokio::default().with_handle(handle) })
    }
}

impl RuntimeKit for Kit {}

impl Executor for Kit {
    type Task<T: Send + 'static> = <Tokio as Executor>::Task<T>;

    fn block_on<T, F: Future<Output = T>>(&self, future: F) -> T {
        self.tokio.block_on(future)
    }

    fn spawn<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        future: F,
    ) -> Task<Self::Task<T>> {
        self.tokio.spawn(future.with_subscriber(Dispatch::none()))
    }

    fn spawn_blocking<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        f: F,
    ) -> Task<Self::Task<T>> {
        self.tokio.spawn_blocking(f)
    }
}

impl Reactor for Kit {
    type TcpStream = Pipe;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.tokio.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.tokio.interval(period)
    }

    fn register<H>(
        &self,
        _: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        Err::<Pipe, _>(io::ErrorKind::Unsupported.into())
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<Pipe>> + Send + 'static {
        std::future::ready(Err(io::ErrorKind::Unsupported.into()))
    }
}
