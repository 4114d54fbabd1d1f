//! When a delivery is acked.

use async_trait::async_trait;
use tokio::sync::oneshot;

use super::{Delivery, Failure, FromDelivery, MessageListener};
use crate::lenient::Setting;

/// When a delivery is acked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AckMode {
    /// When the listener succeeds: at least once.
    #[default]
    Auto,
    /// Just before the listener is called: at most once, unless the ack is lost with its
    /// connection. A crash loses the message, and a failure parks it without a retry. The prefetch
    /// still bounds the buffer, and a stop still returns it to the queue.
    OnReceipt,
    /// When the listener settles its [`AckHandle`].
    Manual,
}

impl Setting for AckMode {
    const EXPECTED: &'static str = r#""auto", "on_receipt" or "manual""#;

    fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().replace('-', "_").as_str() {
            "auto" => Some(Self::Auto),
            "on_receipt" => Some(Self::OnReceipt),
            "manual" => Some(Self::Manual),
            _ => None,
        }
    }
}

/// Settles a delivery after its listener has returned, from any task. It needs [`AckMode::Manual`].
///
/// The next call can start as soon as the listener returns, and the prefetch bounds how many
/// handles are out. Dropping one unsettled is a failure, which is retried. If the listener returns
/// an error or takes no handle, its own result counts.
///
/// ```
/// # use rabbit_listener::{AckHandle, Failure};
/// async fn hand_over(text: String, handle: AckHandle) {
///     tokio::spawn(async move {
///         println!("{text}");
///         handle.ack();
///     });
/// }
/// ```
#[derive(Debug)]
#[must_use = "dropping the handle fails the delivery"]
pub struct AckHandle(oneshot::Sender<Result<(), Failure>>);

impl AckHandle {
    /// The delivery succeeded.
    pub fn ack(self) {
        self.settle(Ok(()));
    }

    /// The delivery failed, as if the listener had returned `failure`.
    pub fn fail(self, failure: impl Into<Failure>) {
        self.settle(Err(failure.into()));
    }

    fn settle(self, outcome: Result<(), Failure>) {
        // Nobody waits if the call has been aborted, and then the message comes again.
        let _ = self.0.send(outcome);
    }
}

impl Delivery {
    /// Takes the handle that settles this delivery.
    ///
    /// # Errors
    /// If the container's mode is not [`AckMode::Manual`], or the handle has been taken.
    pub fn ack_handle(&self) -> Result<AckHandle, Failure> {
        let mut call = self.call();
        if !self.source().manual_ack {
            return Err(Failure::permanent(
                "an ack handle needs `ack_mode(AckMode::Manual)` on the container",
            ));
        }
        if call.manual.is_some() {
            return Err(Failure::permanent("the delivery's ack handle has already been taken"));
        }
        let (handle, outcome) = oneshot::channel();
        call.manual = Some(outcome);
        Ok(AckHandle(handle))
    }
}

impl<S> FromDelivery<S> for AckHandle {
    fn from_delivery(delivery: &Delivery, _: &S) -> Result<Self, Failure> {
        delivery.ack_handle()
    }
}

/// Makes the handle's outcome the listener's own, so that middleware and retries see no difference.
pub(crate) struct AwaitAck<L>(pub(crate) L);

#[async_trait]
impl<L: MessageListener> MessageListener for AwaitAck<L> {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        let result = self.0.on_message(delivery).await;
        let Some(outcome) = delivery.call().manual.take().filter(|_| result.is_ok()) else {
            return result;
        };
        // A handle that is settled already frees the slot by ending the call.
        if outcome.is_empty()
            && let Some(returned) = delivery.call().returned.take()
        {
            let _ = returned.send(());
        }
        outcome
            .await
            .unwrap_or_else(|_| Err(Failure::retry("the ack handle was dropped unsettled")))
    }

    async fn ready(&self) -> Result<(), Failure> {
        self.0.ready().await
    }
}
