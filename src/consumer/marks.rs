//! Marks on the broker that outlive only a process that dies.
//!
//! A mark is an empty message in a small queue of its subject's, which a channel of its own holds
//! unacked. While it is held it is not counted, so workers that handle identical messages do not
//! blame each other. If the process dies, the broker makes it ready, and it counts.

use std::{
    collections::HashMap,
    future::pending,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::QueueContext;
use crate::{
    Error, ErrorKind,
    amqp::{Channel, ChannelEvent, ConsumeOptions, Inbox, Limit},
    error::ensure,
    message::{Destination, Message},
    protocol::{Event, Forget, MarkRequest, Marks, Subject},
    retry::queues::crash_queue,
    topology::{Guess, Queue},
    util::Backoff,
};

/// A call goes without its mark rather than wait longer than this.
const PATIENCE: Duration = Duration::from_secs(5);
const ATTEMPTS: u32 = 8;
/// What a worker that has stopped gives the broker to take its last marks back.
const FAREWELL: Duration = Duration::from_secs(1);

/// A worker's marks, and the work on them that is under way.
pub(super) struct MarkKeeper {
    context: Arc<QueueContext>,
    /// `None` while it is being placed or counted.
    held: HashMap<u64, Option<Mark>>,
    /// For those that were retracted while they were being placed or counted.
    unwanted: HashMap<u64, Forget>,
    work: FuturesUnordered<BoxFuture<'static, Option<Counted>>>,
    /// The part of the work that removes marks.
    removals: TaskTracker,
}

struct Counted {
    id: u64,
    marks: Marks,
    mark: Option<Mark>,
}

/// Dropping it retracts it, unless its channel is gone.
struct Mark {
    queue: Queue,
    channel: Channel,
    inbox: Inbox,
    /// Of the delivery, until that is acked.
    tag: Option<u64>,
    acked: bool,
}

impl MarkKeeper {
    pub(super) fn new(context: &Arc<QueueContext>) -> Self {
        let ((held, unwanted, work), removals) = (Default::default(), TaskTracker::new());
        removals.close();
        Self { context: Arc::clone(context), held, unwanted, work, removals }
    }

    pub(super) fn request(&mut self, request: MarkRequest) {
        let context = Arc::clone(&self.context);
        match request {
            MarkRequest::Count { id, subject } => {
                self.work.push(count(context, id, subject, false, None).map(Some).boxed());
            }
            MarkRequest::Place { id, subject } => {
                let held = self.held.insert(id, None).flatten();
                // A call that runs alone is likely to end the process, and with it any removal.
                let removals = matches!(subject, Subject::Alone(_)).then(|| self.removals.clone());
                self.work.push(Box::pin(async move {
                    if let Some(removals) = removals {
                        let _ = timeout(PATIENCE, removals.wait()).await;
                    }
                    Some(count(context, id, subject, true, held).await)
                }));
            }
            MarkRequest::Erase(subject) => {
                let queue = queue_of(&context, subject);
                self.remove(erase(context, queue));
            }
            MarkRequest::Retract { id, forget } => match self.held.remove(&id) {
                Some(Some(mark)) => self.retract(mark, forget),
                Some(None) => _ = self.unwanted.insert(id, forget),
                None => {}
            },
        }
    }

    fn retract(&mut self, mut mark: Mark, forget: Forget) {
        // At once, since the next call may be the one that kills the process.
        mark.ack();
        self.remove(mark.remove(Arc::clone(&self.context), forget));
    }

    fn remove(&mut self, removal: impl Future<Output = ()> + Send + 'static) {
        self.work.push(self.removals.track_future(removal).map(|()| None).boxed());
    }

    pub(super) async fn next(&mut self) -> Event {
        match self.next_count().await {
            Some(event) => event,
            None => pending().await,
        }
    }

    /// Gives `None` when no work is left.
    async fn next_count(&mut self) -> Option<Event> {
        while !self.work.is_empty() {
            let Some(Counted { id, marks, mark }) = self.work.next().await? else { continue };
            let forget = self.unwanted.remove(&id).unwrap_or(Forget::No);
            match mark {
                Some(mark) if !self.held.contains_key(&id) => self.retract(mark, forget),
                Some(mark) => _ = self.held.insert(id, Some(mark)),
                None => _ = self.held.remove(&id),
            }
            return Some(Event::Counted { id, marks });
        }
        None
    }

    pub(super) async fn finish(&mut self) {
        let _ = timeout(FAREWELL, async { while self.next_count().await.is_some() {} }).await;
    }
}

fn queue_of(context: &QueueContext, subject: Subject) -> Queue {
    let suffix = match subject {
        Subject::Queue => String::new(),
        Subject::InCompany(fingerprint) => format!(".{fingerprint:032x}"),
        Subject::Alone(fingerprint) => format!(".{fingerprint:032x}.alone"),
    };
    crash_queue(context.queue.name(), &suffix)
}

/// Counts a subject's marks and, if it is to `place` one, sees to it that one is held.
async fn count(
    context: Arc<QueueContext>,
    id: u64,
    subject: Subject,
    place: bool,
    held: Option<Mark>,
) -> Counted {
    let (queue, mut mark) = (queue_of(&context, subject), held.and_then(Mark::intact));
    if context.marks_refused.load(Relaxed) {
        return Counted { id, marks: Marks::Refused, mark };
    }
    let attempts = async {
        for _ in 1..ATTEMPTS {
            match attempt(&context, &queue, place, &mut mark).await {
                // Another worker has just deleted the queue, or its node is down.
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unroutable) =>
                {
                    mark = None;
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                counted => return counted,
            }
        }
        attempt(&context, &queue, place, &mut mark).await
    };
    let counted = timeout(PATIENCE, attempts).await;
    let counted = counted.unwrap_or_else(|_| {
        let limit = Some(context.marks.delay()).filter(|cause| Limit::of(cause).is_some());
        Err(limit.unwrap_or_else(|| Error::unanswered(PATIENCE)))
    });
    let marks = counted.map_or_else(|error| report(&context, &error), Marks::Left);
    Counted { id, marks, mark }
}

fn report(context: &QueueContext, error: &Error) -> Marks {
    let name = queue_of(context, Subject::Queue);
    let what = "a message that crashes the process cannot be told from its neighbours";
    match error.kind() {
        // The worker is about to report that itself.
        ErrorKind::Connection => {}
        ErrorKind::AccessRefused | ErrorKind::Refused
            if error.to_string().contains("ACCESS_REFUSED") =>
        {
            context.marks_refused.store(true, Relaxed);
            context.log.slowed(&format!(
                "{what}; let this user write to \"amq.default\", and configure and read names that \
                 start with {:?}: {error}",
                name.name()
            ));
            return Marks::Refused;
        }
        _ => context.log.slowed(&format!("{what} for now: {error}")),
    }
    Marks::Unknown
}

async fn attempt(
    context: &QueueContext,
    queue: &Queue,
    place: bool,
    mark: &mut Option<Mark>,
) -> Result<u32, Error> {
    if let Some(mark) = mark {
        return Ok(mark.channel.inspect_queue(queue.name()).await?.0);
    }
    ensure!(!context.marks.is_blocked(), Timeout, "the broker blocks publishing");
    let (channel, inbox) = context.link.channel(8).await.map_err(|error| match error.kind() {
        // A limit can leave the worker its channel, and then only we can report it.
        ErrorKind::Refused | ErrorKind::InvalidSettings => error,
        // A refused login says nothing of the permissions.
        _ => error.with_kind(ErrorKind::Connection),
    })?;
    channel.declare_queue(queue.name(), &Guess::new(queue, None).declaration()).await?;
    let (marks, _) = channel.inspect_queue(queue.name()).await?;
    if place {
        let mark =
            mark.insert(Mark { queue: queue.clone(), channel, inbox, tag: None, acked: false });
        mark.place(context).await?;
    }
    Ok(marks)
}

impl Mark {
    /// Subscribing comes first, so that the new mark is never ready. The one that arrives may be an
    /// older one, which comes to the same.
    async fn place(&mut self, context: &QueueContext) -> Result<(), Error> {
        let (queue, tag) = (self.queue.name(), context.container.consumer.tag.as_str());
        let options = ConsumeOptions { queue, tag, prefetch: Some(1), ..Default::default() };
        self.channel.consume(options).await?;
        // It is transient, since waiting for the disk would cost more than a restart can lose.
        context.marks.send(Destination::queue(queue), Message::default()).await?;
        match self.inbox.next().await? {
            ChannelEvent::Delivered(inbound) => self.tag = Some(inbound.envelope.tag),
            _ => return Err(Error::new(ErrorKind::NotFound, "the queue was deleted")),
        }
        Ok(())
    }

    /// Itself, if it is still held.
    fn intact(mut self) -> Option<Self> {
        (self.tag.is_some() && self.inbox.try_next().is_none() && self.channel.check().is_ok())
            .then_some(self)
    }

    fn ack(&mut self) {
        if let Some(tag) = self.tag.take() {
            self.channel.write(|frames| frames.ack(tag, false));
            self.acked = true;
        }
    }

    /// Leaves nothing of its own on the broker. If the ack may have been lost with its connection,
    /// or the mark may have come too late for one, only deleting the queue makes sure of that.
    async fn remove(mut self, context: Arc<QueueContext>, forget: Forget) {
        if !(self.acked && self.is_wanted(&context, forget).await.unwrap_or(false)) {
            erase(context, self.queue.clone()).await;
        }
    }

    /// Whether its queue is to stay, for the marks that are left or held in it.
    async fn is_wanted(&mut self, context: &QueueContext, forget: Forget) -> Result<bool, Error> {
        // The ack has made room for a mark that was left, which is then not among the ready ones.
        self.channel.cancel(&context.container.consumer.tag, 0).await?;
        let taken = matches!(self.inbox.try_next(), Some(ChannelEvent::Delivered(_)));
        let (ready, holders) = self.channel.inspect_queue(self.queue.name()).await?;
        if holders > 0 && forget == Forget::Yes {
            if taken {
                self.channel.write(|frames| frames.ack(0, true));
            }
            self.channel.purge_queue(self.queue.name()).await?;
        }
        Ok(holders > 0 || !forget.covers(ready + u32::from(taken)))
    }
}

async fn erase(context: Arc<QueueContext>, queue: Queue) {
    let mut backoff = Backoff::default();
    let delete = async |channel: &Channel| channel.delete_queue(queue.name()).await;
    while let Err(error) = context.link.with_channel(delete).await
        && !matches!(error.kind(), ErrorKind::AccessRefused | ErrorKind::Closed)
    {
        backoff.pause().await;
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        self.ack();
    }
}
