//! A worker's record of one message.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::time::Instant;

use super::{
    blocking_queue_consumer::Receipt,
    pipeline::Item,
    schedule::{Key, Keyed},
    status::Stall,
};
use crate::util::Backoff;

pub(crate) struct Task {
    pub(crate) item: Item,
    /// `None` once it has been acked on receipt.
    pub(crate) receipt: Option<Receipt>,
    pub(crate) arrived: Instant,
    pub(crate) outage: Option<Box<Outage>>,
    _unpacked: Option<Share>,
}

/// The bytes that a worker's tasks have been unpacked to. A small body can decompress to the limit,
/// and a buffer full of those must not do so all at once.
#[derive(Default)]
pub(crate) struct Unpacked(Arc<AtomicUsize>);

impl Unpacked {
    pub(crate) fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }
}

struct Share(Arc<AtomicUsize>, usize);

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

/// Kept while a message waits for something that it is not to blame for.
#[derive(Default)]
pub(crate) struct Outage {
    /// For a dependency that is unavailable.
    pub(crate) waits: u32,
    /// By the circuit breaker.
    pub(crate) excuses: u32,
    pub(crate) backoff: Backoff,
    pub(crate) stall: Option<Stall>,
}

impl Task {
    pub(crate) fn new(item: Item, receipt: Receipt, arrived: Instant, unpacked: &Unpacked) -> Self {
        let size = item.unpacked_size();
        let _unpacked = (size > 0).then(|| {
            unpacked.0.fetch_add(size, Relaxed);
            Share(Arc::clone(&unpacked.0), size)
        });
        Self { item, receipt: Some(receipt), arrived, outage: None, _unpacked }
    }
}

impl Keyed for Task {
    fn key(&self) -> Option<&Key> {
        self.item.key.as_ref()
    }
}

impl AsMut<Item> for Task {
    fn as_mut(&mut self) -> &mut Item {
        &mut self.item
    }
}
