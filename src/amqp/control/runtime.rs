//! The runtime that lapin is given: that of the connection's thread, with a pipe in place of a
//! socket.
//!
//! lapin logs errors for a connection that ends, expected or not, and we report the same fault
//! once and with its queue. Its logging cannot simply be turned off: setting any tracing dispatcher,
//! even for one thread, stops the whole process's events from reaching a `log` logger. So a
//! connection's end looks to lapin like that of its runtime, of which it says nothing: its tasks
//! stop, and the pipe fails as a socket then does.

use std::{
    future::{pending, poll_fn},
    io,
    net::SocketAddr,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use async_rs::{
    Runtime, Tokio,
    traits::{Executor, Reactor, RuntimeKit},
    util::Task,
};
use futures::{AsyncRead, AsyncWrite, Stream};
use tokio::{io::DuplexStream, runtime::Handle};
use tokio_util::{
    compat::{Compat, TokioAsyncReadCompatExt},
    sync::CancellationToken,
};
use tracing::{
    Dispatch,
    dispatcher::{self, DefaultGuard},
    subscriber::NoSubscriber,
};

/// Keeps lapin's chatter on this thread from the application's subscriber. If it has one, a
/// dispatcher has been set already, and one more changes nothing for others.
fn hush() -> Option<DefaultGuard> {
    let heard = dispatcher::get_default(|current| !current.is::<NoSubscriber>());
    heard.then(|| dispatcher::set_default(&Dispatch::none()))
}

/// tokio knows this error by its text.
pub(super) fn runtime_shutdown() -> io::Error {
    io::Error::other("A Tokio 1.x context was found, but it is being shutdown.")
}

/// lapin's end of the pipe. It lives exactly as long as lapin's I/O thread.
pub(super) struct Pipe {
    stream: Compat<DuplexStream>,
    hushed: Option<DefaultGuard>,
}

impl Pipe {
    /// To be called on lapin's I/O thread, which it hushes.
    pub(super) fn new(stream: DuplexStream) -> Self {
        Self { stream: stream.compat(), hushed: hush() }
    }
}

impl AsyncRead for Pipe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        // The subscriber may be younger than the connection.
        self.hushed = self.hushed.take().or_else(hush);
        let read = ready!(Pin::new(&mut self.stream).poll_read(cx, buf));
        Poll::Ready(
            read.ok().filter(|&read| read > 0 || buf.is_empty()).ok_or_else(runtime_shutdown),
        )
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        // Only a read fails, so that lapin first takes the answers that are still in the pipe.
        Pin::new(&mut self.stream).poll_write(cx, buf).map(|written| written.or(Ok(buf.len())))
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
    ended: CancellationToken,
}

impl Kit {
    /// Its tasks run until `ended` is cancelled.
    pub(super) fn runtime(handle: Handle, ended: CancellationToken) -> Runtime<Self> {
        Runtime::new(Self { tokio: Tokio::default().with_handle(handle), ended })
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
        let ended = self.ended.clone();
        self.tokio.spawn(async move {
            let mut future = pin!(future);
            let hushed = poll_fn(|cx| {
                let _hushed = hush();
                future.as_mut().poll(cx)
            });
            tokio::select! {
                biased;
                () = ended.cancelled() => pending().await,
                output = hushed => output,
            }
        })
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
