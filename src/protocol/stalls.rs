//! Counts the things that a worker cannot finish.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// Clones share the count.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stalls(Arc<AtomicUsize>);

/// Keeps its worker stalled until it is dropped.
#[derive(Debug)]
pub(crate) struct Stall(Stalls);

impl Stalls {
    pub(crate) fn any(&self) -> bool {
        self.0.load(Relaxed) > 0
    }

    /// Fills `stall` if it is empty, and returns whether the worker was stalled before.
    pub(crate) fn keep(&self, stall: &mut Option<Stall>) -> bool {
        let before = self.any();
        stall.get_or_insert_with(|| {
            self.0.fetch_add(1, Relaxed);
            Stall(self.clone())
        });
        before
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}
