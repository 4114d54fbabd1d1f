//! Functions that take the inbox's transaction, as handlers.

use std::{fmt, slice};

use futures::future::BoxFuture;

use super::{Inbox, InboxDatabase};
use crate::{
    BatchHandler, BatchOutcome, Delivery, Failure, FromDelivery, Handler, IntoReply, Message,
    listener::for_each_arity,
};

/// An async function that takes `&mut PgConnection` or `&mut SqliteConnection`, then up to eight
/// [extractors](FromDelivery), and returns [its reply](IntoReply).
///
/// The connection is in the transaction that records the message. It commits if the function
/// succeeds, and rolls back if it fails, panics or is aborted. `begin()` on it makes a savepoint.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an inbox handler",
    note = "it must be an `async fn` whose first argument is `&mut PgConnection` or `&mut SqliteConnection`, to match the pool",
    note = "`Json` and `State` must be `rabbit_listener`'s; axum's have the same names, and do not work here",
    note = "its other arguments and its return type are those of any handler, and its future must be `Send`"
)]
pub trait InboxFn<DB: InboxDatabase, Args>: Send + Sync + 'static {
    /// Makes the call, and gives its reply.
    fn call<'c>(
        &self,
        transaction: &'c mut DB::Connection,
        arguments: Args,
    ) -> BoxFuture<'c, Result<Option<Message>, Failure>>;
}

/// Names the future of a function for one lifetime of its borrow, which an `Fn` bound cannot do for
/// all of them, nor `AsyncFn` with `Send`.
pub trait Borrowing<'c, Conn, Args> {
    type Future: Future<Output: IntoReply> + Send + 'c;

    fn start(&self, connection: &'c mut Conn, arguments: Args) -> Self::Future;
}

macro_rules! function {
    ($($T:ident),*) => {
        impl<'c, Conn: 'c, F, Fut, $($T),*> Borrowing<'c, Conn, ($($T,)*)> for F
        where
            F: FnOnce(&'c mut Conn, $($T),*) -> Fut + Clone,
            Fut: Future<Output: IntoReply> + Send + 'c,
        {
            type Future = Fut;

            #[allow(non_snake_case)]
            fn start(&self, connection: &'c mut Conn, ($($T,)*): ($($T,)*)) -> Fut {
                self.clone()(connection, $($T),*)
            }
        }
    };
}
for_each_arity!(function);

#[diagnostic::do_not_recommend]
impl<DB: InboxDatabase, Args, F> InboxFn<DB, Args> for F
where
    F: for<'c> Borrowing<'c, DB::Connection, Args> + Send + Sync + 'static,
{
    fn call<'c>(
        &self,
        transaction: &'c mut DB::Connection,
        arguments: Args,
    ) -> BoxFuture<'c, Result<Option<Message>, Failure>> {
        replying(self.start(transaction, arguments))
    }
}

fn replying<'c>(
    call: impl Future<Output: IntoReply> + Send + 'c,
) -> BoxFuture<'c, Result<Option<Message>, Failure>> {
    Box::pin(async { call.await.into_reply() })
}

/// The handler that [`Inbox::handler`] makes.
pub struct InboxHandler<DB: InboxDatabase, F> {
    pub(super) inbox: Inbox<DB>,
    pub(super) function: F,
}

impl<DB, F, Args, S> Handler<(DB, Args), S> for InboxHandler<DB, F>
where
    DB: InboxDatabase,
    F: InboxFn<DB, Args>,
    Args: FromDelivery<S>,
    S: Sync,
{
    async fn call(&self, delivery: &Delivery, state: &S) -> Result<(), Failure> {
        self.inbox.call(&self.function, slice::from_ref(delivery), state).await.remove(0)
    }

    async fn ready(&self) -> Result<(), Failure> {
        self.inbox.ready().await
    }
}

impl<DB: InboxDatabase, F> fmt::Debug for InboxHandler<DB, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InboxHandler").field(&self.inbox).finish()
    }
}

/// The batch handler that [`Inbox::batch_handler`] makes.
pub struct InboxBatchHandler<DB: InboxDatabase, F> {
    pub(super) inbox: Inbox<DB>,
    pub(super) function: F,
}

impl<DB, F, Args, S> BatchHandler<(DB, Args), S> for InboxBatchHandler<DB, F>
where
    DB: InboxDatabase,
    F: InboxFn<DB, Args>,
    Args: FromDelivery<S>,
    S: Sync,
{
    type Item = Delivery;

    async fn call(&self, deliveries: Vec<Delivery>, state: &S) -> BatchOutcome {
        BatchOutcome::Each(self.inbox.call(&self.function, &deliveries, state).await)
    }

    async fn ready(&self) -> Result<(), Failure> {
        self.inbox.ready().await
    }
}

impl<DB: InboxDatabase, F> fmt::Debug for InboxBatchHandler<DB, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InboxBatchHandler").field(&self.inbox).finish()
    }
}
