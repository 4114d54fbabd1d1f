//! Listing, correcting, replaying and deleting the messages that have been parked.
//!
//! ```no_run
//! # async fn example(broker: rabbit_listener::Broker) -> Result<(), rabbit_listener::Error> {
//! use futures::TryStreamExt;
//!
//! let timeouts = broker.parked("orders").with_error("timed out");
//!
//! let mut listing = timeouts.list();
//! while let Some(parked) = listing.try_next().await? {
//!     println!("{:?} failed with {:?}", parked.message().id(), parked.error());
//! }
//!
//! let replayed = timeouts.replay().await?.matched;
//! # Ok(()) }
//! ```

mod correction;
mod message;
mod reader;
mod scan;

use std::{collections::HashSet, fmt, sync::Arc};

use futures::{FutureExt, Stream, StreamExt, stream};
use tokio::sync::mpsc;

pub use self::{correction::Corrected, message::ParkedMessage};
use self::{
    correction::Correction,
    scan::{Job, Scan},
};
use crate::{Broker, Error};

impl Broker {
    /// The messages that failed in `queue` and were parked in `<queue>.dlq`. For partitions, give
    /// their group's [name](crate::Partitions::name).
    pub fn parked(&self, queue: impl Into<String>) -> Parked {
        Parked {
            broker: self.clone(),
            queue: queue.into(),
            parking_queue: None,
            unmarked: false,
            ids: None,
            error: None,
            limit: u64::MAX,
            correction: None,
            on_progress: Arc::new(|_| {}),
        }
    }
}

/// The parked messages of one queue, or a selection of them. [`Broker::parked`] makes one.
///
/// Each operation is one scan of the messages that wait in the parking queue when it begins, a page
/// at a time. Two scans at once each see only a part. Dropping an operation, or closing the broker,
/// ends its scan after the current page.
///
/// Messages that Spring AMQP's `RepublishMessageRecoverer` parked count too, as do those that the
/// broker dead-lettered.
///
/// From RabbitMQ 4.3, a message that was dead-lettered at a delivery limit keeps its count, and
/// one more return can delete it. So there a quorum queue whose limit can be reached is read one
/// message at a time, and a scan that is killed can lose that one. The parking queues that this
/// library declares have no such limit.
///
/// # Errors
/// An operation fails if neither the queue nor its parking queue exists, if the user may not read
/// the parking queue and write to the default exchange, or if the broker does not answer within the
/// [`timeout`](crate::BrokerSettings::timeout). What it had not finished stays parked.
#[derive(Clone)]
#[must_use]
pub struct Parked {
    broker: Broker,
    queue: String,
    parking_queue: Option<String>,
    unmarked: bool,
    ids: Option<HashSet<String>>,
    error: Option<String>,
    limit: u64,
    correction: Option<Correction>,
    on_progress: Arc<dyn Fn(Progress) + Send + Sync>,
}

/// How far a scan has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The messages that were in the parking queue when the scan began.
    pub total: u64,
    /// How many of them it has read.
    pub scanned: u64,
    /// How many of those it has listed, replayed or purged.
    pub matched: u64,
}

impl Parked {
    /// Looks in `parking_queue` instead of `<queue>.dlq`. Several queues may share it, so only
    /// the messages whose headers say that they failed in this one are selected.
    pub fn in_queue(self, parking_queue: impl Into<String>) -> Self {
        Self { parking_queue: Some(parking_queue.into()), ..self }
    }

    /// In [another parking queue](Self::in_queue), also selects the messages that do not say where
    /// they failed, as those from Spring AMQP do not. Use it only if no other queue parks there.
    pub fn including_unmarked(self) -> Self {
        Self { unmarked: true, ..self }
    }

    /// Selects only the messages with one of these ids. No ids select nothing.
    pub fn with_ids(self, ids: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { ids: Some(ids.into_iter().map(Into::into).collect()), ..self }
    }

    /// Selects only the messages whose [error](ParkedMessage::error) contains `text`.
    pub fn with_error(self, text: impl Into<String>) -> Self {
        Self { error: Some(text.into()), ..self }
    }

    /// Selects no more than the first `messages` of those that pass the other filters.
    pub fn at_most(self, messages: u64) -> Self {
        Self { limit: messages, ..self }
    }

    /// Calls `report` when a scan begins and after each page.
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Arc::new(report), ..self }
    }

    /// The selected messages, which stay parked. This is also the dry run of a replay or a purge.
    /// An error is the last item.
    ///
    /// A quorum queue counts each reading against its delivery limit. So a message that has been
    /// read before is replaced by a fresh copy at the back of the parking queue.
    pub fn list(&self) -> impl Stream<Item = Result<ParkedMessage, Error>> + Send + Unpin + use<> {
        let (pages, mut receiver) = mpsc::channel(1);
        let scan = Scan::run(self.clone(), Job::List(pages)).boxed();
        let pages = stream::poll_fn(move |context| receiver.poll_recv(context));
        let messages = pages.flat_map(stream::iter).map(Ok);
        // The scan starts at the first poll. Its error is kept until its messages are out.
        let (sender, outcome) = futures::channel::oneshot::channel();
        let running =
            stream::once(async { sender.send(scan.await) }).filter_map(|_| async { None });
        let failure =
            stream::once(outcome).filter_map(|outcome| async { outcome.ok()?.err().map(Err) });
        Box::pin(stream::select(running, messages).chain(failure))
    }

    /// Sends the selected messages back to the queue that they failed in, with their original
    /// properties and a fresh attempt count.
    ///
    /// A message leaves the parking queue only after the broker has confirmed its copy. So a replay
    /// that is killed loses nothing, [except](Parked) one message that is past a delivery limit,
    /// but the next one may send up to a page of messages again.
    pub async fn replay(&self) -> Result<Progress, Error> {
        Scan::run(self.clone(), Job::Replay).boxed().await
    }

    /// Deletes the selected messages.
    pub async fn purge(&self) -> Result<Progress, Error> {
        Scan::run(self.clone(), Job::Purge).boxed().await
    }

    fn selects(&self, parked: &ParkedMessage) -> bool {
        let (id, error) = (parked.message().id(), parked.error());
        self.ids.as_ref().is_none_or(|ids| id.is_some_and(|id| ids.contains(id)))
            && self
                .error
                .as_ref()
                .is_none_or(|text| error.is_some_and(|error| error.contains(text)))
    }
}

impl fmt::Debug for Parked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Parked")
            .field("queue", &self.queue)
            .field("parking_queue", &self.parking_queue)
            .field("ids", &self.ids)
            .field("error", &self.error)
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}
