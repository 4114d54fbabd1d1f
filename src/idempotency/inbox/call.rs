//! One attempt at a delivery, from `BEGIN` to `COMMIT`.

use std::time::Duration;

use bytes::Bytes;
use sha2::{Digest, Sha256};
use sqlx::Transaction;
use tokio::time::Instant;

use super::{
    Inbox, InboxDatabase, InboxFn,
    database::{FIND, UPDATE, dialect},
};
use crate::{
    Delivery, Failure, FromDelivery,
    idempotency::{ClaimOutcome, expiry_millis, record, still_running},
    message::millis,
    sql::{self, limited},
};

/// PostgreSQL cannot index much more than 2,700 bytes, so a longer key than this is stored as a
/// digest.
const MAX_KEY: usize = 1024;

/// A database that takes longer to say what its limits are is having an outage.
const INQUIRY_TIMEOUT: Duration = Duration::from_millis(500);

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
        self.outage.check()?;
        let mut session = self.step(delivery, self.sessions.write(self.timeout)).await?;
        let began = Instant::now();
        let begin = limited(self.timeout, self.begin(&mut session.connection, key.as_ref()));
        let (mut transaction, found) = self.step(delivery, begin).await?;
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
                (Failure::catching(call).await.map_err(Failure::excusing_outage), true)
            }
        };
        let took = began.elapsed();
        let timed_out = result.as_ref().err().filter(|it| sql::is_session_timeout(it.error()));
        if let Some(failure) = timed_out {
            return Err(too_long(took, failure));
        }
        let end = async {
            match result {
                Ok(()) if is_first => commit(transaction, key.as_ref(), delivery).await,
                // If this fails the connection is gone, which is also why the listener failed.
                _ => transaction.rollback().await.map(|()| result),
            }
        };
        // After a commit whose outcome is unknown, the next attempt finds the key or runs again.
        match self.step(delivery, limited(self.timeout, end)).await {
            Ok(handled) => {
                session.end();
                handled
            }
            Err(failure) => {
                drop(session);
                let ours = sql::is_session_timeout(failure.error())
                    || delivery.excused(self.outlasts_sessions(took)).await;
                Err(if ours { too_long(took, &failure) } else { failure })
            }
        }
    }

    /// One of the inbox's own steps, whose failure is no fault of the message.
    async fn step<T>(
        &self,
        delivery: &Delivery,
        step: impl Future<Output = sqlx::Result<T>>,
    ) -> Result<T, Failure> {
        delivery.excused(self.outage.watch(async { step.await.map_err(outage) })).await
    }

    /// Whether the database is up, and ends sessions that take as long as this one did. It says why
    /// only once, and the listener or a proxy may have swallowed that.
    async fn outlasts_sessions(&self, took: Duration) -> bool {
        let Some(question) = dialect::<DB>().outlasted else { return false };
        let inquiry = limited(INQUIRY_TIMEOUT, async {
            let mut session = self.sessions.write(INQUIRY_TIMEOUT).await?;
            let rows = DB::execute(&mut session.connection, question, &[], &[millis(took)]).await?;
            session.end();
            Ok(rows > 0)
        });
        Box::pin(inquiry).await.unwrap_or(false)
    }

    async fn begin<'c>(
        &self,
        connection: &'c mut DB::Connection,
        key: Option<&RowKey>,
    ) -> sqlx::Result<(Transaction<'c, DB>, ClaimOutcome)> {
        let mut transaction = sql::begin::<DB>(connection).await?;
        let Some(key) = key else { return Ok((transaction, ClaimOutcome::Acquired)) };
        let (bytes, numbers) =
            ([&key.bytes[..], record::NO_REPLY], [expiry_millis(self.retention), key.lock]);
        let found =
            match DB::execute(&mut transaction, dialect::<DB>().insert, &bytes, &numbers).await? {
                0 => match DB::fetch(&mut transaction, FIND, &[&key.bytes], &[]).await?.pop() {
                    Some(row) => ClaimOutcome::Finished(DB::bytes(&row, 0)?.into()),
                    None => ClaimOutcome::Running,
                },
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
        None => DB::script(&mut transaction, "SELECT 1").await.map(|_| true),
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
        Err(error) if sql::is_session_timeout(&error) => return Err(error),
        Err(error) => transaction.rollback().await.map(|()| error)?,
    };
    // A refusal such as that of a deferred constraint is the message's own failure.
    if refusal.as_database_error().is_none()
        || sql::is_passing(&refusal)
        || sql::is_session_timeout(&refusal)
    {
        return Err(refusal);
    }
    Ok(Err(anyhow::Error::new(refusal).context("the listener's transaction cannot commit").into()))
}

/// It looks like an outage, but waiting would not help: the next call would take as long.
fn too_long(took: Duration, failure: &Failure) -> Failure {
    Failure::retry(format!(
        "the call took {took:.1?}, and PostgreSQL ended its session; raise \
         `idle_in_transaction_session_timeout` or `transaction_timeout` above the longest call: \
         {failure}"
    ))
}

pub(super) fn outage(error: sqlx::Error) -> Failure {
    Failure::unavailable(anyhow::Error::new(error).context("the inbox's database failed"))
}
