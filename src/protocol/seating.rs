//! How replicas share partitions with no coordinator.
//!
//! Each replica holds a numbered seat, and subscribes to every partition with a priority from a
//! fixed table. The broker gives a partition to the highest priority, once its former consumer holds
//! nothing. So seats decide only the balance, and never the order. The table is a stored format.

use std::{collections::BTreeSet, time::Duration};

/// A roll call goes this far past the highest seat that is known to be taken.
const LOOKAHEAD: usize = 4;
const ROLL_CALL: Duration = Duration::from_secs(1);
/// Every replica asks about every seat, so with this many more they do so a second more rarely.
const SEATS_PER_SECOND: usize = 32;

/// For each partition, the seats that claim it, in rising order.
#[derive(Debug)]
pub(crate) struct Claims(Vec<Vec<usize>>);

impl Claims {
    /// Seat 0 claims all. Each further seat takes its share, one partition at a time, from the seat
    /// that then has the most: of equals the lowest seat, and of its partitions the one it got last.
    pub(crate) fn new(partitions: usize) -> Self {
        let mut claims = vec![vec![0]; partitions];
        let mut shares = vec![Vec::from_iter(0..partitions)];
        for seat in 1..partitions {
            let mut share = Vec::new();
            for _ in 0..partitions / (seat + 1) {
                let fullest = shares.iter_mut().rev().max_by_key(|share| share.len());
                share.extend(fullest.and_then(Vec::pop));
            }
            share.iter().for_each(|&partition| claims[partition].push(seat));
            shares.push(share);
        }
        Self(claims)
    }

    /// What each partition is to a replica.
    pub(crate) fn roles(&self, seating: &Seating) -> impl Iterator<Item = Role> {
        self.0.iter().map(|seats| Role {
            priority: if seating.is_seated() && seats.contains(&seating.seat) {
                seating.seat as i32 + 1
            } else {
                0
            },
            assigned: seats.iter().rfind(|seat| seating.taken.contains(seat))
                == Some(&seating.seat),
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Role {
    pub(crate) priority: i32,
    /// No replica is known to outrank this one.
    pub(crate) assigned: bool,
}

/// A replica's seat, and those that it last found taken.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Seating {
    pub(crate) seat: usize,
    /// With its own, if it has one.
    pub(crate) taken: BTreeSet<usize>,
}

impl Seating {
    /// How many seats, from 0, a roll call asks about. If that grows, it asks again at once.
    pub(crate) fn roll(&self) -> usize {
        self.taken.last().map_or(self.seat, |&last| last.max(self.seat)) + 1 + LOOKAHEAD
    }

    pub(crate) fn next_roll_call(&self) -> Duration {
        ROLL_CALL * (1 + self.taken.len() / SEATS_PER_SECOND) as u32
    }

    /// The seats to try, for a replica that has none. Its former one comes first, so that nothing
    /// moves after an outage.
    pub(crate) fn vacancies(&self) -> impl Iterator<Item = usize> {
        let others = (0..).filter(|&seat| seat != self.seat);
        [self.seat].into_iter().chain(others).filter(|seat| !self.taken.contains(seat))
    }

    /// The seat to move to. Shares are even when N replicas have the first N seats, so those beyond
    /// fill the gaps, each a different one.
    pub(crate) fn better_seat(&self) -> Option<usize> {
        let replicas = self.taken.len();
        let beyond = self.taken.range(replicas..);
        let gaps = (0..replicas).filter(|seat| !self.taken.contains(seat));
        beyond.zip(gaps).find_map(|(&seat, gap)| (seat == self.seat).then_some(gap))
    }

    pub(crate) fn is_seated(&self) -> bool {
        self.taken.contains(&self.seat)
    }

    pub(crate) fn sit(&mut self, seat: usize) {
        self.seat = seat;
        self.taken.insert(seat);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_set, prelude::*};

    use super::*;

    fn roles(claims: &Claims, seat: usize, taken: &BTreeSet<usize>) -> Vec<Role> {
        claims.roles(&Seating { seat, taken: taken.clone() }).collect()
    }

    /// By the broker's rule.
    fn owners(claims: &Claims, taken: &BTreeSet<usize>) -> Vec<usize> {
        let all: Vec<_> = taken.iter().map(|&seat| (seat, roles(claims, seat, taken))).collect();
        let owner = |partition: usize| {
            let (seat, roles) = all.iter().max_by_key(|(_, it)| it[partition].priority).unwrap();
            let assigned = all.iter().filter(|(_, roles)| roles[partition].assigned).count();
            assert!(roles[partition].assigned && assigned == 1);
            *seat
        };
        (0..claims.0.len()).map(owner).collect()
    }

    #[test]
    fn the_table_is_the_documented_one() {
        let claims = Claims::new(6);
        let row =
            |seat| roles(&claims, seat, &[seat].into()).iter().map(|it| it.priority).collect();
        let table: [Vec<_>; 7] = std::array::from_fn(row);
        let expected = [
            [1, 1, 1, 1, 1, 1],
            [0, 0, 0, 2, 2, 2],
            [0, 0, 3, 3, 0, 0],
            [0, 4, 0, 0, 0, 0],
            [0, 0, 0, 0, 5, 0],
            [0, 0, 0, 6, 0, 0],
            [0, 0, 0, 0, 0, 0],
        ];
        assert_eq!(table, expected);
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn shares_are_even_and_a_join_moves_only_the_newcomers(
            partitions in 1..=130_usize,
            replicas in 1..40_usize,
        ) {
            let claims = Claims::new(partitions);
            let [before, after] = [0, 1].map(|more| owners(&claims, &(0..replicas + more).collect()));
            let share = |seat| after.iter().filter(|&&owner| owner == seat).count();
            let least = partitions / (replicas + 1);
            prop_assert_eq!(share(replicas), least);
            prop_assert!((0..replicas).all(|seat| share(seat).wrapping_sub(least) <= 1));
            prop_assert!(before.iter().zip(&after).all(|(old, new)| old == new || *new == replicas));
        }

        #[test]
        fn one_round_of_moves_fills_every_gap(taken in btree_set(0..30_usize, 1..20)) {
            let next = |&seat| Seating { seat, taken: taken.clone() }.better_seat().unwrap_or(seat);
            let moved: BTreeSet<_> = taken.iter().map(next).collect();
            prop_assert!(moved.into_iter().eq(0..taken.len()));
            prop_assert!(taken.range(..taken.len()).all(|seat| next(seat) == *seat));
        }
    }
}
