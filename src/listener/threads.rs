//! The threads that run `blocking` functions, which go on when their call is aborted.

use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

/// The threads of one attempt. Clones share them.
#[derive(Clone, Debug)]
pub(crate) struct Threads {
    running: TaskTracker,
    unwanted: CancellationToken,
}

impl Default for Threads {
    fn default() -> Self {
        let running = TaskTracker::new();
        // Only a closed tracker can be waited for. It still takes new members.
        running.close();
        Self { running, unwanted: CancellationToken::new() }
    }
}

impl Threads {
    /// A thread counts as running for as long as it holds this.
    pub(super) fn enter(&self) -> TaskTrackerToken {
        self.running.token()
    }

    pub(crate) fn are_running(&self) -> bool {
        !self.running.is_empty()
    }

    pub(crate) async fn ended(&self) {
        self.running.wait().await;
    }

    /// Asks them to end, and keeps more from starting.
    pub(crate) fn cancel(&self) {
        self.unwanted.cancel();
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.unwanted.is_cancelled()
    }

    pub(super) async fn cancelled(&self) {
        self.unwanted.cancelled().await;
    }
}
