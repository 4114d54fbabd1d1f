//! The task of one worker.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
};

use futures::FutureExt;
use tokio::time::Instant;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    Error, ErrorKind, StopReport,
    consumer::{AsyncProcessingConsumer, Phase, QueueContext, Status},
    listener::AckMode,
    protocol::Workload,
    util::{Backoff, panic_text},
};

pub(super) struct WorkerTask {
    pub(super) status: Arc<Status>,
    pub(super) retiring: CancellationToken,
    /// Its count of finished deliveries when the pool began to stop.
    pub(super) finished_before: u64,
    /// When a pause aborts it.
    pub(super) pause_by: Option<Instant>,
    _task: AbortOnDropHandle<()>,
}

impl WorkerTask {
    pub(super) fn spawn(context: &Arc<QueueContext>) -> Self {
        let status = Status::new(context);
        let retiring = status.cancelled.child_token();
        let task = tokio::spawn(Self::work(Arc::clone(&status), retiring.clone()));
        Self {
            status,
            retiring,
            finished_before: 0,
            pause_by: None,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// Calls catch their own panics. One from anywhere else costs the worker its channel and
    /// nothing more.
    async fn work(status: Arc<Status>, retiring: CancellationToken) {
        let mut backoff = Backoff::default();
        while let Err(panic) = AssertUnwindSafe(
            AsyncProcessingConsumer::new(Arc::clone(&status), retiring.clone()).main_loop(),
        )
        .catch_unwind()
        .await
        {
            let text = format!("a worker panicked: {}", panic_text(&*panic));
            status.show(Workload::default());
            status.enter(Phase::Failed(Error::new(ErrorKind::Unknown, text)));
            retiring.run_until_cancelled(backoff.pause()).await;
        }
        status.gone.store(true, Release);
        status.context.container.changed.notify_waiters();
    }

    pub(super) fn is_gone(&self) -> bool {
        self.status.gone.load(Acquire)
    }

    pub(super) fn report(&self) -> StopReport {
        let status = &self.status;
        let (held, abandoned) = (status.held.load(Relaxed), status.in_flight.load(Relaxed));
        let acked_first = status.context.container.rules.ack_mode == AckMode::OnReceipt;
        StopReport {
            finished: status.finished.load(Relaxed) - self.finished_before,
            returned: if acked_first { held } else { held.saturating_sub(abandoned) } as u64,
            abandoned: abandoned as u64,
            acks_unconfirmed: status.unconfirmed.load(Relaxed),
        }
    }
}
