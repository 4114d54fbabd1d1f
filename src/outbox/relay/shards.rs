//! How relays share the keys with no coordinator. It does no I/O.
//!
//! A key belongs to one of 64 shards. Each relay keeps a row with the shards that it claims, and
//! works on a shard only if no other row claimed it when it looked, after its own claim was written.
//! Of two relays that claim one shard, at least one sees the other.

use std::ops::{BitAnd, BitOr, Sub};

const COUNT: usize = 64;

/// A set of shards, one bit each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Shards(pub(super) i64);

impl Shards {
    pub(super) const NONE: Self = Self(0);

    pub(super) fn of(key: i64) -> Self {
        Self(1 << (key & 63))
    }

    pub(super) fn has(self, key: i64) -> bool {
        self & Self::of(key) != Self::NONE
    }

    pub(super) fn count(self) -> u32 {
        self.0.count_ones()
    }

    /// [`has`](Self::has), in SQL.
    pub(super) fn condition(self) -> String {
        format!("(CAST('{}' AS BIGINT) >> CAST(key & 63 AS INTEGER)) & 1 = 1", self.0)
    }
}

impl BitAnd for Shards {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Shards {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for Shards {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// What a relay makes of the live relays' rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Share {
    /// Its even part.
    due: Shards,
    /// What it has written.
    written: Shards,
    /// What is due to it and free, and so to be claimed.
    pub(super) claimed: Shards,
}

impl Share {
    /// `relays` are sorted by id, and were read after relay `own` had written its row.
    pub(super) fn new(own: i64, relays: &[(i64, Shards)]) -> Self {
        let Some(rank) = relays.iter().position(|(id, _)| *id == own) else {
            return Self::default();
        };
        let due = (rank..COUNT).step_by(relays.len()).map(|shard| Shards::of(shard as i64));
        let due = due.fold(Shards::NONE, Shards::bitor);
        let others = relays.iter().filter(|(id, _)| *id != own).map(|(_, shards)| *shards);
        Self { due, written: relays[rank].1, claimed: others.fold(due, Shards::sub) }
    }

    /// What it may work on.
    pub(super) fn granted(self) -> Shards {
        self.claimed & self.written
    }

    /// Whether no shard is on its way to it or from it.
    pub(super) fn is_settled(self) -> bool {
        self.claimed == self.due && self.written == self.due
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// Writes the relay's row, or else reads all rows.
    fn step(rows: &mut BTreeMap<i64, Shards>, id: i64, (share, reads): &mut (Share, bool)) {
        if std::mem::replace(reads, !*reads) {
            *share = Share::new(id, &rows.clone().into_iter().collect::<Vec<_>>());
        } else {
            rows.insert(id, share.claimed);
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn no_shard_has_two_relays_and_each_ends_with_one(
            steps in vec((0..7_i64, 0..12_u8), 1..200),
        ) {
            let (mut rows, mut relays) = (BTreeMap::new(), BTreeMap::new());
            for (id, choice) in steps {
                if choice == 0 {
                    rows.remove(&id);
                    relays.remove(&id);
                } else {
                    step(&mut rows, id, relays.entry(id).or_default());
                }
                let granted = relays.values().map(|(share, _)| share.granted());
                let all = granted.clone().fold(Shards::NONE, Shards::bitor);
                prop_assert_eq!(granted.map(Shards::count).sum::<u32>(), all.count());
            }
            for _ in 0..10 {
                relays.iter_mut().for_each(|(id, relay)| step(&mut rows, *id, relay));
            }
            let counts: Vec<_> = relays.values().map(|(share, _)| share.granted().count()).collect();
            prop_assert!(relays.values().all(|(share, _)| share.is_settled()));
            prop_assert!(counts.is_empty() || counts.iter().sum::<u32>() == 64);
            prop_assert!(counts.iter().all(|count| count.abs_diff(counts[0]) <= 1));
        }
    }
}
