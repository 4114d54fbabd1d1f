//! Listeners that take many deliveries in one call.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::future::{join, join_all};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::{Delivery, Failure, FromDelivery, FromRef, MessageListener, State, handler::WithState};

/// Handles deliveries in batches. An [async function](BatchHandler) is the shorter way to write
/// one.
#[async_trait]
pub trait BatchListener: Send + Sync + 'static {
    /// Handles one or more deliveries from one queue, in their order.
    async fn on_batch(&self, deliveries: &[Delivery]) -> BatchOutcome;

    /// See [`MessageListener::ready`].
    async fn ready(&self) -> Result<(), Failure> {
        Ok(())
    }
}

/// How a batch went. A `Result` converts to the outcome of the whole, and a `Vec` of them to one
/// outcome for each item.
#[derive(Debug)]
#[non_exhaustive]
pub enum BatchOutcome {
    /// After a failure or a panic, each item is tried alone, so that only the guilty ones are
    /// parked.
    Whole(Result<(), Failure>),
    /// One outcome for each item, in order. An item that fails is retried alone.
    Each(Vec<Result<(), Failure>>),
}

impl From<()> for BatchOutcome {
    fn from((): ()) -> Self {
        Self::Whole(Ok(()))
    }
}

impl<T: Into<BatchOutcome>, E: Into<Failure>> From<Result<T, E>> for BatchOutcome {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(|error| Self::Whole(Err(error.into())), T::into)
    }
}

impl<E: Into<Failure>> From<Vec<Result<(), E>>> for BatchOutcome {
    fn from(results: Vec<Result<(), E>>) -> Self {
        Self::Each(results.into_iter().map(|result| result.map_err(E::into)).collect())
    }
}

impl BatchOutcome {
    /// Runs user code that handles `items` items, and gives exactly that many results.
    async fn spread(items: usize, call: impl Future<Output = Self>) -> Vec<Result<(), Failure>> {
        let failure = match Failure::catching(async { Ok(call.await) }).await {
            Ok(Self::Whole(Ok(()))) => return vec![Ok(()); items],
            Ok(Self::Each(results)) if results.len() == items => return results,
            Ok(Self::Each(results)) => Failure::retry(format!(
                "the listener gave {} outcomes for {items} items",
                results.len()
            )),
            Ok(Self::Whole(Err(failure))) | Err(failure) => failure,
        };
        failure.for_each_of(items)
    }
}

/// An async function that can be a batch listener. It takes a `Vec` of one
/// [extractor](FromDelivery) or of a tuple of them, after [`State`] if it needs that, and returns a
/// [`BatchOutcome`] or what converts to one. An item that does not decode is parked, and left out
/// of the call.
///
/// ```
/// # use rabbit_listener::{Failure, Json};
/// async fn store(readings: Vec<Json<f64>>) -> Result<(), Failure> {
///     println!("{} readings", readings.len());
///     Ok(())
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a batch handler",
    note = "a batch handler is an `async fn(Vec<T>)` or `async fn(State<{S}>, Vec<T>)`, where `T` is an extractor such as `Json<Order>`",
    note = "`Json` and `State` must be `rabbit_listener`'s; axum's have the same names, and do not work here",
    note = "it must return `()`, `Result<(), Failure>`, or a `Vec` with one such result for each item"
)]
pub trait BatchHandler<Args, S = ()>: Send + Sync + Sized + 'static {
    /// What each delivery is extracted as.
    type Item: FromDelivery<S> + Send;

    /// Makes the call.
    fn call(&self, items: Vec<Self::Item>, state: &S) -> impl Future<Output = BatchOutcome> + Send;

    /// See [`MessageListener::ready`].
    fn ready(&self) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }
}

#[diagnostic::do_not_recommend]
impl<F, Fut, T: FromDelivery<S> + Send, S: Sync> BatchHandler<(T,), S> for F
where
    F: FnOnce(Vec<T>) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output: Into<BatchOutcome>> + Send,
{
    type Item = T;

    async fn call(&self, items: Vec<T>, _: &S) -> BatchOutcome {
        self.clone()(items).await.into()
    }
}

#[diagnostic::do_not_recommend]
impl<F, Fut, T: FromDelivery<S> + Send, S: Sync, Part: FromRef<S>> BatchHandler<(Part, T), S> for F
where
    F: FnOnce(State<Part>, Vec<T>) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output: Into<BatchOutcome>> + Send,
{
    type Item = T;

    async fn call(&self, items: Vec<T>, state: &S) -> BatchOutcome {
        let call = self.clone()(State(Part::from_ref(state)), items);
        call.await.into()
    }
}

pub(crate) fn from_handler<Args: 'static, S: Send + Sync + 'static>(
    handler: impl BatchHandler<Args, S>,
    state: S,
) -> impl BatchListener {
    WithState { handler, state, args: PhantomData }
}

#[async_trait]
impl<H: BatchHandler<Args, S>, Args: 'static, S: Send + Sync + 'static> BatchListener
    for WithState<H, Args, S>
{
    async fn on_batch(&self, deliveries: &[Delivery]) -> BatchOutcome {
        let mut items = Vec::with_capacity(deliveries.len());
        let extract =
            |delivery| H::Item::from_delivery(delivery, &self.state).map(|item| items.push(item));
        let mut results: Vec<_> = deliveries.iter().map(extract).collect();
        if !items.is_empty() {
            let outcomes = BatchOutcome::spread(items.len(), async {
                self.handler.call(items, &self.state).await
            })
            .await;
            results
                .iter_mut()
                .filter(|result| result.is_ok())
                .zip(outcomes)
                .for_each(|(result, outcome)| *result = outcome);
        }
        BatchOutcome::Each(results)
    }

    async fn ready(&self) -> Result<(), Failure> {
        self.handler.ready().await
    }
}

/// A delivery's place in the batch that is being gathered behind the middleware.
pub(super) struct Seat {
    index: usize,
    table: mpsc::UnboundedSender<Seated>,
}

type Seated = (usize, Delivery, oneshot::Sender<Result<(), Failure>>);

/// Stands where a single listener would, at the inner end of the middleware.
#[derive(Clone)]
pub(crate) struct Batcher(pub(crate) Arc<dyn BatchListener>);

/// How long gathered items wait for one that middleware holds back, perhaps until they are done.
const STRAGGLER_WAIT: Duration = Duration::from_millis(250);

impl Batcher {
    pub(crate) async fn call(&self, deliveries: &[Delivery]) -> Vec<Result<(), Failure>> {
        BatchOutcome::spread(deliveries.len(), async { self.0.on_batch(deliveries).await }).await
    }

    /// Runs each delivery through `chain`, which ends in this batcher, and calls the listener with
    /// those that get through.
    pub(crate) async fn call_through(
        &self,
        chain: &dyn MessageListener,
        deliveries: &[Delivery],
    ) -> Vec<Result<(), Failure>> {
        let (table, mut arrivals) = mpsc::unbounded_channel();
        for (index, delivery) in deliveries.iter().enumerate() {
            delivery.call().seat = Some(Seat { index, table: table.clone() });
        }
        drop(table);
        let items = join_all(deliveries.iter().map(|delivery| async move {
            let result = Failure::catching(async { chain.on_message(delivery).await }).await;
            delivery.call().seat = None;
            result
        }));
        let calls = async {
            // The channel closes when every seat has been taken or given up.
            while let Some(first) = arrivals.recv().await {
                let mut seated = vec![first];
                let _ = timeout(STRAGGLER_WAIT, async {
                    while arrivals.recv_many(&mut seated, usize::MAX).await > 0 {}
                })
                .await;
                seated.sort_by_key(|(index, ..)| *index);
                let (batch, waiters): (Vec<_>, Vec<_>) =
                    seated.into_iter().map(|(_, item, waiter)| (item, waiter)).unzip();
                for (waiter, result) in waiters.into_iter().zip(self.call(&batch).await) {
                    let _ = waiter.send(result);
                }
            }
        };
        join(items, calls).await.0
    }
}

#[async_trait]
impl MessageListener for Batcher {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        let seat = delivery.call().seat.take();
        let Some(Seat { index, table }) = seat else {
            // Middleware is calling for a second time.
            return self.call(std::slice::from_ref(delivery)).await.remove(0);
        };
        let (waiter, result) = oneshot::channel();
        let _ = table.send((index, delivery.clone(), waiter));
        drop(table);
        result.await?
    }

    async fn ready(&self) -> Result<(), Failure> {
        self.0.ready().await
    }
}
