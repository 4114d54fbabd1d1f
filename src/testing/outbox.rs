//! What an outbox holds, for a test that runs no relay.

use std::time::Duration;

use super::Sent;
use crate::{
    Error,
    outbox::{Outbox, OutboxDatabase, Unsent},
};

/// What has been committed to `outbox`, and stays there: first what is ready, in order, and then what
/// is scheduled, the earliest first. It needs the database, but no broker and no relay.
///
/// # Errors
/// If the database fails.
pub async fn pending<DB: OutboxDatabase>(outbox: &Outbox<DB>) -> Result<Vec<Sent>, Error> {
    Ok(outbox.unsent(None).await?.into_iter().map(sent).collect())
}

/// Takes out of `outbox` what a relay would send `within` this time, in the order of [`pending`].
/// [`Duration::ZERO`] takes what is due now, and a longer time makes a timeout happen.
///
/// # Errors
/// If the database fails.
pub async fn take_due<DB: OutboxDatabase>(
    outbox: &Outbox<DB>,
    within: Duration,
) -> Result<Vec<Sent>, Error> {
    let due = outbox.unsent(Some(within)).await?;
    outbox.remove(&due).await?;
    Ok(due.into_iter().map(sent).collect())
}

fn sent(Unsent { destination, message, wait, .. }: Unsent) -> Sent {
    let seconds = |wait: Duration| Duration::from_secs(wait.as_millis().div_ceil(1000) as u64);
    Sent { destination, message, wait: wait.map(seconds) }
}
