//! One publishing channel, and the task that owns it.

use std::{
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::FutureExt;
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    time::{Instant, Interval, MissedTickBehavior, interval, timeout_at},
};

use super::{
    ledger::Ledger,
    outages::OutageLog,
    outgoing::{Answer, Outgoing},
};
use crate::{
    Error, ErrorKind,
    amqp::{Channel, ChannelEvent, ConsumeOptions, Inbox, Limit},
    connection::Link,
    message::{DIRECT_REPLY_TO, Destination, Message},
    util::{Backoff, after, lock},
};

/// The window holds this many messages or this many bytes, whichever is less.
pub(super) const WINDOW_MESSAGES: usize = 2048;
const WINDOW_BYTES: usize = 32 << 20;
/// The most that is added to the socket's buffer under one lock.
const WRITE_BYTES: usize = 256 << 10;
/// One sweep for all deadlines is cheaper than a timer for each.
const SWEEP: Duration = Duration::from_millis(25);

/// On RabbitMQ 3.13, a channel that has found a quorum queue full refuses its messages for ever if
/// the limit is then lifted. So one that has refused is renewed after this long.
const REFUSING: Duration = Duration::from_secs(3);

/// The task starts with the first send, and ends with the channel or when the link is closed.
pub(crate) struct ConfirmChannel {
    link: Arc<Link>,
    requests: bool,
    window: Arc<Semaphore>,
    commands: Mutex<Option<mpsc::UnboundedSender<Box<Outgoing>>>>,
    outage: Arc<Mutex<Option<Error>>>,
    log: Option<Arc<OutageLog>>,
}

impl ConfirmChannel {
    /// A channel for `requests` also consumes their replies.
    pub(super) fn new(link: &Arc<Link>, requests: bool, log: Option<&Arc<OutageLog>>) -> Self {
        let window = Arc::new(Semaphore::new(WINDOW_BYTES));
        Self {
            link: Arc::clone(link),
            requests,
            window,
            commands: Mutex::default(),
            outage: Arc::default(),
            log: log.cloned(),
        }
    }

    /// Sends the message exactly as it is, and waits for the confirm however long that takes.
    pub(crate) async fn send(
        &self,
        destination: Destination,
        message: Message,
    ) -> Result<(), Error> {
        receive(self.submit(destination, message, Duration::MAX).await)
            .await
            .map(drop)
            .map_err(Error::from)
    }

    /// Waits for room in the window. The order of these calls is the order on the wire.
    ///
    /// The message is large, so it is boxed at once, and no future has to hold it.
    pub(super) fn submit(
        &self,
        destination: Destination,
        message: Message,
        limit: Duration,
    ) -> impl Future<Output = oneshot::Receiver<Answer>> {
        let (outgoing, answer) = Outgoing::new(destination, message, after(Instant::now(), limit));
        self.enqueue(outgoing).map(|()| answer)
    }

    async fn enqueue(&self, mut outgoing: Box<Outgoing>) {
        let size = outgoing.properties.len() + outgoing.message.body.len();
        let cost = size.clamp(WINDOW_BYTES / WINDOW_MESSAGES, WINDOW_BYTES) as u32;
        if outgoing.is_awaited() {
            outgoing.permit = match Arc::clone(&self.window).try_acquire_many_owned(cost) {
                Ok(permit) => Some(permit),
                Err(_) => {
                    let room = Arc::clone(&self.window).acquire_many_owned(cost);
                    Box::pin(timeout_at(outgoing.deadline, room)).await.ok().and_then(Result::ok)
                }
            };
        }
        if outgoing.permit.is_some() {
            let mut commands = lock(&self.commands);
            // The task ends with its runtime, which need not be the caller's.
            commands.take_if(|commands| commands.is_closed());
            // If the link is closed, dropping the message answers its caller.
            let _ = commands.get_or_insert_with(|| self.spawn()).send(outgoing);
        } else {
            outgoing.give_up(self.delay());
        }
    }

    /// Whether a resource alarm keeps the broker from reading what is sent.
    pub(crate) fn is_blocked(&self) -> bool {
        self.link.blocked().is_some()
    }

    /// The best guess at why a send is taking long.
    pub(crate) fn delay(&self) -> Error {
        delay(&self.link, &self.outage)
    }

    pub(crate) async fn frame_max(&self) -> Result<usize, Error> {
        let connection = self
            .link
            .connection()
            .await
            .inspect_err(|error| *lock(&self.outage) = Some(error.clone()))?;
        Ok(connection.frame_max())
    }

    fn spawn(&self) -> mpsc::UnboundedSender<Box<Outgoing>> {
        let (sender, commands) = mpsc::unbounded_channel();
        let mut sweep = interval(SWEEP);
        sweep.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (link, outage) = (Arc::clone(&self.link), Arc::clone(&self.outage));
        let task = ChannelTask {
            link,
            outage,
            log: self.log.clone(),
            commands,
            sweep,
            ledger: Ledger::new(self.requests),
            backoff: None,
            refused_at: None,
        };
        let (closed, requests) = (self.link.closed(), self.requests);
        tokio::spawn(closed.run_until_cancelled_owned(task.run(requests)));
        sender
    }
}

pub(super) async fn receive(answer: oneshot::Receiver<Answer>) -> Answer {
    answer.await.expect("an outgoing message answers its caller before it is dropped")
}

fn delay(link: &Link, outage: &Mutex<Option<Error>>) -> Error {
    let blocked = link.blocked().map(|reason| {
        Error::new(ErrorKind::Timeout, format!("the broker blocks publishing: {reason}"))
    });
    let cause = blocked.or_else(|| lock(outage).clone());
    cause.unwrap_or_else(|| Error::new(ErrorKind::Timeout, "the broker did not confirm in time"))
}

struct ChannelTask {
    link: Arc<Link>,
    outage: Arc<Mutex<Option<Error>>>,
    log: Option<Arc<OutageLog>>,
    commands: mpsc::UnboundedReceiver<Box<Outgoing>>,
    sweep: Interval,
    ledger: Ledger,
    /// Set from a failure until the broker next answers for a message.
    backoff: Option<Backoff>,
    /// When the broker first refused a message on this channel.
    refused_at: Option<Instant>,
}

impl ChannelTask {
    /// `None`, here and below, means that the channel has been dropped.
    async fn run(mut self, requests: bool) -> Option<()> {
        loop {
            if self.ledger.is_empty() {
                self.ledger.push(self.commands.recv().await?);
            }
            let (link, pause) =
                (Arc::clone(&self.link), self.backoff.as_mut().map(Backoff::next_pause));
            let (cause, is_outage) = match self.meanwhile(open(&link, pause, requests)).await? {
                Ok((channel, inbox)) => {
                    let cause = blameless(self.pump(&channel, inbox).await?);
                    let lost = matches!(cause.kind(), ErrorKind::Connection | ErrorKind::Timeout);
                    (cause, lost && !self.ledger.is_empty())
                }
                Err(error) => (error, true),
            };
            if self.ledger.channel_lost(&cause) {
                self.answered();
            } else {
                self.log.iter().filter(|_| is_outage).for_each(|log| log.failed(&cause));
                self.backoff.get_or_insert_default();
                *lock(&self.outage) = Some(cause);
            }
        }
    }

    /// Takes sends and keeps their deadlines while there is no channel.
    async fn meanwhile<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                result = &mut work => return Some(result),
                outgoing = self.commands.recv() => self.ledger.push(outgoing?),
                _ = self.sweep.tick() => self.expire(),
            }
        }
    }

    /// Publishes until the channel ends, and returns the cause.
    async fn pump(&mut self, channel: &Channel, mut inbox: Inbox) -> Option<Error> {
        (*lock(&self.outage), self.refused_at) = (None, None);
        let (mut blocked_at, link) = (Instant::now(), Arc::clone(&self.link));
        let mut crowded = pin!(link.crowded.notified());
        loop {
            while let Some(event) = inbox.try_next() {
                self.note(event);
            }
            if self.ledger.is_empty()
                && self.refused_at.is_some_and(|at| at.elapsed() > REFUSING)
                && channel.broker_version() < (4, 0)
            {
                return Some(Error::new(ErrorKind::Connection, "the channel was renewed"));
            }
            while let Ok(outgoing) = self.commands.try_recv() {
                self.ledger.push(outgoing);
            }
            // What is written to a blocked connection could be stored long after its caller gave
            // up.
            let may_write = self.ledger.has_waiting() && channel.blocked().is_none();
            // Messages wait here, not as a second copy in the socket's buffer.
            let more = may_write && (channel.is_backlogged() || self.write_some(channel));
            tokio::select! {
                biased;
                _ = self.sweep.tick(), if !self.ledger.is_empty() => {
                    self.expire();
                    let now = Instant::now();
                    // The broker cannot confirm what it has not been able to read.
                    if channel.blocked().is_some() || channel.is_backlogged() {
                        blocked_at = now;
                    } else if self.ledger.is_held_up(now) {
                        match self.meanwhile(channel.qos(0)).await? {
                            Ok(()) => self.ledger.clear(),
                            // The inbox has the last confirms, and then the cause.
                            Err(_) if channel.check().is_err() => {}
                            Err(cause) => return Some(cause),
                        }
                    }
                    if self.ledger.is_stuck(now, blocked_at) {
                        return Some(Error::new(ErrorKind::Timeout, "the broker stopped confirming"));
                    }
                }
                event = inbox.next() => match event {
                    Ok(event) => self.note(event),
                    Err(cause) => return Some(cause),
                },
                outgoing = self.commands.recv() => self.ledger.push(outgoing?),
                () = channel.drained(), if more => {}
                () = &mut crowded, if self.ledger.is_empty() => {
                    return Some(Error::new(ErrorKind::Connection, "an idle channel made room"));
                }
            }
        }
    }

    /// Returns whether there may be more to write.
    fn write_some(&mut self, channel: &Channel) -> bool {
        let (mut written, now) = (0, Instant::now());
        channel.write(|frames| {
            while written < WRITE_BYTES
                && let Some(next) = self.ledger.next_to_write(channel.frame_max(), now)
            {
                frames.publish(&next.destination, &next.properties, &next.message.body);
                written += next.properties.len() + next.message.body.len();
            }
        });
        written >= WRITE_BYTES
    }

    /// The broker has answered for a message.
    fn answered(&mut self) {
        if self.backoff.take().is_some() {
            self.log.iter().for_each(|log| log.recovered());
        }
    }

    fn note(&mut self, event: ChannelEvent) {
        self.answered();
        match event {
            ChannelEvent::Confirmed { tag, multiple, accepted } => {
                self.refused_at = self.refused_at.or_else(|| (!accepted).then(Instant::now));
                self.ledger.confirmed(tag, multiple, accepted)
            }
            ChannelEvent::Returned(inbound) => self.ledger.returned(&inbound),
            ChannelEvent::Delivered(inbound) => self.ledger.replied(inbound.message),
            ChannelEvent::Cancelled | ChannelEvent::Got(_) => {}
        }
    }

    fn expire(&mut self) {
        self.ledger.expire(Instant::now(), || delay(&self.link, &self.outage));
    }
}

/// No publish goes past a limit. Another channel did, and took the connection with it.
fn blameless(cause: Error) -> Error {
    if Limit::of(&cause).is_some() { cause.with_kind(ErrorKind::Connection) } else { cause }
}

async fn open(
    link: &Link,
    pause: Option<Duration>,
    requests: bool,
) -> Result<(Channel, Inbox), Error> {
    if let Some(pause) = pause {
        tokio::time::sleep(pause).await;
    }
    // The window bounds the events.
    let (channel, inbox) = link.channel(Semaphore::MAX_PERMITS).await?;
    channel.select_confirms().await?;
    if requests {
        channel
            .consume(ConsumeOptions {
                queue: DIRECT_REPLY_TO,
                tag: "replies",
                ..Default::default()
            })
            .await?;
    }
    Ok((channel, inbox))
}
