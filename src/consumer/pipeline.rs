//! Calls the middleware and the listener, whatever they do.

use std::{
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::future::{BoxFuture, Either, poll_immediate, select};
use tokio::task::coop::unconstrained;
use tracing::{Instrument, Span};

use crate::{
    listener::{
        AckMode, AwaitAck, BatchListener, Delivery, Failure, Fault, MessageListener, Middleware,
        Threads, batch::Batcher, wrap,
    },
    protocol::Unsettled,
    telemetry,
    util::{lock, sleep_if_some},
};

/// How long middleware has to take note of a `blocking` function that returned too late.
const UNWINDING: Duration = Duration::from_secs(1);

pub(crate) enum Endpoint {
    Single(Arc<dyn MessageListener>),
    Batch(Arc<dyn BatchListener>),
}

pub(crate) struct Pipeline {
    /// The middleware, round the listener or the batcher.
    chain: Arc<dyn MessageListener>,
    batcher: Option<Batcher>,
    has_middleware: bool,
    call_timeout: Option<Duration>,
    stop_timeout: Duration,
    orphans: Orphans,
}

impl Pipeline {
    pub(crate) fn new(
        endpoint: Endpoint,
        middleware: Vec<Box<dyn Middleware>>,
        ack_mode: AckMode,
        call_timeout: Option<Duration>,
        stop_timeout: Duration,
    ) -> Self {
        let (listener, batcher): (Arc<dyn MessageListener>, _) = match endpoint {
            Endpoint::Single(listener) if ack_mode == AckMode::Manual => {
                (Arc::new(AwaitAck(listener)), None)
            }
            Endpoint::Single(listener) => (listener, None),
            Endpoint::Batch(listener) => {
                (Arc::new(Batcher(Arc::clone(&listener))), Some(Batcher(listener)))
            }
        };
        Self {
            has_middleware: !middleware.is_empty(),
            chain: wrap(listener, middleware),
            batcher,
            call_timeout,
            stop_timeout,
            orphans: Orphans::default(),
        }
    }

    /// Makes one attempt at one delivery, or at a batch, and leaves each one's outcome in it. It
    /// returns whatever user code does, as long as that yields.
    ///
    /// Its future is moved for each call, so whatever a quick single call does not need is boxed.
    pub(crate) async fn call(&self, batch: &mut [Unsettled]) {
        for one in batch.iter() {
            one.delivery.begin_attempt(one.progress.attempts.saturating_add(1));
        }
        let Unsettled { delivery: first, progress, .. } = &batch[0];
        let span = telemetry::process_span(
            first.queue(),
            first.destination(),
            first,
            progress.attempts.saturating_add(1),
        );
        if let Some(batcher) = &self.batcher {
            return Box::pin(self.call_batch(batcher, batch, &span)).await;
        }
        let aborted = Aborted(&self.orphans, &batch[0]);
        let call = async {
            self.orphans.check(&batch[0])?;
            self.limited(std::slice::from_ref(first), (*self.chain).on_message(first)).await?
        };
        // Dropping an aborted call runs user code too, so the catch goes round the whole.
        let result = Failure::catching(call).instrument(span.clone()).await;
        std::mem::forget(aborted);
        record(&mut batch[0], result, &span);
    }

    async fn call_batch(&self, batcher: &Batcher, batch: &mut [Unsettled], span: &Span) {
        let count = batch.len();
        telemetry::record_batch(span, count);
        let deliveries: Vec<_> = batch.iter().map(|one| one.delivery.clone()).collect();
        let call = Box::pin(async {
            if self.has_middleware {
                batcher.call_through(&*self.chain, &deliveries).await
            } else {
                batcher.call(&deliveries).await
            }
        });
        let results = Failure::catching(self.limited(&deliveries, call)).instrument(span.clone());
        let results = results.await.unwrap_or_else(|failure| failure.for_each_of(count));
        batch.iter_mut().zip(results).for_each(|(one, result)| record(one, result, span));
    }

    async fn limited<T>(
        &self,
        deliveries: &[Delivery],
        mut call: BoxFuture<'_, T>,
    ) -> Result<T, Failure> {
        // A call that does not wait needs no timers.
        match poll_immediate(&mut call).await {
            Some(result) => Ok(result),
            None => Box::pin(self.wait_for(deliveries, call)).await,
        }
    }

    /// Aborts a call at its time limit, or when its channel has been gone for the stop timeout. A
    /// `blocking` function cannot be aborted, so this waits for it: whatever follows the call must
    /// not run beside it.
    async fn wait_for<T>(
        &self,
        deliveries: &[Delivery],
        mut call: BoxFuture<'_, T>,
    ) -> Result<T, Failure> {
        let Self { call_timeout, stop_timeout, .. } = *self;
        let timed_out = || {
            let text = format!("the call timed out after {:?}", call_timeout.unwrap_or_default());
            if deliveries.iter().any(Delivery::is_excused) {
                Failure::unavailable(format!("{text}, waiting for the idempotency store"))
            } else {
                Failure::retry(text)
            }
        };
        let abandoned = async {
            deliveries[0].source().lost.cancelled().await;
            tokio::time::sleep(stop_timeout).await;
        };
        let limits = pin!(async {
            tokio::select! {
                () = sleep_if_some(call_timeout) => timed_out(),
                () = abandoned => Failure::retry("the call was aborted, because its channel is gone"),
            }
        });
        // A busy call can use up the task's budget at every poll, and the limits must still fire.
        let result = match select(&mut call, unconstrained(limits)).await {
            Either::Left((result, _)) => Ok(result),
            Either::Right((failure, call)) => {
                Box::pin(wait_out(&deliveries[0], &failure, call)).await;
                Err(failure)
            }
        };
        // Middleware with a time limit of its own leaves a thread behind too.
        if let Some(threads) = deliveries[0].running_threads() {
            threads.cancel();
            Box::pin(threads.ended()).await;
        }
        result
    }

    pub(crate) async fn ready(&self) -> Result<(), Fault> {
        /// A check that hangs must not keep the worker from ever asking again.
        const LIMIT: Duration = Duration::from_secs(10);
        let answer =
            tokio::time::timeout(LIMIT, Failure::catching(async { self.chain.ready().await }))
                .await;
        answer.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(Fault::from)
    }
}

fn record(one: &mut Unsettled, result: Result<(), Failure>, span: &Span) {
    let mut reply = one.delivery.end_attempt();
    reply.iter_mut().for_each(|reply| telemetry::inject(span, &mut reply.headers));
    one.outcome = result.map(|()| reply).map_err(|failure| Box::new(Fault::from(failure)));
    if let Err(fault) = &one.outcome {
        telemetry::record_error(span, fault.action.name());
    }
}

/// Keeps polling a call that is past its limit while its `blocking` function runs, so that the
/// idempotent receiver holds its claim, and records an effect that did happen.
async fn wait_out(delivery: &Delivery, failure: &Failure, call: impl Future + Unpin) {
    let Some(threads) = delivery.running_threads() else { return };
    threads.cancel();
    tracing::warn!(
        queue = delivery.queue(),
        message_id = delivery.id(),
        "{failure}, but a blocking function cannot be aborted; waiting for it to return"
    );
    let unwound = async {
        threads.ended().await;
        tokio::time::sleep(UNWINDING).await;
    };
    select(call, pin!(unconstrained(unwound))).await;
}

/// The `blocking` functions that outlived a pause or a stop, by their message's fingerprint. That
/// message comes back ahead of the others with its key, so holding it holds them too.
#[derive(Default)]
struct Orphans(Mutex<Vec<(u128, Threads)>>);

impl Orphans {
    fn check(&self, one: &Unsettled) -> Result<(), Failure> {
        if one.delivery.redelivered() {
            let mut orphans = lock(&self.0);
            orphans.retain(|(_, threads)| threads.are_running());
            if orphans.iter().any(|(fingerprint, _)| *fingerprint == one.fingerprint()) {
                return Err(Failure::unavailable(
                    "a blocking function that was called for this message before a pause or a stop \
                     has yet to return",
                ));
            }
        }
        Ok(())
    }
}

/// Dropped only with a call that its worker aborts.
struct Aborted<'a>(&'a Orphans, &'a Unsettled);

impl Drop for Aborted<'_> {
    fn drop(&mut self) {
        let Self(orphans, one) = self;
        if let Some(threads) = one.delivery.running_threads() {
            threads.cancel();
            lock(&orphans.0).push((one.fingerprint(), threads));
        }
    }
}
