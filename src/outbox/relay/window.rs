//! The rows that a relay has read and not yet written back, and which of them may be sent. It does
//! no I/O.
//!
//! A key has one unconfirmed message at a time. With two, the broker could refuse the first and
//! store the second.

use std::collections::{HashMap, VecDeque, hash_map::Entry};

use super::shards::Shards;

const MOST_ROWS: usize = 3072;
const MOST_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RowId {
    pub(super) id: i64,
    pub(super) key: i64,
    /// It is in the table of held rows.
    pub(super) held: bool,
}

#[derive(Debug)]
pub(super) struct Row {
    pub(super) id: RowId,
    pub(super) attempts: u32,
    pub(super) record: Vec<u8>,
    /// It is not held yet, but an earlier row of its key is.
    pub(super) blocked: bool,
}

#[derive(Debug)]
pub(super) struct Refusal {
    pub(super) row: RowId,
    /// With this one.
    pub(super) attempts: u32,
    pub(super) error: String,
}

/// What the database has yet to be told.
#[derive(Debug, Default)]
pub(super) struct Changes {
    pub(super) sent: Vec<RowId>,
    pub(super) refused: Vec<Refusal>,
    /// Rows behind a refused one.
    pub(super) blocked: Vec<RowId>,
}

impl Changes {
    pub(super) fn len(&self) -> usize {
        self.sent.len() + self.refused.len() + self.blocked.len()
    }
}

enum Lane {
    /// These wait behind the row that is ready or being sent.
    Busy(VecDeque<Row>),
    /// Until that is written, the database does not know that the key's rows are blocked.
    Refused,
}

#[derive(Default)]
pub(super) struct Window {
    lanes: HashMap<i64, Lane>,
    ready: VecDeque<Row>,
    /// By id, each with its key and the size of what is in memory.
    known: HashMap<i64, (RowId, usize)>,
    bytes: usize,
    held: usize,
    changes: Changes,
}

impl Window {
    pub(super) fn has_room(&self) -> bool {
        self.known.len() <= MOST_ROWS && self.bytes < MOST_BYTES
    }

    pub(super) fn has_held_rows(&self) -> bool {
        self.held > 0
    }

    /// The shards that no other relay should work on yet.
    pub(super) fn shards(&self) -> Shards {
        self.known.values().fold(Shards::NONE, |all, (row, _)| all | Shards::of(row.key))
    }

    /// A key's rows must come in the order of their ids, and every change that was taken must have
    /// been written before they were read. A row may come again.
    pub(super) fn add(&mut self, row: Row) {
        let Entry::Vacant(unknown) = self.known.entry(row.id.id) else { return };
        unknown.insert((row.id, row.record.len()));
        self.bytes += row.record.len();
        self.held += usize::from(row.id.held);
        match self.lanes.get_mut(&row.id.key) {
            Some(Lane::Refused) => self.changes.blocked.push(row.id),
            _ if row.blocked => self.changes.blocked.push(row.id),
            Some(Lane::Busy(waiting)) => waiting.push_back(row),
            None => {
                self.lanes.insert(row.id.key, Lane::Busy(VecDeque::new()));
                self.ready.push_back(row);
            }
        }
    }

    /// The next row to send. Its answer must follow.
    pub(super) fn next(&mut self) -> Option<Row> {
        self.ready.pop_front()
    }

    pub(super) fn confirmed(&mut self, row: RowId) {
        self.changes.sent.push(row);
        if let Some((_, size)) = self.known.get_mut(&row.id) {
            self.bytes -= std::mem::take(size);
        }
        if let Entry::Occupied(mut lane) = self.lanes.entry(row.key)
            && let Lane::Busy(waiting) = lane.get_mut()
        {
            match waiting.pop_front() {
                Some(next) => self.ready.push_back(next),
                None => drop(lane.remove()),
            }
        }
    }

    pub(super) fn refused(&mut self, refusal: Refusal) {
        if let Some(Lane::Busy(waiting)) = self.lanes.insert(refusal.row.key, Lane::Refused) {
            self.changes.blocked.extend(waiting.iter().map(|row| row.id));
        }
        self.changes.refused.push(refusal);
    }

    pub(super) fn changes(&self) -> &Changes {
        &self.changes
    }

    /// No row may be added until they are [written](Self::written).
    pub(super) fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    pub(super) fn written(&mut self, Changes { sent, refused, blocked }: Changes) {
        for Refusal { row, .. } in refused {
            self.lanes.remove(&row.key);
            self.forget(row);
        }
        sent.into_iter().chain(blocked).for_each(|row| self.forget(row));
    }

    /// Lets go of the other shards' rows, unless they have been sent.
    pub(super) fn keep(&mut self, shards: Shards) {
        let mut lost = Vec::new();
        for (_, lane) in self.lanes.iter_mut().filter(|(key, _)| !shards.has(**key)) {
            if let Lane::Busy(waiting) = lane {
                lost.extend(waiting.drain(..).map(|row| row.id));
            }
        }
        self.ready.retain(|row| {
            if !shards.has(row.id.key) {
                self.lanes.remove(&row.id.key);
                lost.push(row.id);
            }
            shards.has(row.id.key)
        });
        lost.into_iter().for_each(|row| self.forget(row));
    }

    fn forget(&mut self, row: RowId) {
        self.bytes -= self.known.remove(&row.id).map_or(0, |(_, size)| size);
        self.held -= usize::from(row.held);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// The first rows of each key that a query would give.
    fn read(table: &BTreeMap<i64, RowId>, shards: Shards, held: bool, most: usize) -> Vec<Row> {
        let blocked =
            |row: &RowId| !row.held && table.values().any(|it| it.key == row.key && it.held);
        let rows = table.values().filter(|row| row.held == held && shards.has(row.key)).take(most);
        rows.map(|row| Row { id: *row, attempts: 0, record: vec![0; 3], blocked: blocked(row) })
            .collect()
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn each_row_is_confirmed_once_and_in_order_through_refusals_and_lost_shards(
            keys in vec(0..5_i64, 1..60),
            seed: u64,
        ) {
            let rows = (0..).zip(&keys).map(|(id, &key)| (id, RowId { id, key, held: false }));
            let mut table: BTreeMap<_, _> = rows.collect();
            let (mut window, mut random) = (Window::default(), fastrand::Rng::with_seed(seed));
            let (mut sending, mut confirmed) = (Vec::<RowId>::new(), Vec::<RowId>::new());
            let (mut shards, mut writing) = (Shards(-1), None::<Changes>);
            while !table.is_empty() {
                match random.u8(..12) {
                    0 if writing.is_none() => {
                        shards = Shards(random.i64(..) | random.i64(..));
                        window.keep(shards);
                    }
                    1..3 if writing.is_none() => {
                        let held = random.bool() && !window.has_held_rows();
                        let rows = read(&table, shards, held, random.usize(1..30));
                        rows.into_iter().for_each(|row| window.add(row));
                    }
                    3..5 => match writing.take() {
                        None => writing = Some(window.take_changes()),
                        Some(changes) => {
                            changes.sent.iter().for_each(|row| _ = table.remove(&row.id));
                            let refused = changes.refused.iter().map(|it| &it.row);
                            for row in refused.chain(&changes.blocked) {
                                table.insert(row.id, RowId { held: true, ..*row });
                            }
                            window.written(changes);
                        }
                    },
                    5..8 => sending.extend(window.next().map(|row| row.id)),
                    _ if !sending.is_empty() => {
                        let row = sending.swap_remove(random.usize(..sending.len()));
                        prop_assert!(sending.iter().all(|other| other.key != row.key));
                        if random.u8(..5) == 0 {
                            window.refused(Refusal { row, attempts: 1, error: String::new() });
                        } else {
                            confirmed.push(row);
                            window.confirmed(row);
                        }
                    }
                    _ => {}
                }
            }
            prop_assert_eq!(confirmed.len(), keys.len());
            for key in 0..5 {
                let ids = confirmed.iter().filter(|row| row.key == key).map(|row| row.id);
                prop_assert!(ids.is_sorted_by(|earlier, later| earlier < later));
            }
            prop_assert!(window.lanes.is_empty() && window.known.is_empty());
            prop_assert_eq!((window.bytes, window.held), (0, 0));
        }
    }
}
