//! The deliveries that a worker has not yet looked at.

use std::collections::VecDeque;

/// Expedited deliveries in a row before a normal one gets its turn.
const OVERTAKES: u32 = 4;

#[derive(Debug)]
pub(super) struct Buffer<T> {
    normal: VecDeque<T>,
    expedited: VecDeque<T>,
    overtakes: u32,
}

impl<T> Buffer<T> {
    pub(super) fn new() -> Self {
        Self { normal: VecDeque::new(), expedited: VecDeque::new(), overtakes: 0 }
    }

    pub(super) fn push(&mut self, item: T, expedited: bool) {
        if expedited { self.expedited.push_back(item) } else { self.normal.push_back(item) }
    }

    /// Makes `item` the next one.
    pub(super) fn put_back(&mut self, item: T) {
        self.normal.push_front(item);
        self.overtakes = OVERTAKES;
    }

    pub(super) fn peek(&self) -> Option<&T> {
        if self.expedited_is_next() { self.expedited.front() } else { self.normal.front() }
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        if self.expedited_is_next() {
            self.overtakes += u32::from(!self.normal.is_empty());
            return self.expedited.pop_front();
        }
        self.overtakes = 0;
        self.normal.pop_front()
    }

    fn expedited_is_next(&self) -> bool {
        !self.expedited.is_empty() && (self.normal.is_empty() || self.overtakes < OVERTAKES)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.normal.iter().chain(&self.expedited)
    }

    /// The sort is stable.
    pub(super) fn sort_by_key<K: Ord>(&mut self, key: impl Fn(&T) -> K) {
        for class in [&mut self.normal, &mut self.expedited] {
            class.make_contiguous().sort_by_key(&key);
        }
    }

    /// Removes the items that pass `test`.
    pub(super) fn extract(&mut self, test: impl Fn(&T) -> bool) -> Vec<T> {
        let mut extracted = Vec::new();
        for class in [&mut self.normal, &mut self.expedited] {
            if class.iter().any(&test) {
                let (passed, kept): (VecDeque<_>, _) = class.drain(..).partition(&test);
                extracted.extend(passed);
                *class = kept;
            }
        }
        extracted
    }

    /// The item that has waited longest in its class, a normal one if there is any.
    pub(super) fn oldest(&self) -> Option<&T> {
        self.normal.front().or(self.expedited.front())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn each_class_keeps_its_order_and_normal_ones_do_not_starve(
            classes in vec(any::<bool>(), 0..80),
        ) {
            let mut buffer = Buffer::new();
            classes
                .iter()
                .enumerate()
                .for_each(|(number, &expedited)| buffer.push(number, expedited));
            let order: Vec<_> = std::iter::from_fn(|| buffer.pop()).collect();
            prop_assert_eq!(order.len(), classes.len());
            let of_class = |class| {
                order.iter().filter(|&&number| classes[number] == class).collect::<Vec<_>>()
            };
            prop_assert!(of_class(true).is_sorted() && of_class(false).is_sorted());
            let normal_turns = order
                .iter()
                .enumerate()
                .filter(|(_, number)| !classes[**number])
                .map(|(turn, _)| turn);
            for (nth, turn) in normal_turns.enumerate() {
                prop_assert_eq!(turn, nth + (4 * (nth + 1)).min(of_class(true).len()));
            }
        }
    }
}
