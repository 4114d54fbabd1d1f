//! The thread on which a connection's socket is read and its heartbeats are kept.
//!
//! The application's runtime will not do. One task that blocks its thread can leave the I/O and the
//! timers of a whole tokio runtime unattended, however many threads it has, and the broker drops a
//! connection that is silent or unread.
//!
//! Only reading crosses threads, once for each read and not for each message. Acks and publishes
//! are written by the task that makes them.

use std::{io, sync::Arc};

use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};
use tokio_util::sync::{CancellationToken, DropGuard};

/// The thread ends with the last clone, and drops the tasks that it still has.
#[derive(Clone, Debug)]
pub(in crate::amqp) struct IoThread {
    pub(in crate::amqp) runtime: Handle,
    /// Cancelled when the thread has nothing left but to exit.
    pub(in crate::amqp) finished: CancellationToken,
    _stop: Arc<DropGuard>,
}

impl IoThread {
    pub(super) async fn start() -> io::Result<Self> {
        let (stop, finished) = (CancellationToken::new(), CancellationToken::new());
        let (_stop, finishing) = (Arc::new(stop.clone().drop_guard()), finished.clone());
        let (started, runtime) = oneshot::channel();
        std::thread::Builder::new().name("rabbit-socket".into()).spawn(move || {
            let _finishing = finishing.drop_guard();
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
