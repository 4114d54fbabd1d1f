//! Async functions as listeners.

use std::marker::PhantomData;

use async_trait::async_trait;

use super::{
    Delivery, Failure, FromDelivery, IntoReply, MessageListener, extract::for_each_arity,
    reply::respond,
};

/// An async function or closure that can be a listener. It takes up to eight
/// [extractors](FromDelivery), and what it returns is [its reply](IntoReply).
///
/// ```
/// # use rabbit_listener::{Failure, Headers, Json};
/// # #[derive(serde::Deserialize)] struct Order { id: u64 }
/// async fn ship(Json(order): Json<Order>, headers: Headers) -> Result<(), Failure> {
///     println!("order {} for {:?}", order.id, headers.get_str("tenant"));
///     Ok(())
/// }
/// ```
///
/// A closure is cloned for each call, so share what it captures with an `Arc`.
///
/// `Args` only tells the implementations apart, and `S` is the container's state.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    label = "not a handler",
    note = "a handler is an `async fn` whose future is `Send`; wrap a plain `fn` in `blocking(...)`",
    note = "each argument must be an owned extractor: `Json<T>`, a `TypedMessage`, `String`, `Bytes`, `Headers`, `Message`, `Delivery`, `Publisher`, `AckHandle`, or `State<{S}>`",
    note = "`Json` and `State` must be `rabbit_listener`'s; axum's have the same names, and do not work here",
    note = "`Json<T>` needs `T: Deserialize` as an argument, and `T: Serialize` as a reply",
    note = "a function whose first argument is a transaction goes in `inbox.handler(...)`",
    note = "what a closure captures must be `Clone`; a function of a `Vec` goes to `.batch_handler(...)`",
    note = "it must return `()`, `Json<T>`, `String`, `Bytes` or `Message`, or one of them in a `Result<_, Failure>`",
    note = "for another type in `State<_>`, call `.state(...)` before `.handler(...)`; for a part of the state, implement `FromRef<{S}>`"
)]
pub trait Handler<Args, S = ()>: Send + Sync + Sized + 'static {
    /// Extracts the arguments, makes the call and sets the reply.
    fn call(
        &self,
        delivery: &Delivery,
        state: &S,
    ) -> impl Future<Output = Result<(), Failure>> + Send;

    /// See [`MessageListener::ready`]. A [`Router`](crate::Router) is ready when all its routes
    /// are.
    fn ready(&self) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    /// Makes a listener of the handler, with `()` if it needs no state.
    fn with_state(self, state: S) -> impl MessageListener
    where
        Args: 'static,
        S: Send + Sync + 'static,
    {
        WithState { handler: self, state, args: PhantomData }
    }
}

pub(super) struct WithState<H, Args, S> {
    pub(super) handler: H,
    pub(super) state: S,
    pub(super) args: PhantomData<fn(Args)>,
}

#[async_trait]
impl<H: Handler<Args, S>, Args: 'static, S: Send + Sync + 'static> MessageListener
    for WithState<H, Args, S>
{
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        self.handler.call(delivery, &self.state).await
    }

    async fn ready(&self) -> Result<(), Failure> {
        self.handler.ready().await
    }
}

macro_rules! function {
    ($($T:ident),*) => {
        #[diagnostic::do_not_recommend]
        impl<F, Fut, S: Sync, $($T: FromDelivery<S>),*> Handler<($($T,)*), S> for F
        where
            F: FnOnce($($T),*) -> Fut + Clone + Send + Sync + 'static,
            Fut: Future<Output: IntoReply> + Send,
        {
            async fn call(&self, delivery: &Delivery, state: &S) -> Result<(), Failure> {
                #[allow(non_snake_case)]
                let call = <($($T,)*)>::from_delivery(delivery, state).map(|($($T,)*)| self.clone()($($T),*))?;
                respond(delivery, call.await)
            }
        }
    };
}
for_each_arity!(function);
