//! Where each delivery of one transaction stands, and what the transaction's end means for it.

use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::{
    Delivery, Failure,
    idempotency::{key::Keys, record, still_running},
};

/// PostgreSQL cannot index much more than 2,700 bytes, so a longer key than this is stored as a
/// digest.
const MAX_KEY: usize = 1024;

/// A key as the table holds it.
#[derive(PartialEq)]
pub(super) struct RowKey {
    pub(super) lock: i64,
    pub(super) bytes: Bytes,
}

impl RowKey {
    fn new(key: Bytes) -> Self {
        let digest: [u8; 32] = Sha256::digest(&key).into();
        let lock = i64::from_be_bytes(std::array::from_fn(|index| digest[index]));
        // Every other key begins with a digit.
        let bytes =
            if key.len() > MAX_KEY { [&b"sha256:"[..], &digest].concat().into() } else { key };
        Self { lock, bytes }
    }
}

pub(super) enum Standing {
    /// Nothing has yet spoken against calling the listener.
    New,
    /// The listener has succeeded, and this record is still to be committed.
    Called(Bytes),
    /// An earlier transaction committed this record.
    Finished(Bytes),
    /// Another transaction holds the key.
    Running,
    /// The entry at this index has the same key.
    CopyOf(usize),
    /// It has no key, or does not decode. It wrote nothing, so the others can commit.
    Invalid(Failure),
}

pub(super) struct Entry<'d> {
    pub(super) delivery: &'d Delivery,
    pub(super) key: Option<RowKey>,
    pub(super) standing: Standing,
}

impl Entry<'_> {
    pub(super) fn is_new(&self) -> bool {
        matches!(self.standing, Standing::New)
    }

    pub(super) fn is_called(&self) -> bool {
        matches!(self.standing, Standing::Called(_))
    }

    /// Whether it succeeds or fails with the transaction.
    pub(super) fn is_at_stake(&self) -> bool {
        self.is_new() || self.is_called()
    }
}

pub(super) fn entries<'d>(keys: &Keys, deliveries: &'d [Delivery]) -> Vec<Entry<'d>> {
    let mut entries: Vec<Entry<'d>> = Vec::with_capacity(deliveries.len());
    for delivery in deliveries {
        let (key, standing) = match keys.of(delivery).map(|key| key.map(RowKey::new)) {
            Ok(None) => (None, Standing::New),
            Ok(key) => {
                let first = entries.iter().position(|earlier| earlier.key == key);
                (key, first.map_or(Standing::New, Standing::CopyOf))
            }
            Err(failure) => (None, Standing::Invalid(failure)),
        };
        entries.push(Entry { delivery, key, standing });
    }
    entries
}

/// One result for each entry, once their transaction has `ended`.
pub(super) fn results(
    entries: &[Entry<'_>],
    ended: Result<(), Failure>,
) -> impl Iterator<Item = Result<(), Failure>> {
    // The call that failed need not be to blame: an earlier one may have ignored an error, which on
    // PostgreSQL fails every later statement. Only a message that was alone is judged.
    let at_stake = entries.iter().filter(|entry| entry.is_at_stake()).count();
    let ended = ended.or_else(|failure| failure.for_each_of(at_stake).pop().unwrap_or(Ok(())));
    entries.iter().map(move |Entry { delivery, standing, .. }| match standing {
        Standing::New | Standing::Called(_) => ended.clone(),
        Standing::Finished(record) => record::replay(record, delivery),
        Standing::Running => Err(still_running()),
        Standing::Invalid(failure) => Err(failure.clone()),
        Standing::CopyOf(first) => match &entries[*first].standing {
            Standing::Finished(record) => record::replay(record, delivery),
            Standing::Called(record) if ended.is_ok() => record::replay(record, delivery),
            _ => Err(still_running()),
        },
    })
}
