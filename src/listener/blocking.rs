//! Plain functions that block, as handlers.

use std::{fmt, sync::Arc};

use super::{
    Delivery, Failure, FromDelivery, Handler, IntoReply, extract::for_each_arity, reply::respond,
};

/// Makes a [`Handler`] of a plain function, which runs with its extractors on tokio's blocking
/// threads. There, blocking I/O or heavy computation cannot stall acks or other tasks.
///
/// A thread cannot be aborted. After a timeout the function runs on, and keeps its slot, its
/// ordering key and its idempotency claim until it returns; only then does the timeout count as a
/// failure. A stop does not wait for it past the stop timeout. A long one should look at
/// [`Delivery::is_cancelled`] to notice either.
///
/// ```no_run
/// # use rabbit_listener::*;
/// # fn example(builder: ContainerBuilder) {
/// builder.handler(blocking(|image: Bytes| std::fs::write("latest.png", image)));
/// # }
/// ```
pub fn blocking<F>(function: F) -> Blocking<F> {
    Blocking(Arc::new(function))
}

/// The handler that [`blocking`] makes.
pub struct Blocking<F>(Arc<F>);

impl<F> fmt::Debug for Blocking<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Blocking")
    }
}

async fn off_the_runtime<T: Send + 'static>(
    delivery: &Delivery,
    call: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let span = tracing::Span::current();
    let threads = delivery.call().threads.get_or_insert_default().clone();
    let running = threads.enter();
    let joined = tokio::task::spawn_blocking(move || {
        let _running = running;
        // Its time can run out while it waits for a free thread.
        if threads.is_cancelled() {
            return Err(Failure::retry("the call was aborted before its function began"));
        }
        span.in_scope(call)
    })
    .await;
    joined.unwrap_or_else(|error| {
        Err(error.try_into_panic().map_or_else(Failure::retry, Failure::panicked))
    })
}

macro_rules! function {
    ($($T:ident),*) => {
        #[diagnostic::do_not_recommend]
        impl<F, R: IntoReply, S, $($T: FromDelivery<S>),*> Handler<($($T,)*), S> for Blocking<F>
        where
            F: Fn($($T),*) -> R + Send + Sync + 'static,
            S: Clone + Send + Sync + 'static,
        {
            async fn call(&self, delivery: &Delivery, state: &S) -> Result<(), Failure> {
                let (function, shared, state) = (Arc::clone(&self.0), delivery.clone(), state.clone());
                let reply = off_the_runtime(delivery, move || {
                    #[allow(non_snake_case)]
                    let ($($T,)*) = FromDelivery::from_delivery(&shared, &state)?;
                    function($($T),*).into_reply()
                });
                respond(delivery, reply.await)
            }
        }
    };
}
for_each_arity!(function);
