//! The rows that this process has written, and that its relay has yet to see.
//!
//! Nothing tells of a commit. `NOTIFY` would, but it takes a server-wide lock, and needs a session.
//! So the relay looks often while a transaction of its own process may be about to commit.

use std::{collections::BTreeMap, sync::Mutex};

use tokio::{sync::Notify, time::Instant};

use super::{shards::Shards, window::RowId};
use crate::util::lock;

/// Rows that were rolled back never come, and make way for later ones.
const MOST: usize = 256;

#[derive(Debug, Default)]
pub(in crate::outbox) struct Expected {
    state: Mutex<State>,
    pub(super) added: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// Those of the relay in this process, if there is one.
    shards: Shards,
    /// By id, each with its key and when it was written.
    rows: BTreeMap<i64, (i64, Instant)>,
}

impl Expected {
    pub(in crate::outbox) fn add(&self, id: i64, key: i64) {
        let mut state = lock(&self.state);
        if state.shards.has(key) {
            state.rows.insert(id, (key, Instant::now()));
            if state.rows.len() > MOST {
                state.rows.pop_first();
            }
            self.added.notify_one();
        }
    }

    pub(super) fn watch(&self, shards: Shards) {
        lock(&self.state).shards = shards;
    }

    /// A row can have got a later id at its commit.
    pub(super) fn seen(&self, rows: impl IntoIterator<Item = RowId>) {
        let expected = &mut lock(&self.state).rows;
        for row in rows {
            if let Some((&id, _)) = expected.range(..=row.id).rfind(|(_, (key, _))| *key == row.key)
            {
                expected.remove(&id);
            }
        }
    }

    /// When the latest of them was written.
    pub(super) fn latest(&self) -> Option<Instant> {
        lock(&self.state).rows.last_key_value().map(|(_, (_, written))| *written)
    }
}
