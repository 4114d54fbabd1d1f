//! Lets the connection's thread read and write the socket while the application's runtime does not.
//!
//! That runtime does it nearly always, since a hop between threads for each read costs more than a
//! quick listener does. But one task that blocks its thread can leave the I/O of a whole tokio
//! runtime unattended, however many threads it has, and the broker drops a connection that is
//! silent or unread.

use std::{
    cell::Cell,
    future::poll_fn,
    io::{self, Read, Write},
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::sleep,
};

use super::io_thread::IoThread;
use crate::util::lock;

/// How long the application's runtime may take to run a task that has been woken.
const PATIENCE: Duration = Duration::from_millis(250);
/// The stand-in is told of nothing, so it tries this often.
const POLL: Duration = Duration::from_millis(2);
/// It slows to this while no bytes move, since a runtime can rest for hours between `block_on`s.
const SLOWEST_POLL: Duration = Duration::from_millis(50);

thread_local! {
    /// Whether the stand-in's latest try has read or written.
    static MOVED: Cell<bool> = const { Cell::new(false) };
}

/// Spawns `work` on the current runtime, and gives the future that stands in for that task. `work`
/// is dropped with either of the two.
pub(super) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> impl Future<Output = ()> {
    let work = Work { future: Some(work.boxed()), waker: Waker::noop().clone() };
    let shared = Arc::new(Shared { work: Mutex::new(work), attended: false.into() });
    let (task, stand_in) = (Owner(Arc::clone(&shared)), Owner(shared));
    tokio::spawn(poll_fn(move |cx| task.attend(cx)));
    stand_in.stand_in()
}

struct Shared {
    work: Mutex<Work>,
    attended: AtomicBool,
}

struct Work {
    future: Option<BoxFuture<'static, ()>>,
    /// Always that of the task, so that it can go on from wherever the stand-in got to.
    waker: Waker,
}

impl Work {
    fn poll(&mut self) -> Poll<()> {
        if let Some(future) = &mut self.future {
            ready!(future.poll_unpin(&mut Context::from_waker(&self.waker)));
        }
        self.future = None;
        Poll::Ready(())
    }
}

struct Owner(Arc<Shared>);

impl Owner {
    fn attend(&self, cx: &Context<'_>) -> Poll<()> {
        self.0.attended.store(true, Relaxed);
        let mut work = lock(&self.0.work);
        work.waker.clone_from(cx.waker());
        work.poll()
    }

    async fn stand_in(self) {
        let Shared { work, attended } = &*self.0;
        loop {
            attended.store(false, Relaxed);
            // A wake from outside also gets a sleeping thread of that runtime to look after its I/O.
            lock(work).waker.wake_by_ref();
            sleep(PATIENCE).await;
            let mut pause = POLL;
            while !attended.load(Relaxed) {
                if lock(work).poll().is_ready() {
                    return;
                }
                pause = if MOVED.take() { POLL } else { SLOWEST_POLL.min(pause + pause / 4) };
                sleep(pause).await;
            }
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let mut work = lock(&self.0.work);
        work.future = None;
        work.waker.wake_by_ref();
    }
}

/// A socket, or half of one. On the connection's thread it asks the system itself, since the
/// runtime that would tell when it is ready may not be looking. There it wakes nobody: the task
/// has been woken before the stand-in begins.
pub(super) struct Direct<S>(pub(super) S);

fn pending_if_not_ready<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        result => {
            MOVED.set(true);
            Poll::Ready(result)
        }
    }
}

impl<S: AsyncRead + AsRef<TcpStream> + Unpin> AsyncRead for Direct<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !IoThread::is_current() {
            return Pin::new(&mut self.0).poll_read(cx, buf);
        }
        let read = (&*SockRef::from(self.0.as_ref())).read(buf.initialize_unfilled());
        pending_if_not_ready(read.map(|read| buf.advance(read)))
    }
}

impl<S: AsyncWrite + AsRef<TcpStream> + Unpin> AsyncWrite for Direct<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        if !IoThread::is_current() {
            return Pin::new(&mut self.0).poll_write(cx, buf);
        }
        pending_if_not_ready((&*SockRef::from(self.0.as_ref())).write(buf))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// More than the system buffers.
    const BYTES: usize = 32 << 20;

    #[test]
    fn a_stand_in_slows_down_only_while_nothing_moves() {
        let runtime = tokio::runtime::Builder::new_current_thread;
        for (moving, expected) in [(false, 100..250), (true, 3000..5000)] {
            let (idle, tries) = (runtime().build().unwrap(), Arc::new(Mutex::new(0)));
            let (_entered, counted) = (idle.enter(), Arc::clone(&tries));
            let stand_in = spawn(poll_fn(move |_| {
                *lock(&counted) += 1;
                MOVED.set(moving);
                Poll::Pending
            }));
            let own = runtime().enable_time().start_paused(true).build().unwrap();
            let _ = own
                .block_on(async { tokio::time::timeout(Duration::from_secs(10), stand_in).await });
            let tries = *lock(&tries);
            assert!(expected.contains(&tries), "{tries}");
        }
    }

    #[tokio::test]
    async fn work_goes_on_while_its_runtime_is_blocked_and_afterwards() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut socket = Direct(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
        let (mut peer, _) = listener.accept().unwrap();
        let thread = IoThread::start().await.unwrap();
        let stand_in = thread.runtime.spawn(spawn(async move {
            let mut bytes = vec![0; BYTES];
            for _ in 0..2 {
                socket.read_exact(&mut bytes).await.unwrap();
                socket.write_all(&bytes).await.unwrap();
            }
        }));
        let mut echo = move |byte| {
            let (sent, mut received) = (vec![byte; BYTES], vec![0; BYTES]);
            peer.write_all(&sent).unwrap();
            peer.read_exact(&mut received).unwrap();
            assert!(sent == received);
        };

        tokio::task::yield_now().await;
        echo(1);
        tokio::task::spawn_blocking(move || echo(2)).await.unwrap();
        stand_in.abort();
    }
}
