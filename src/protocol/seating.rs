//! How replicas share partitions with no coordinator.
//!
//! Each replica holds a numbered seat, sees which others are taken, and subscribes to the partitions
//! that a fixed table then gives it. The broker lets a new consumer start only when the former one
//! has left. So seats decide only the balance, and never the order. The table is a stored format.
//!
//! Consumer priorities could make the broker do the moving. But on RabbitMQ 4.3, a consumer that dies
//! while it is outranked stays in the queue, and later takes its messages for good.

use std::{collections::BTreeSet, time::Duration};

/// A roll call goes this far past the highest seat that is known not to be vacant.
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

    /// For each partition, whether it is this replica's.
    pub(crate) fn share(&self, seating: &Seating) -> impl Iterator<Item = bool> {
        let (place, replicas) = (seating.place(), seating.taken.len());
        let owner = move |seats: &Vec<usize>| seats.iter().copied().rfind(|&seat| seat < replicas);
        self.0.iter().map(move |seats| place.is_some() && owner(seats) == place)
    }
}

/// A replica's seat, and those that it last found taken.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Seating {
    pub(crate) seat: usize,
    /// With its own, if it has one.
    pub(crate) taken: BTreeSet<usize>,
    /// Those that nobody has and nobody can take, since their node is down.
    pub(crate) unreachable: BTreeSet<usize>,
}

impl Seating {
    /// How many seats, from 0, a roll call asks about. If that grows, it asks again at once.
    pub(crate) fn roll(&self) -> usize {
        let last = self.taken.last().max(self.unreachable.last());
        last.map_or(self.seat, |&last| last.max(self.seat)) + 1 + LOOKAHEAD
    }

    pub(crate) fn next_roll_call(&self) -> Duration {
        ROLL_CALL * (1 + self.taken.len() / SEATS_PER_SECOND) as u32
    }

    /// The seats to try, for a replica that has none. Its former one comes first, so that nothing
    /// moves after an outage.
    pub(crate) fn vacancies(&self) -> impl Iterator<Item = usize> {
        let others = (0..).filter(|&seat| seat != self.seat);
        [self.seat].into_iter().chain(others).filter(|&seat| self.is_vacant(seat))
    }

    fn is_vacant(&self, seat: usize) -> bool {
        !self.taken.contains(&seat) && !self.unreachable.contains(&seat)
    }

    /// The seat whose share it has. N replicas have those of the first N seats, so the ones beyond
    /// stand in for the gaps, each for a different one.
    fn place(&self) -> Option<usize> {
        let replicas = self.taken.len();
        let gaps = (0..replicas).filter(|seat| !self.taken.contains(seat));
        let mut stand_ins = self.taken.range(replicas..).zip(gaps);
        let gap = stand_ins.find_map(|(&seat, gap)| (seat == self.seat).then_some(gap));
        gap.or(self.is_seated().then_some(self.seat))
    }

    /// The seat to move to, so that a newcomer does not take its share. If that is unreachable, it
    /// closes up on those below, so that a newcomer's roll call finds it.
    pub(crate) fn better_seat(&self) -> Option<usize> {
        let below = (self.taken.len()..self.seat).rev().take_while(|it| !self.taken.contains(it));
        let place = self.place()?;
        if self.is_vacant(place) {
            Some(place)
        } else {
            below.filter(|&seat| self.is_vacant(seat)).last()
        }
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

    fn seating(seat: usize, taken: &BTreeSet<usize>) -> Seating {
        Seating { seat, taken: taken.clone(), ..Seating::default() }
    }

    fn owners(claims: &Claims, taken: &BTreeSet<usize>) -> Vec<usize> {
        let mut owners = vec![None; claims.0.len()];
        for &seat in taken {
            for (owner, assigned) in owners.iter_mut().zip(claims.share(&seating(seat, taken))) {
                assert!(!assigned || owner.replace(seat).is_none());
            }
        }
        owners.into_iter().map(Option::unwrap).collect()
    }

    #[test]
    fn the_table_is_the_documented_one() {
        let table: [_; 7] =
            std::array::from_fn(|last| owners(&Claims::new(6), &(0..=last).collect()));
        let expected = [
            [0, 0, 0, 0, 0, 0],
            [0, 0, 0, 1, 1, 1],
            [0, 0, 2, 2, 1, 1],
            [0, 3, 2, 2, 1, 1],
            [0, 3, 2, 2, 4, 1],
            [0, 3, 2, 5, 4, 1],
            [0, 3, 2, 5, 4, 1],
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
        fn the_moves_end_where_a_newcomers_roll_call_finds_everyone(
            taken in btree_set(0..40_usize, 1..8),
            down in btree_set(0..30_usize, 0..20),
        ) {
            let unreachable = &down - &taken;
            let mut all = Seating { seat: 0, taken, unreachable };
            while let Some((from, to)) = all.taken.iter().find_map(|&seat| {
                Some((seat, Seating { seat, ..all.clone() }.better_seat()?))
            }) {
                prop_assert!(to < from && all.taken.remove(&from) && all.taken.insert(to));
            }
            let (mut seen, mut asked) = (Seating::default(), 0);
            while asked < seen.roll() {
                asked = seen.roll();
                seen.taken.extend(all.taken.range(..asked));
                seen.unreachable.extend(all.unreachable.range(..asked));
            }
            prop_assert_eq!(seen.taken, all.taken);
        }

        #[test]
        fn one_round_of_moves_fills_every_gap_and_changes_no_share(
            taken in btree_set(0..30_usize, 1..20),
        ) {
            let next = |&seat: &usize| seating(seat, &taken).better_seat().unwrap_or(seat);
            let (moved, claims) = (taken.iter().map(next).collect(), Claims::new(24));
            prop_assert!(owners(&claims, &taken).iter().map(next).eq(owners(&claims, &moved)));
            prop_assert!(moved.into_iter().eq(0..taken.len()));
            prop_assert!(taken.range(..taken.len()).all(|seat| next(seat) == *seat));
        }
    }
}
