//! Decides which of a worker's deliveries may run next. It does no I/O.

use std::{
    collections::{BTreeMap, HashMap, VecDeque, hash_map::Entry},
    hash::{Hash, Hasher},
};

use smallvec::SmallVec;
use tokio::time::Instant;

/// The whole of an ordering key, not a digest: every byte that its `Hash` writes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Key(SmallVec<[u8; 16]>);

impl Key {
    pub(crate) fn of(value: impl Hash) -> Self {
        let mut key = Self::default();
        value.hash(&mut key);
        key
    }
}

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// A `Hash` implementation only writes.
    fn finish(&self) -> u64 {
        0
    }
}

pub(crate) trait Keyed {
    fn key(&self) -> Option<&Key>;
}

/// A task owns its key from the moment that it is ready until it is [released](Self::release).
#[derive(Debug)]
pub(crate) struct Schedule<T> {
    /// The whole queue is one key: while a task waits for its retry, no later one starts.
    serial: bool,
    /// Never called yet, and free to go.
    ready: VecDeque<T>,
    /// Waiting for a retry, with when it is due. They are sorted by that unless `serial`, and then
    /// by arrival.
    retries: BTreeMap<(Option<Instant>, u64), (Instant, T)>,
    /// The place of the retry that was last taken, which it gets back if it fails again.
    retrying: Option<u64>,
    retries_added: u64,
    /// The keys that are owned, with the tasks that wait for each.
    keys: HashMap<Key, VecDeque<T>>,
}

impl<T: Keyed> Schedule<T> {
    pub(crate) fn new(serial: bool) -> Self {
        Self {
            serial,
            ready: VecDeque::new(),
            retries: BTreeMap::new(),
            retrying: None,
            retries_added: 0,
            keys: HashMap::new(),
        }
    }

    /// Tasks must come in the queue's order.
    pub(crate) fn push(&mut self, task: T) {
        match task.key().map(|key| self.keys.entry(key.clone())) {
            Some(Entry::Occupied(owned)) => return owned.into_mut().push_back(task),
            Some(Entry::Vacant(free)) => drop(free.insert(VecDeque::new())),
            None => {}
        }
        self.ready.push_back(task);
    }

    pub(crate) fn retry_at(&mut self, task: T, due: Instant) {
        self.retries_added += 1;
        let place = self.retrying.take().filter(|_| self.serial).unwrap_or(self.retries_added);
        self.retries.insert(((!self.serial).then_some(due), place), (due, task));
    }

    /// The task is done, so the next one with its key may go.
    pub(crate) fn release(&mut self, task: &T) {
        let Some(key) = task.key() else { return };
        match self.keys.get_mut(key).and_then(VecDeque::pop_front) {
            // It has waited longer than any task that is ready.
            Some(next) => self.ready.push_front(next),
            None => drop(self.keys.remove(key)),
        }
    }

    pub(crate) fn next_retry(&self) -> Option<Instant> {
        self.retries.first_key_value().map(|(_, (due, _))| *due)
    }

    pub(crate) fn take_retry(&mut self) -> Option<T> {
        let ((_, place), (_, task)) = self.retries.pop_first()?;
        self.retrying = Some(place);
        Some(task)
    }

    /// Whether a retry keeps the tasks that are ready from starting.
    pub(crate) fn is_blocked(&self) -> bool {
        self.serial && !self.retries.is_empty()
    }

    pub(crate) fn ready(&self) -> &VecDeque<T> {
        &self.ready
    }

    pub(crate) fn take_ready(&mut self, most: usize) -> impl Iterator<Item = T> {
        self.ready.drain(..most.min(self.ready.len()))
    }

    /// Whether nothing could run, now or after a wait, without some other task being released.
    pub(crate) fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.retries.is_empty()
    }

    /// Drops every task that is here. The keys of those that are out stay owned.
    pub(crate) fn clear(&mut self) {
        self.keys.values_mut().for_each(VecDeque::clear);
        for task in self
            .ready
            .drain(..)
            .chain(std::mem::take(&mut self.retries).into_values().map(|(_, task)| task))
        {
            task.key().map(|key| self.keys.remove(key));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[derive(Debug)]
    struct Task {
        number: usize,
        key: Key,
        channel: u32,
    }

    impl Keyed for Task {
        fn key(&self) -> Option<&Key> {
            Some(&self.key)
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn keys_keep_their_order_through_retries_and_reconnects(
            keys in vec(0..4_u8, 1..60),
            seed: u64,
        ) {
            let (mut schedule, mut random) = (Schedule::new(false), fastrand::Rng::with_seed(seed));
            let (mut running, mut done) = (Vec::<Task>::new(), vec![false; keys.len()]);
            let (mut next, mut channel) = (0, 0);
            while done.contains(&false) || !running.is_empty() {
                let mut started = None;
                match random.u8(..40) {
                    0 => {
                        schedule.clear();
                        (next, channel) = (0, channel + 1);
                    }
                    1..15 if next < keys.len() => {
                        if !done[next] {
                            schedule.push(Task { number: next, key: Key::of(keys[next]), channel });
                        }
                        next += 1;
                    }
                    15..23 => started = schedule.take_ready(1).next(),
                    23..28 => started = schedule.take_retry(),
                    _ if !running.is_empty() => {
                        let task = running.swap_remove(random.usize(..running.len()));
                        if task.channel == channel && random.u8(..4) == 0 {
                            schedule.retry_at(task, Instant::now());
                        } else {
                            done[task.number] |= task.channel == channel;
                            schedule.release(&task);
                        }
                    }
                    _ => {}
                }
                if let Some(task) = started {
                    prop_assert!(running.iter().all(|other| other.key != task.key));
                    prop_assert!(
                        (0..task.number)
                            .all(|earlier| done[earlier] || keys[earlier] != keys[task.number])
                    );
                    running.push(task);
                }
            }
            prop_assert!(schedule.is_empty() && schedule.keys.is_empty());
        }
    }

    #[test]
    fn in_a_serial_queue_the_items_of_a_failed_batch_are_retried_in_order() {
        let (mut schedule, now) = (Schedule::new(true), Instant::now());
        let later = now + std::time::Duration::from_secs(1);
        (0..3).for_each(|number| {
            schedule.retry_at(Task { number, key: Key::of(0), channel: 0 }, now)
        });
        let first = schedule.take_retry().unwrap();
        schedule.retry_at(first, later);
        assert_eq!(schedule.next_retry(), Some(later));
        let order: Vec<_> =
            std::iter::from_fn(|| schedule.take_retry()).map(|task| task.number).collect();
        assert_eq!(order, [0, 1, 2]);
    }

    #[test]
    fn keys_are_compared_whole() {
        assert_ne!(Key::of(("ab", "c")), Key::of(("a", "bc")));
        assert_eq!(Key::of("key"), Key::of("key".to_owned()));
    }
}
