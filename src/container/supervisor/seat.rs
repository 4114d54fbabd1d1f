//! A replica's seat in its consumer group: an exclusive queue, which ends with its connection.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::join_all};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use crate::{
    Error, ErrorKind,
    amqp::{Channel, ChannelEvent, ConsumeOptions, Inbox},
    connection::Link,
    consumer::ContainerContext,
    error::ensure,
    message::{Destination, Message},
    protocol::Seating,
    publisher::ConfirmChannel,
    topology::{Partitions, Properties, Queue},
};

const ANSWER: Duration = Duration::from_secs(3);
/// The body of a message that tells a replica to call the roll now.
const CHANGED: &str = "changed";
/// Begins the body of one that lists, by number, the partitions that its sender cannot subscribe to.
const UNSERVED: &str = "unserved";
/// More replicas than this are taken for a fault.
const MOST_SEATS: usize = 4096;
/// No roll call gets this far, so a start can try it without being given a share.
const TRIAL_SEAT: usize = 9999;

pub(in crate::container) struct Seat {
    pub(super) partitions: Arc<Partitions>,
    pub(super) seating: Seating,
    link: Arc<Link>,
    tag: String,
    probes: ConfirmChannel,
    held: Option<Held>,
    /// The seats that it has failed to take, but that the broker may yet make its own. With no
    /// consumer they would last as long as the connection, and nobody would serve their shares.
    doubtful: BTreeSet<usize>,
    /// When another replica last said that it cannot subscribe to a partition.
    unserved: HashMap<usize, Instant>,
}

/// The consumer of a seat. The broker deletes the queue with it.
type Held = (Channel, Inbox);

impl Seat {
    /// Makes sure that it can take a seat, but takes none. The others would give up its share, and
    /// the start may still have long to wait for another container.
    pub(in crate::container) async fn prepare(
        container: &ContainerContext,
        link: &Arc<Link>,
        partitions: &Arc<Partitions>,
    ) -> Result<Self, Error> {
        let mut seat = Self {
            partitions: Arc::clone(partitions),
            seating: Seating::default(),
            link: Arc::clone(link),
            tag: container.consumer.tag.clone(),
            probes: container.broker.0.publishing.container_channel(),
            held: None,
            doubtful: BTreeSet::new(),
            unserved: HashMap::new(),
        };
        seat.look_round().await?;
        seat.take_and_free(TRIAL_SEAT).await?;
        seat.seating = Seating::default();
        Ok(seat)
    }

    /// Takes a seat if it has none, and otherwise sees who else is there.
    pub(super) async fn keep(&mut self) -> Result<(), Error> {
        // One roll call answers all the news that has come.
        while self.news().now_or_never().is_some() {}
        if self.held.is_none() {
            return self.sit_down().await;
        }
        let called = self.call_roll().await;
        let (seat, answered) = (self.seating.seat, self.seating.is_seated());
        self.seating.sit(seat);
        called?;
        // A policy or a split cluster, which may hide the others as well.
        ensure!(
            answered,
            Refused,
            "its own seat {:?} takes no messages",
            self.partitions.seat_name(seat)
        );
        Ok(())
    }

    /// Whether the broker has only failed to answer in time, with no alarm to explain that.
    pub(super) fn is_slowness(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::Timeout && !self.probes.is_blocked()
    }

    /// Moves into the gap whose share it has.
    pub(super) async fn move_down(&mut self) -> Result<(), Error> {
        if let Some(better) = self.seating.better_seat()
            && let Some(held) = self.try_seat(better).await?
        {
            let former = (self.seating.seat, self.held.replace(held));
            self.seating.sit(better);
            self.vacate(former).await;
        }
        Ok(())
    }

    /// It comes back as a newcomer, since the group may have shrunk by then.
    pub(super) async fn leave(&mut self) {
        let former = (self.seating.seat, self.held.take());
        self.vacate(former).await;
        self.seating = Seating::default();
    }

    /// Tells the others, who would otherwise find out at their next roll call.
    async fn vacate(&mut self, (seat, held): (usize, Option<Held>)) {
        let Some(held) = held else { return };
        self.free(seat, held).await;
        self.tell_the_others(CHANGED).await;
    }

    /// Asks the others to stand in for these partitions, until about its next roll call.
    pub(super) async fn report_unserved(&self, partitions: &[usize]) {
        let numbers: String = partitions.iter().map(|number| format!(" {number}")).collect();
        self.tell_the_others(&format!("{UNSERVED}{numbers}")).await;
    }

    pub(super) fn is_unserved(&self, partition: usize) -> bool {
        let believed = 2 * self.seating.next_roll_call() + ANSWER;
        self.unserved.get(&partition).is_some_and(|said| said.elapsed() < believed)
    }

    async fn tell_the_others(&self, text: &str) {
        // A newcomer may be in a seat that was free at the latest roll call.
        let others = (0..self.seating.roll()).filter(|&other| other != self.seating.seat);
        join_all(others.map(|other| self.send(other, Message::text(text.to_owned())))).await;
    }

    async fn free(&mut self, seat: usize, (channel, _inbox): Held) {
        self.seating.taken.remove(&seat);
        // Closing the channel would delete it too, but perhaps only after the others have looked.
        let _ = timeout(ANSWER, channel.delete_queue(&self.partitions.seat_name(seat))).await;
    }

    /// Leaves it alone if it is another's.
    async fn take_and_free(&mut self, seat: usize) -> Result<(), Error> {
        if let Some(held) = self.try_seat(seat).await? {
            self.free(seat, held).await;
        }
        Ok(())
    }

    /// Takes in what the others send, until one tells of a change or the seat is lost.
    pub(super) async fn news(&mut self) {
        let Some((_, inbox)) = &mut self.held else { return std::future::pending().await };
        while let Ok(ChannelEvent::Delivered(inbound)) = inbox.next().await {
            let text = String::from_utf8_lossy(&inbound.message.body);
            if let Some(numbers) = text.strip_prefix(UNSERVED) {
                let numbers = numbers.split(' ').filter_map(|number| number.parse().ok());
                let known = numbers.filter(|&number| number < self.partitions.queues.len());
                self.unserved.extend(known.map(|number| (number, Instant::now())));
            } else if !text.is_empty() {
                return;
            }
        }
        self.held = None;
    }

    /// The roll call of a replica that has no seat.
    async fn look_round(&mut self) -> Result<(), Error> {
        match self.call_roll().await {
            Err(error) if error.kind() == ErrorKind::AccessRefused => return Err(error),
            // A resource alarm must not keep it from working, so it tries each seat.
            Err(_) => self.seating = Seating { seat: self.seating.seat, ..Seating::default() },
            Ok(()) => {}
        }
        Ok(())
    }

    async fn sit_down(&mut self) -> Result<(), Error> {
        self.look_round().await?;
        for seat in self.seating.clone().vacancies().take(MOST_SEATS) {
            self.held = self.try_seat(seat).await?;
            if self.held.is_some() {
                self.seating.sit(seat);
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::InUse, format_args!("all {MOST_SEATS} seats are taken")))
    }

    /// Gives `None` unless it was free.
    async fn try_seat(&mut self, seat: usize) -> Result<Option<Held>, Error> {
        let held = self.link.channel(Semaphore::MAX_PERMITS).await?;
        self.doubtful.insert(seat);
        let held = self.ask_for(seat, held).await?;
        self.doubtful.remove(&seat);
        Ok(held)
    }

    async fn ask_for(
        &mut self,
        seat: usize,
        (channel, inbox): Held,
    ) -> Result<Option<Held>, Error> {
        let queue = &self.partitions.seat_name(seat);
        let arguments = Queue::classic(queue).arguments;
        let properties =
            Properties { durable: false, exclusive: true, auto_delete: true, arguments };
        let failed = |error: Error| error.context(format_args!("cannot take seat {queue:?}"));
        match channel.declare_queue(queue, &properties).await {
            Err(error) if error.kind() == ErrorKind::InUse => {
                self.seating.taken.insert(seat);
                return Ok(None);
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.seating.unreachable.insert(seat);
                return Ok(None);
            }
            declared => declared.map_err(failed)?,
        }
        let options = ConsumeOptions { queue, tag: &self.tag, ..Default::default() };
        if let Err(error) = channel.consume(options).await {
            // With no consumer it would last as long as the connection.
            let delete = self.link.with_channel(async |channel| channel.delete_queue(queue).await);
            let _ = timeout(ANSWER, delete).await;
            return Err(failed(error));
        }
        Ok(Some((channel, inbox)))
    }

    /// Sends each seat an empty message, which comes back if it is free. Asking about the queues
    /// would put an error in the broker's log for each, taken or not.
    async fn call_roll(&mut self) -> Result<(), Error> {
        let mut asked = 0;
        while asked < self.seating.roll().min(MOST_SEATS) {
            ensure!(!self.probes.is_blocked(), Timeout, "the broker blocks publishing");
            let seats = asked..self.seating.roll();
            asked = seats.end;
            let probes = seats.clone().map(|seat| self.send(seat, Message::default()));
            for (seat, answer) in seats.zip(join_all(probes).await) {
                let refusal = answer?;
                let Seating { taken, unreachable, .. } = &mut self.seating;
                for (set, member) in [(taken, None), (unreachable, Some(ErrorKind::Refused))] {
                    _ = if refusal == member { set.insert(seat) } else { set.remove(&seat) };
                }
            }
        }
        for seat in &self.doubtful & &self.seating.taken {
            self.take_and_free(seat).await?;
        }
        Ok(())
    }

    /// Gives `Unroutable` if the seat is free, and `Refused` if its node is down.
    async fn send(&self, seat: usize, message: Message) -> Result<Option<ErrorKind>, Error> {
        let place = Destination::queue(self.partitions.seat_name(seat));
        match timeout(ANSWER, self.probes.send(place, message)).await {
            Err(_) => Err(self.probes.delay()),
            Ok(Ok(())) => Ok(None),
            Ok(Err(error)) if error.to_string().contains("ACCESS_REFUSED") => Err(error
                .context("replicas find each other only if the user may write to \"amq.default\"")
                .with_kind(ErrorKind::AccessRefused)),
            Ok(Err(error)) => match error.kind() {
                kind @ (ErrorKind::Unroutable | ErrorKind::Refused) => Ok(Some(kind)),
                _ => Err(error),
            },
        }
    }
}
