//! One attempt at a delivery or a batch, from `BEGIN` to `COMMIT`.

use std::time::Duration;

use bytes::Bytes;
use sqlx::Transaction;
use tokio::time::Instant;

use super::{
    Inbox, InboxDatabase, InboxFn,
    database::dialect,
    entries::{Entry, Standing, entries, results},
    rows,
};
use crate::{
    Delivery, Failure, FromDelivery,
    idempotency::record,
    message::millis,
    sql::{self, limited},
};

/// A database that takes longer to say what its limits are is having an outage.
const INQUIRY_TIMEOUT: Duration = Duration::from_millis(500);

/// How a transaction ended. The error of the `sqlx::Result` round it leaves the connection in
/// doubt.
type Handled = Result<(), Failure>;

impl<DB: InboxDatabase> Inbox<DB> {
    /// Gives one result for each delivery.
    pub(super) async fn call<Args: FromDelivery<S>, S: Sync>(
        &self,
        function: &impl InboxFn<DB, Args>,
        deliveries: &[Delivery],
        state: &S,
    ) -> Vec<Result<(), Failure>> {
        let mut all = Vec::with_capacity(deliveries.len());
        for part in deliveries.chunks(dialect::<DB>().most_messages) {
            let mut entries = entries(&self.keys, part);
            let ended = self.transact(function, &mut entries, state).await;
            all.extend(results(&entries, ended));
        }
        all
    }

    async fn transact<Args: FromDelivery<S>, S: Sync>(
        &self,
        function: &impl InboxFn<DB, Args>,
        entries: &mut [Entry<'_>],
        state: &S,
    ) -> Handled {
        // A batch that times out is excused if any of its deliveries is.
        let Some(&Entry { delivery, .. }) = entries.iter().find(|entry| entry.is_new()) else {
            return Ok(());
        };
        self.outage.check()?;
        let mut session = self.step(delivery, self.sessions.write(self.timeout)).await?;
        let began = Instant::now();
        let begin = limited(self.timeout, self.begin(&mut session.connection, entries));
        let mut transaction = self.step(delivery, begin).await?;
        let calls = self.call_each(function, &mut transaction, entries, state);
        let result = Failure::catching(calls).await.map_err(Failure::excusing_outage);
        let took = began.elapsed();
        let timed_out = result.as_ref().err().filter(|it| sql::is_session_timeout(it.error()));
        if let Some(failure) = timed_out {
            return Err(too_long(took, failure));
        }
        let end = async {
            match result {
                Ok(()) if entries.iter().any(Entry::is_called) => {
                    commit(transaction, entries).await
                }
                // If this fails the connection is gone, which is also why the listener failed.
                _ => transaction.rollback().await.map(|()| result),
            }
        };
        // After a commit whose outcome is unknown, the next attempt finds the key or runs again.
        match self.step(delivery, limited(self.timeout, end)).await {
            Ok(handled) => {
                session.end();
                handled.map_err(|failure| without_waiting_for_a_conflict(failure, entries))
            }
            Err(failure) => {
                drop(session);
                let ours = sql::is_session_timeout(failure.error())
                    || delivery.excused(self.outlasts_sessions(took)).await;
                Err(if ours { too_long(took, &failure) } else { failure })
            }
        }
    }

    /// Calls the function for each new entry, until one fails.
    async fn call_each<Args: FromDelivery<S>, S: Sync>(
        &self,
        function: &impl InboxFn<DB, Args>,
        transaction: &mut DB::Connection,
        entries: &mut [Entry<'_>],
        state: &S,
    ) -> Handled {
        let mut check = None;
        for Entry { delivery, key, standing } in entries.iter_mut().filter(|entry| entry.is_new()) {
            if let Some(check) = check {
                let check = limited(self.timeout, DB::execute(transaction, check, &[], &[]));
                delivery.excused(check).await.map_err(|error| {
                    anyhow::Error::new(error).context("the batch's transaction is gone")
                })?;
            }
            let call = match Args::from_delivery(delivery, state) {
                Ok(arguments) => function.call(transaction, arguments),
                Err(failure) => {
                    *standing = Standing::Invalid(failure.excusing_outage());
                    continue;
                }
            };
            call.await?.into_iter().for_each(|reply| delivery.reply(reply));
            let record = if key.is_some() { record::capture(delivery) } else { Bytes::new() };
            *standing = Standing::Called(record);
            check = dialect::<DB>().guard.as_ref().map(|guard| guard.check);
        }
        Ok(())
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
        entries: &mut [Entry<'_>],
    ) -> sqlx::Result<Transaction<'c, DB>> {
        let mut transaction = sql::begin::<DB>(connection).await?;
        rows::claim::<DB>(&mut transaction, entries, self.retention).await?;
        if let Some(guard) = dialect::<DB>().guard.as_ref().filter(|_| are_several(entries)) {
            DB::execute(&mut transaction, guard.set, &[], &[]).await?;
        }
        Ok(transaction)
    }
}

fn are_several(entries: &[Entry<'_>]) -> bool {
    entries.iter().filter(|entry| entry.is_at_stake()).count() > 1
}

/// Batches that lock the same rows in different orders deadlock where their messages alone would
/// not. The database has answered the rollback, so they are called singly at once.
fn without_waiting_for_a_conflict(failure: Failure, entries: &[Entry<'_>]) -> Failure {
    let conflict = are_several(entries) && sql::is_passing(failure.error());
    if conflict { Failure::retry(failure.into_error()) } else { failure }
}

async fn commit<DB: InboxDatabase>(
    mut transaction: Transaction<'_, DB>,
    entries: &[Entry<'_>],
) -> sqlx::Result<Handled> {
    let refusal = match rows::finish::<DB>(&mut transaction, entries).await {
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
