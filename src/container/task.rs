//! A worker's record of one message.

use tokio::time::Instant;

use super::{
    blocking_queue_consumer::Receipt,
    pipeline::Item,
    schedule::{Key, Keyed},
    status::Stall,
};
use crate::util::Backoff;

pub(super) struct Task {
    pub(super) item: Item,
    /// `None` once it has been acked on receipt.
    pub(super) receipt: Option<Receipt>,
    pub(super) arrived: Instant,
    pub(super) outage: Option<Box<Outage>>,
}

/// Kept while a message waits for something that it is not to blame for.
#[derive(Default)]
pub(super) struct Outage {
    pub(super) waits: u32,
    pub(super) backoff: Backoff,
    pub(super) stall: Option<Stall>,
}

impl Task {
    pub(super) fn new(item: Item, receipt: Receipt, arrived: Instant) -> Self {
        Self { item, receipt: Some(receipt), arrived, outage: None }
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
