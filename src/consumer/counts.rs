//! The latest counts of a queue, and of the queues that hold its copies.

use std::sync::{Arc, Mutex, MutexGuard};

use crate::{
    message::Destination,
    protocol::{Count, Rules},
    retry::queues,
    telemetry::CopyMeters,
    topology::Queue,
    util::lock,
};

pub(crate) struct CountedQueue {
    pub(crate) name: String,
    count: Mutex<Count>,
}

impl CountedQueue {
    pub(super) fn new(name: impl Into<String>) -> Arc<Self> {
        Arc::new(Self { name: name.into(), count: Mutex::default() })
    }

    pub(crate) fn count(&self) -> MutexGuard<'_, Count> {
        lock(&self.count)
    }
}

pub(crate) struct CopyCounts {
    /// Unless failed messages go to an exchange, or nowhere.
    parking: Option<Arc<CountedQueue>>,
    /// Those of the retry policy, and those that a listener here has asked for since.
    delays: Mutex<Vec<Arc<CountedQueue>>>,
    meters: CopyMeters,
}

impl CopyCounts {
    pub(super) fn new(queue: &Queue, rules: &Rules) -> Self {
        let place = rules.retry.parking_place(queue);
        let counts = Self {
            parking: place.as_ref().and_then(Destination::queue_name).map(CountedQueue::new),
            delays: Mutex::default(),
            meters: CopyMeters::new(queue.group.as_deref().or(queue.label())),
        };
        for &delay in &rules.retry.delayed {
            counts.note_delayed(&queues::delay_queue_name(queue.name(), delay));
        }
        counts
    }

    pub(super) fn note_parked(&self) {
        self.parking.iter().for_each(|queue| queue.count().hurry());
    }

    pub(super) fn note_delayed(&self, name: &str) {
        let mut delays = lock(&self.delays);
        match delays.iter().find(|queue| queue.name == name) {
            Some(known) => known.count().hurry(),
            None => delays.push(CountedQueue::new(name)),
        }
    }

    pub(crate) fn queues(&self) -> impl Iterator<Item = Arc<CountedQueue>> + use<> {
        self.parking.clone().into_iter().chain(lock(&self.delays).clone())
    }

    pub(crate) fn parked(&self) -> Option<u32> {
        self.parking.as_ref()?.count().ready()
    }

    pub(crate) fn delayed(&self) -> Option<u32> {
        let add =
            |sum: u32, queue: &Arc<CountedQueue>| Some(sum.saturating_add(queue.count().ready()?));
        lock(&self.delays).iter().try_fold(0, add)
    }

    pub(crate) fn show(&self) {
        self.parked().inspect(|&parked| self.meters.parked.set(parked));
        self.delayed().inspect(|&delayed| self.meters.delayed.set(delayed));
    }

    /// A count that nobody keeps up to date must not keep an alert on.
    pub(crate) fn hide(&self) {
        self.meters.parked.set(0);
        self.meters.delayed.set(0);
    }
}
