//! The bytes that wait for the socket.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Mutex,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use futures::FutureExt;
use tokio::{io::AsyncWrite, sync::Notify, task::coop::unconstrained};

use crate::util::lock;

pub(in crate::amqp) type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// A buffer that a burst has grown past this is freed once it is empty.
const KEPT_CAPACITY: usize = 4 << 20;

/// Whoever adds bytes also writes them, so an ack waits for no other task. Only what the socket
/// will not take at once is left to [`WriteBuffer::drain_backlog`].
pub(in crate::amqp) struct WriteBuffer {
    state: Mutex<State>,
    backlog: Notify,
    drained: Notify,
}

struct State {
    writer: Option<Writer>,
    pending: BytesMut,
    peak: usize,
    /// The draining task has its waker on the socket, and a write by anyone else would replace it.
    backlogged: bool,
}

impl WriteBuffer {
    pub(in crate::amqp) fn new(writer: Writer) -> Self {
        let state =
            State { writer: Some(writer), pending: BytesMut::new(), peak: 0, backlogged: false };
        Self { state: Mutex::new(state), backlog: Notify::new(), drained: Notify::new() }
    }

    /// `append` runs under the lock, and adds whole frames.
    pub(in crate::amqp) fn write(&self, append: impl FnOnce(&mut BytesMut)) {
        let mut state = lock(&self.state);
        if state.writer.is_none() {
            return;
        }
        append(&mut state.pending);
        if state.backlogged {
            return;
        }
        // After an error the draining task tries again, meets it too, and reports it.
        let written = unconstrained(poll_fn(|cx| state.poll_drain(cx))).now_or_never();
        if !matches!(written, Some(Ok(()))) {
            state.backlogged = true;
            self.backlog.notify_one();
        }
    }

    pub(in crate::amqp) fn is_backlogged(&self) -> bool {
        lock(&self.state).backlogged
    }

    pub(in crate::amqp) async fn drained(&self) {
        let drained = self.drained.notified();
        if self.is_backlogged() {
            drained.await;
        }
    }

    /// Runs until the socket fails.
    pub(in crate::amqp) async fn drain_backlog(&self) -> io::Error {
        loop {
            self.backlog.notified().await;
            if let Err(error) = poll_fn(|cx| lock(&self.state).poll_drain(cx)).await {
                return error;
            }
            self.drained.notify_waiters();
        }
    }

    /// Drops this half of the socket, and whatever was not written.
    pub(in crate::amqp) fn close(&self) {
        let mut state = lock(&self.state);
        state.writer = None;
        state.pending = BytesMut::new();
    }
}

impl State {
    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(writer) = &mut self.writer else {
            return Poll::Ready(Err(io::ErrorKind::NotConnected.into()));
        };
        self.peak = self.peak.max(self.pending.len());
        while !self.pending.is_empty() {
            match ready!(Pin::new(&mut *writer).poll_write(cx, &self.pending))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.pending.advance(written),
            }
        }
        ready!(Pin::new(writer).poll_flush(cx))?;
        if self.peak > KEPT_CAPACITY {
            (self.pending, self.peak) = (BytesMut::new(), 0);
        }
        self.backlogged = false;
        Poll::Ready(Ok(()))
    }
}
