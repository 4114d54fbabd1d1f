//! One attempt at a delivery, from `BEGIN` to `COMMIT`.

use bytes::Bytes;
use sha2::{Digest, Sha256};
use sqlx::{Connection, Transaction};

use super::{Inbox, InboxDatabase, InboxFn, database::UPDATE};
use crate::{
    Delivery, Failure, FromDelivery,
    idempotency::{ClaimOutcome, expiry_millis, record, still_running},
};

/// PostgreSQL cannot index much more than 2,700 bytes, so a longer key than this is stored as a
/// digest.
const MAX_KEY: usize = 1024;

/// A key as the table holds it.
struct RowKey {
    bytes: Bytes,
    lock: i64,
}

impl RowKey {
    fn new(key: Bytes) -> Self {
        let digest: [u8; 32] = Sha256::digest(&key).into();
        let lock = i64::from_be_bytes(std::array::from_fn(|index| digest[index]));
        // Every other key begins with a digit.
        let bytes =
            if key.len() > MAX_KEY { [&b"sha256:"[..], &digest].concat().into() } else { key };
        Self { bytes, lock }
    }
}

/// How a transaction ended. The error of the `sqlx::Result` round it leaves the connection in
/// doubt.
type Handled = Result<(), Failure>;

impl<DB: InboxDatabase> Inbox<DB> {
    pub(super) async fn call<Args: FromDelivery<S>, S: Sync>(
        &self,
        function: &impl InboxFn<DB, Args>,
        delivery: &Delivery,
        state: &S,
    ) -> Result<(), Failure> {
        let key = self.keys.of(delivery)?.map(RowKey::new);
        let mut session = delivery.excused(self.session()).await.map_err(outage)?;
        let begin = self.limited(self.begin(&mut session.connection, key.as_ref()));
        let (mut transaction, found) = delivery.excused(begin).await.map_err(outage)?;
        let (result, is_first) = match found {
            ClaimOutcome::Running => (Err(still_running()), false),
            ClaimOutcome::Finished(record) => (record::replay(&record, delivery), false),
            ClaimOutcome::Acquired => {
                let call = async {
                    let call =
                        function.call(&mut transaction, Args::from_delivery(delivery, state)?);
                    call.await?.into_iter().for_each(|reply| delivery.reply(reply));
                    Ok(())
                };
                (Failure::catching(call).await.map_err(blame::<DB>), true)
            }
        };
        let end = async {
            match result {
                Ok(()) if is_first => commit(transaction, key.as_ref(), delivery).await,
                // If this fails the connection is gone, which is also why the listener failed.
                _ => transaction.rollback().await.map(|()| result),
            }
        };
        // After a commit whose outcome is unknown, the next attempt finds the key or runs again.
        let ending = delivery.excused(self.limited(end)).await.map_err(outage)?;
        session.end();
        ending
    }

    async fn begin<'c>(
        &self,
        connection: &'c mut DB::Connection,
        key: Option<&RowKey>,
    ) -> sqlx::Result<(Transaction<'c, DB>, ClaimOutcome)> {
        let mut transaction =
            connection.begin_with(sqlx::SqlStr::from_static(DB::DIALECT.begin)).await?;
        let Some(key) = key else { return Ok((transaction, ClaimOutcome::Acquired)) };
        let (bytes, numbers) =
            ([&key.bytes[..], record::NO_REPLY], [expiry_millis(self.retention), key.lock]);
        let found =
            match DB::execute(&mut transaction, DB::DIALECT.insert, &bytes, &numbers).await? {
                0 => (DB::find(&mut transaction, &key.bytes).await?)
                    .map_or(ClaimOutcome::Running, |record| ClaimOutcome::Finished(record.into())),
                _ => ClaimOutcome::Acquired,
            };
        Ok((transaction, found))
    }
}

async fn commit<DB: InboxDatabase>(
    mut transaction: Transaction<'_, DB>,
    key: Option<&RowKey>,
    delivery: &Delivery,
) -> sqlx::Result<Handled> {
    // This runs even with no reply to store. Once a listener has ignored an error, PostgreSQL
    // answers `COMMIT` by rolling back, and reports no error.
    let intact = match key {
        Some(key) => {
            let bytes = [&key.bytes[..], &record::capture(delivery)];
            DB::execute(&mut transaction, UPDATE, &bytes, &[]).await.map(|rows| rows == 1)
        }
        None => DB::script(&mut transaction, "SELECT 1").await.map(|()| true),
    };
    let refusal = match intact {
        Ok(true) => match transaction.commit().await {
            Ok(()) => return Ok(Ok(())),
            Err(error) => error,
        },
        Ok(false) => {
            transaction.rollback().await?;
            return Ok(Err(Failure::retry("the listener succeeded, but its transaction is gone")));
        }
        Err(error) => transaction.rollback().await.map(|()| error)?,
    };
    // A refusal such as that of a deferred constraint is the message's own failure.
    if refusal.as_database_error().is_none() || is_transient::<DB>(&refusal) {
        return Err(refusal);
    }
    Ok(Err(Failure::retry(format!("the listener's transaction cannot commit: {refusal}"))))
}

/// A listener's `?` makes a retry of any error, but the database's condition must not use those up.
fn blame<DB: InboxDatabase>(failure: Failure) -> Failure {
    let error: &(dyn std::error::Error + 'static) = failure.error();
    let transient = std::iter::successors(Some(error), |error| error.source())
        .take(16)
        .filter_map(|error| error.downcast_ref())
        .any(is_transient::<DB>);
    if transient && failure.is_retryable() { outage(failure) } else { failure }
}

fn is_transient<DB: InboxDatabase>(error: &sqlx::Error) -> bool {
    let code = error.as_database_error().and_then(|error| error.code());
    code.is_some_and(|code| (DB::DIALECT.is_transient)(&code))
}

pub(super) fn outage(error: impl std::fmt::Display) -> Failure {
    Failure::unavailable(format!("the inbox's database failed: {error}"))
}
