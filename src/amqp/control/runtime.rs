//! The runtime that lapin is given: tokio, with a pipe in place of a socket.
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
use futures::{AsyncRead, AsyncWrite, FutureExt, Stream, future::BoxFuture};
use tokio::io::DuplexStream;
use tokio_util::{
    compat::{Compat, TokioAsyncReadCompatExt},
    sync::{CancellationToken, DropGuard},
};
use tracing::{
    Dispatch,
    dispatcher::{self, DefaultGuard},
    instrument::WithSubscriber,
};

/// lapin's end of the pipe. It lives exactly as long as lapin's I/O thread.
pub(super) struct Pipe {
    stream: Compat<DuplexStream>,
    _quiet: DefaultGuard,
    _finished: DropGuard,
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
    /// Cancelled when lapin's I/O thread has let go of the pipe.
    pub(super) finished: CancellationToken,
}

impl Kit {
    pub(super) fn current() -> Self {
        Self { tokio: Tokio::current(), finished: CancellationToken::new() }
    }

    pub(super) fn runtime(&self) -> Runtime<Self> {
        Runtime::new(self.clone())
    }

    /// To be called on lapin's I/O thread.
    pub(super) fn pipe(&self, stream: DuplexStream) -> Pipe {
        let _quiet = dispatcher::set_default(&Dispatch::none());
        Pipe { stream: stream.compat(), _quiet, _finished: self.finished.clone().drop_guard() }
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
    type Sleep = BoxFuture<'static, ()>;

    /// Ends early with the connection, or lapin's heartbeat task would outlive it by seconds.
    fn sleep(&self, duration: Duration) -> Self::Sleep {
        let finished = self.finished.clone();
        async move {
            finished.run_until_cancelled(tokio::time::sleep(duration)).await;
            tokio::task::yield_now().await;
        }
        .boxed()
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
