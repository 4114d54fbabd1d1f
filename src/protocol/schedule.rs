//! Decides which of a worker's deliveries may run next.

use std::{
    collections::{BTreeMap, HashMap, VecDeque, hash_map::Entry},
    hash::{Hash, Hasher},
    sync::Arc,
};

use smallvec::SmallVec;
use tokio::time::Instant;

/// The whole of an ordering key, not a digest: every byte that its `Hash` writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(Arc<[u8]>);

#[derive(Default)]
struct Written(SmallVec<[u8; 64]>);

impl Key {
    pub(crate) fn of(value: impl Hash) -> Self {
        let mut written = Written::default();
        value.hash(&mut written);
        Self(written.0.as_slice().into())
    }
}

impl Hasher for Written {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// A `Hash` implementation only writes.
    fn finish(&self) -> u64 {
        0
    }
}

pub(super) trait Keyed {
    fn key(&self) -> Option<&Key>;
}

/// A delivery owns its key from the moment that it is ready until it is [released](Self::release).
#[derive(Debug)]
pub(super) struct Schedule<T> {
    /// The whole queue is one key: while a delivery waits for its retry, no later one starts.
    serial: bool,
    /// Never called yet, and free to go.
    ready: VecDeque<T>,
    /// Waiting for a retry, with when it is due. They are sorted by that unless `serial`, and then
    /// by arrival.
    retries: BTreeMap<(Option<Instant>, u64), (Instant, T)>,
    /// The places of the retries that were last taken, which they get back if they fail again.
    retrying: VecDeque<u64>,
    retries_added: u64,
    /// The keys that are owned, with the deliveries that wait for each.
    keys: HashMap<Key, VecDeque<T>>,
}

impl<T: Keyed> Schedule<T> {
    pub(super) fn new(serial: bool) -> Self {
        Self {
            serial,
            ready: VecDeque::new(),
            retries: BTreeMap::new(),
            retrying: VecDeque::new(),
            retries_added: 0,
            keys: HashMap::new(),
        }
    }

    /// A pool can grow from one worker, or shrink to it, while retries wait.
    pub(super) fn set_serial(&mut self, serial: bool) {
        if std::mem::replace(&mut self.serial, serial) != serial {
            let resort = |((_, place), (due, it))| (((!serial).then_some(due), place), (due, it));
            self.retries = std::mem::take(&mut self.retries).into_iter().map(resort).collect();
        }
    }

    pub(super) fn is_serial(&self) -> bool {
        self.serial
    }

    /// Deliveries must come in the queue's order.
    pub(super) fn push(&mut self, delivery: T) {
        match delivery.key().map(|key| self.keys.entry(key.clone())) {
            Some(Entry::Occupied(owned)) => return owned.into_mut().push_back(delivery),
            Some(Entry::Vacant(free)) => drop(free.insert(VecDeque::new())),
            None => {}
        }
        self.ready.push_back(delivery);
    }

    pub(super) fn retry_at(&mut self, delivery: T, due: Instant) {
        self.retries_added += 1;
        let place = self.retrying.pop_front().filter(|_| self.serial).unwrap_or(self.retries_added);
        self.retries.insert(((!self.serial).then_some(due), place), (due, delivery));
    }

    /// The delivery is done, so the next one with its key may go.
    pub(super) fn release(&mut self, delivery: &T) {
        let Some(key) = delivery.key() else { return };
        match self.keys.get_mut(key).and_then(VecDeque::pop_front) {
            // It has waited longer than any delivery that is ready.
            Some(next) => self.ready.push_front(next),
            None => drop(self.keys.remove(key)),
        }
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.retries.first_key_value().map(|(_, (due, _))| *due)
    }

    pub(super) fn retries(&self) -> impl Iterator<Item = &T> {
        self.retries.values().map(|(_, delivery)| delivery)
    }

    pub(super) fn take_retries(&mut self, most: usize) -> impl Iterator<Item = T> {
        self.retrying.clear();
        (0..most).map_while(|_| {
            let ((_, place), (_, delivery)) = self.retries.pop_first()?;
            self.retrying.push_back(place);
            Some(delivery)
        })
    }

    /// Whether a retry keeps the deliveries that are ready from starting.
    pub(super) fn is_blocked(&self) -> bool {
        self.serial && !self.retries.is_empty()
    }

    pub(super) fn ready(&self) -> &VecDeque<T> {
        &self.ready
    }

    pub(super) fn take_ready(&mut self, most: usize) -> impl Iterator<Item = T> {
        (0..most).map_while(|_| self.ready.pop_front())
    }

    /// Whether nothing could run, now or after a wait, without some other delivery being released.
    pub(super) fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.retries.is_empty()
    }

    /// Removes every delivery that is here. The keys of those that are out stay owned.
    pub(super) fn drain(&mut self) -> Vec<T> {
        let retries = std::mem::take(&mut self.retries).into_values().map(|(_, delivery)| delivery);
        let mut drained: Vec<_> = retries.chain(self.ready.drain(..)).collect();
        let owners = drained.len();
        drained.extend(self.keys.values_mut().flat_map(|waiting| waiting.drain(..)));
        for key in drained[..owners].iter().filter_map(T::key) {
            self.keys.remove(key);
        }
        self.retrying.clear();
        drained
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[derive(Debug)]
    struct Numbered {
        number: usize,
        key: Key,
        channel: u32,
    }

    impl Keyed for Numbered {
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
            let (mut running, mut done) = (Vec::<Numbered>::new(), vec![false; keys.len()]);
            let (mut next, mut channel) = (0, 0);
            while done.contains(&false) || !running.is_empty() {
                let mut started = None;
                match random.u8(..40) {
                    0 => {
                        schedule.drain();
                        (next, channel) = (0, channel + 1);
                    }
                    1..15 if next < keys.len() => {
                        if !done[next] {
                            schedule.push(Numbered { number: next, key: Key::of(keys[next]), channel });
                        }
                        next += 1;
                    }
                    15..23 => started = schedule.take_ready(1).next(),
                    23..28 => started = schedule.take_retries(1).next(),
                    _ if !running.is_empty() => {
                        let delivery = running.swap_remove(random.usize(..running.len()));
                        if delivery.channel == channel && random.u8(..4) == 0 {
                            schedule.retry_at(delivery, Instant::now());
                        } else {
                            done[delivery.number] |= delivery.channel == channel;
                            schedule.release(&delivery);
                        }
                    }
                    _ => {}
                }
                if let Some(delivery) = started {
                    prop_assert!(running.iter().all(|other| other.key != delivery.key));
                    prop_assert!(
                        (0..delivery.number)
                            .all(|earlier| done[earlier] || keys[earlier] != keys[delivery.number])
                    );
                    running.push(delivery);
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
            schedule.retry_at(Numbered { number, key: Key::of(0), channel: 0 }, now)
        });
        let first = schedule.take_retries(1).next().unwrap();
        schedule.retry_at(first, later);
        assert_eq!(schedule.next_retry(), Some(later));
        let order: Vec<_> = std::iter::from_fn(|| schedule.take_retries(1).next())
            .map(|delivery| delivery.number)
            .collect();
        assert_eq!(order, [0, 1, 2]);
    }

    #[test]
    fn keys_are_compared_whole() {
        assert_ne!(Key::of(("ab", "c")), Key::of(("a", "bc")));
        assert_eq!(Key::of("key"), Key::of("key".to_owned()));
    }
}
