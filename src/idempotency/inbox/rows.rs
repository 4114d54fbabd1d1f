//! Writes a transaction's keys and records to the table.

use std::{collections::HashSet, time::Duration};

use super::{
    InboxDatabase,
    database::{DELETE, FIND, UPDATE, dialect},
    entries::{Entry, RowKey, Standing},
};
use crate::idempotency::{expiry_millis, record::NO_REPLY};

/// Inserts the keys of the new entries, and marks those that turn out to be finished or running. It
/// waits for no other transaction, so batches that overlap cannot deadlock here.
pub(super) async fn claim<DB: InboxDatabase>(
    transaction: &mut DB::Connection,
    entries: &mut [Entry<'_>],
    retention: Duration,
) -> sqlx::Result<()> {
    let new = entries.iter().filter(|entry| entry.is_new());
    let keys: Vec<_> = new.filter_map(|entry| entry.key.as_ref()).collect();
    let taken = insert::<DB>(transaction, &keys, expiry_millis(retention)).await?;
    for entry in entries.iter_mut().filter(|entry| entry.is_new()) {
        if let Some(key) = entry.key.as_ref().filter(|key| taken.contains(&key.bytes)) {
            entry.standing = match DB::fetch(transaction, FIND, &[&key.bytes], &[]).await?.pop() {
                Some(row) => Standing::Finished(DB::bytes(&row, 0)?.into()),
                None => Standing::Running,
            };
        }
    }
    Ok(())
}

/// Returns the keys that were taken already.
async fn insert<DB: InboxDatabase>(
    transaction: &mut DB::Connection,
    keys: &[&RowKey],
    retention: i64,
) -> sqlx::Result<HashSet<bytes::Bytes>> {
    let all = keys.iter().map(|key| key.bytes.clone());
    match keys {
        [] => Ok(HashSet::new()),
        // One key is spared the unpacking.
        [key] => {
            let (bytes, numbers) = ([&key.bytes[..], NO_REPLY], [retention, key.lock]);
            let rows = DB::execute(transaction, dialect::<DB>().insert, &bytes, &numbers).await?;
            Ok(all.filter(|_| rows == 0).collect())
        }
        _ => {
            let (mut joined, mut places) = (Vec::new(), Vec::with_capacity(keys.len()));
            for key in keys {
                places.push(format!("[{},{},{}]", joined.len() + 1, key.bytes.len(), key.lock));
                joined.extend_from_slice(&key.bytes);
            }
            let places = format!("[{}]", places.join(","));
            let (sql, bytes) =
                (dialect::<DB>().insert_many, [&*joined, NO_REPLY, places.as_bytes()]);
            let mut taken: HashSet<_> = all.collect();
            for row in DB::fetch(transaction, sql, &bytes, &[retention]).await? {
                taken.remove(&*DB::bytes(&row, 0)?);
            }
            Ok(taken)
        }
    }
}

/// Stores the replies, and frees the keys of what did not decode. Returns whether the transaction
/// is still the one that claimed them.
pub(super) async fn finish<DB: InboxDatabase>(
    transaction: &mut DB::Connection,
    entries: &[Entry<'_>],
) -> sqlx::Result<bool> {
    // One statement runs even with nothing to store. Once a listener has ignored an error,
    // PostgreSQL answers `COMMIT` by rolling back, and reports no error.
    let mut checked = false;
    for Entry { key, standing, .. } in entries {
        let Some(RowKey { bytes: key, .. }) = key else { continue };
        let rows = match standing {
            Standing::Called(record) if !checked || record != NO_REPLY => {
                DB::execute(transaction, UPDATE, &[key, record], &[]).await?
            }
            Standing::Invalid(_) => DB::execute(transaction, DELETE, &[key], &[]).await?,
            _ => continue,
        };
        if rows != 1 {
            return Ok(false);
        }
        checked = true;
    }
    if !checked {
        DB::script(transaction, "SELECT 1").await?;
    }
    Ok(true)
}
