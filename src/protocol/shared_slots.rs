//! One limit on calls for all the workers of a replica's partitions, which take turns.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use futures::{FutureExt, future::BoxFuture};
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    task::coop::unconstrained,
};

/// Clones share it.
#[derive(Clone, Debug)]
pub(crate) struct SharedSlots(Arc<Semaphore>);

impl SharedSlots {
    pub(crate) fn new(in_flight: usize) -> Self {
        Self(Arc::new(Semaphore::new(in_flight.min(Semaphore::MAX_PERMITS))))
    }

    /// The share of one more worker. When `bell` rings, its machine must be advanced.
    pub(crate) fn share(&self, bell: &Arc<Bell>) -> Share {
        let (slots, waker) = (Arc::clone(&self.0), Arc::clone(bell).into());
        Share { slots, waker, held: Vec::new(), in_line: None, asked: false }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Bell(pub(crate) Notify);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

pub(crate) struct Share {
    slots: Arc<Semaphore>,
    waker: Waker,
    held: Vec<OwnedSemaphorePermit>,
    in_line: Option<BoxFuture<'static, Option<OwnedSemaphorePermit>>>,
    /// It has been refused since it was last asked whether to stay in line.
    asked: bool,
}

impl Share {
    /// Takes a slot for a call, or else a place in the line.
    pub(super) fn take(&mut self) -> bool {
        let turn = self.in_line.get_or_insert_with(|| {
            unconstrained(Arc::clone(&self.slots).acquire_owned()).map(Result::ok).boxed()
        });
        let answer = turn.poll_unpin(&mut Context::from_waker(&self.waker));
        self.asked = answer.is_pending();
        if let Poll::Ready(slot) = answer {
            self.in_line = None;
            self.held.extend(slot);
        }
        !self.asked
    }

    /// Passes on the slots beyond `busy`.
    pub(super) fn keep(&mut self, busy: usize) {
        self.held.truncate(busy);
    }

    /// Gives up its place, and any slot that has come to it, unless it still has a call to make.
    pub(super) fn leave_line_if_idle(&mut self) {
        if !std::mem::take(&mut self.asked) {
            self.in_line = None;
        }
    }
}

impl fmt::Debug for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Share").field("held", &self.held.len()).finish_non_exhaustive()
    }
}
