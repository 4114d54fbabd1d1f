//! A replica's seat in its consumer group: an exclusive queue, which ends with its connection.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use tokio::{sync::Semaphore, time::timeout};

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
/// More replicas than this are taken for a fault.
const MOST_SEATS: usize = 4096;

pub(in crate::container) struct Seat {
    pub(super) partitions: Partitions,
    pub(super) seating: Seating,
    link: Arc<Link>,
    tag: String,
    probes: ConfirmChannel,
    /// The broker deletes the queue with this consumer.
    held: Option<(Channel, Inbox)>,
}

impl Seat {
    /// Takes the first seat that is free.
    pub(in crate::container) async fn take(
        container: &ContainerContext,
        link: &Arc<Link>,
        partitions: &Partitions,
    ) -> Result<Self, Error> {
        let mut seat = Self {
            partitions: partitions.clone(),
            seating: Seating::default(),
            link: Arc::clone(link),
            tag: container.consumer.tag.clone(),
            probes: container.broker.0.publishing.container_channel(),
            held: None,
        };
        seat.sit_down().await?;
        Ok(seat)
    }

    /// Takes a seat if it has none, and otherwise moves into a gap if it is the one to do so.
    pub(super) async fn keep(&mut self) -> Result<(), Error> {
        if self.held.is_none() {
            return self.sit_down().await;
        }
        self.call_roll().await?;
        let former = self.seating.seat;
        if let Some(better) = self.seating.better_seat()
            && self.try_seat(better).await?
        {
            self.seating.taken.remove(&former);
        }
        Ok(())
    }

    /// It comes back as a newcomer, since the group may have shrunk by then.
    pub(super) fn leave(&mut self) {
        (self.held, self.seating) = Default::default();
    }

    /// Discards the others' probes, until the seat is lost.
    pub(super) async fn lost(&mut self) {
        let Some((_, inbox)) = &mut self.held else { return std::future::pending().await };
        while let Ok(ChannelEvent::Delivered(_)) = inbox.next().await {}
        self.held = None;
    }

    async fn sit_down(&mut self) -> Result<(), Error> {
        match self.call_roll().await {
            Err(error) if error.kind() == ErrorKind::AccessRefused => return Err(error),
            // A resource alarm must not keep it from working, so it tries each seat.
            Err(_) => self.seating.taken.clear(),
            Ok(()) => {}
        }
        for seat in self.seating.clone().vacancies().take(MOST_SEATS) {
            if self.try_seat(seat).await? {
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::InUse, format_args!("all {MOST_SEATS} seats are taken")))
    }

    /// Returns whether it was free. If so, the former one is given up.
    async fn try_seat(&mut self, seat: usize) -> Result<bool, Error> {
        let queue = &self.partitions.seat_name(seat);
        let arguments = Queue::classic(queue).arguments;
        let properties =
            Properties { durable: false, exclusive: true, auto_delete: true, arguments };
        let (channel, inbox) = self.link.channel(Semaphore::MAX_PERMITS).await?;
        let failed = |error: Error| error.context(format_args!("cannot take seat {queue:?}"));
        match channel.declare_queue(queue, &properties).await {
            // The second is for a queue whose node is down.
            Err(error) if matches!(error.kind(), ErrorKind::InUse | ErrorKind::NotFound) => {
                self.seating.taken.insert(seat);
                return Ok(false);
            }
            declared => declared.map_err(failed)?,
        }
        let options = ConsumeOptions { queue, tag: &self.tag, ..Default::default() };
        if let Err(error) = channel.consume(options).await {
            // With no consumer it would last as long as the connection.
            let _ = self.link.with_channel(async |other| other.delete_queue(queue).await).await;
            return Err(failed(error));
        }
        self.held = Some((channel, inbox));
        self.seating.sit(seat);
        Ok(true)
    }

    /// Sends each seat an empty message, which comes back if it is free. Asking about the queues
    /// would put an error in the broker's log for each, taken or not.
    async fn call_roll(&mut self) -> Result<(), Error> {
        let mut asked = 0;
        while asked < self.seating.roll().min(MOST_SEATS) {
            ensure!(!self.probes.is_blocked(), Timeout, "the broker blocks publishing");
            let seats = asked..self.seating.roll();
            asked = seats.end;
            let answers = join_all(seats.clone().map(|seat| self.is_taken(seat))).await;
            for (seat, taken) in seats.zip(answers) {
                if taken? {
                    self.seating.taken.insert(seat);
                } else {
                    self.seating.taken.remove(&seat);
                }
            }
        }
        Ok(())
    }

    async fn is_taken(&self, seat: usize) -> Result<bool, Error> {
        let place = Destination::queue(self.partitions.seat_name(seat));
        match timeout(ANSWER, self.probes.send(place, Message::default())).await {
            Err(_) => Err(self.probes.delay()),
            Ok(Err(error)) if error.to_string().contains("ACCESS_REFUSED") => Err(error
                .context("replicas find each other only if the user may write to \"amq.default\"")
                .with_kind(ErrorKind::AccessRefused)),
            Ok(Err(error)) if error.kind() == ErrorKind::Unroutable => Ok(false),
            // A queue that refuses the message is there too.
            Ok(Err(error)) if error.kind() != ErrorKind::Refused => Err(error),
            Ok(_) => Ok(true),
        }
    }
}
