//! The thread that keeps a connection alive whatever the application's runtime does: it runs
//! lapin's tasks and the heartbeats, and [stands in](super::stand_in) at the socket.

use std::{cell::Cell, io, sync::Arc};

use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::fault;
use crate::Error;

thread_local!(static IS_IO_THREAD: Cell<bool> = const { Cell::new(false) });

/// The thread ends with the last clone, and drops the tasks that it still has.
#[derive(Clone, Debug)]
pub(in crate::amqp) struct IoThread {
    pub(in crate::amqp) runtime: Handle,
    /// Cancelled when the thread has nothing left but to exit.
    pub(in crate::amqp) finished: CancellationToken,
    _stop: Arc<DropGuard>,
}

impl IoThread {
    /// Whether the caller is on such a thread.
    pub(super) fn is_current() -> bool {
        IS_IO_THREAD.get()
    }

    pub(in crate::amqp) async fn start() -> Result<Self, Error> {
        let started = Self::spawn().await;
        started.map_err(|error| fault::from_io("cannot start the connection's thread", error))
    }

    async fn spawn() -> io::Result<Self> {
        let (stop, finished) = (CancellationToken::new(), CancellationToken::new());
        let (_stop, finishing) = (Arc::new(stop.clone().drop_guard()), finished.clone());
        let (started, runtime) = oneshot::channel();
        std::thread::Builder::new().name("rabbit-socket".into()).spawn(move || {
            let _finishing = finishing.drop_guard();
            IS_IO_THREAD.set(true);
            // Built here because tokio panics if a runtime is dropped in async code.
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    runtime.block_on(stop.cancelled());
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        Ok(Self { runtime: runtime.await.map_err(io::Error::other)??, finished, _stop })
    }
}
