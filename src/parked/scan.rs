//! One pass over a parking queue.

use futures::future::{OptionFuture, join_all};
use tokio::{sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{Parked, ParkedMessage, Progress, correction, reader::Reader};
use crate::{
    Error, ErrorKind,
    amqp::Inbound,
    error::ensure,
    listener::delivery_count,
    message::carried,
    message::{DELIVERY_COUNT, Destination, Message, unique_id},
    publisher::ConfirmChannel,
    retry::{copy, queues::parking_queue_name},
};

/// The id of the scan that sent a copy. A copy with a high priority can come back ahead of the
/// messages that the scan has yet to read, and must not be taken for one of them.
const SCAN: &str = "x-parked-scan";

/// What to do with the selected messages.
pub(super) enum Job {
    List(mpsc::Sender<Vec<ParkedMessage>>),
    Replay,
    Purge,
}

pub(super) struct Scan {
    /// Its limit counts down.
    parked: Parked,
    parking_queue: String,
    job: Job,
    channel: ConfirmChannel,
    id: String,
    stop: CancellationToken,
    progress: Progress,
    /// Once one message has gone to the back of the queue, the rest follow it to keep their order.
    renewing: bool,
    /// The name is not a queue's. It may be a consumer group's.
    no_queue: Option<Error>,
    /// Why a correction failed. Nothing is selected after that.
    uncorrected: Option<Error>,
}

/// One delivery of a page.
struct Entry {
    tag: u64,
    message: Message,
    selected: Option<ParkedMessage>,
    renew: bool,
    /// It has been purged, or a copy of it is confirmed.
    done: bool,
}

impl Scan {
    /// Runs in a task of its own, since abandoning a page would charge its messages again.
    pub(super) async fn run(parked: Parked, job: Job) -> Result<Progress, Error> {
        let verb = match job {
            Job::List(_) => "list",
            Job::Replay => "replay",
            Job::Purge => "purge",
        };
        let what = format!("cannot {verb} the parked messages of {:?}", parked.queue);
        let (tasks, stop) =
            (parked.broker.0.containers.clone(), parked.broker.0.closing.child_token());
        let _stop_on_drop = stop.clone().drop_guard();
        let parking_queue =
            parked.parking_queue.clone().unwrap_or_else(|| parking_queue_name(&parked.queue));
        let (id, progress) = (unique_id(), Progress::default());
        let channel = parked.broker.0.publishing.container_channel();
        let scan = Self {
            parked,
            channel,
            parking_queue,
            job,
            id,
            stop,
            progress,
            renewing: false,
            no_queue: None,
            uncorrected: None,
        };
        match tasks.spawn(scan.finish()).await.map_err(|error| error.try_into_panic()) {
            Ok(outcome) => outcome,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            Err(Err(_)) => Err(Error::new(ErrorKind::Closed, "the runtime is shutting down")),
        }
        .map_err(|error| error.context(what))
    }

    async fn finish(mut self) -> Result<Progress, Error> {
        let prepared = self.stop.clone().run_until_cancelled_owned(self.prepare()).await;
        self.progress.total = prepared.unwrap_or_else(|| Err(closed()))?.into();
        (self.parked.on_progress)(self.progress);
        if self.progress.total > 0 {
            let (broker, queue) = (self.parked.broker.clone(), self.parking_queue.clone());
            let mut reader = Reader::open(&broker, &queue).await?;
            let outcome = self.read(&mut reader).await;
            outcome.and(reader.close().await)?;
        }
        self.uncorrected.map_or(Ok(self.progress), Err)
    }

    /// Counts the messages, and finds out before any is read whether the scan could not finish.
    async fn prepare(&mut self) -> Result<u32, Error> {
        self.look_in_group().await;
        let Parked { broker, queue, parking_queue, .. } = &self.parked;
        ensure!(
            *queue != self.parking_queue,
            InvalidInput,
            "a queue cannot be its own parking queue"
        );
        let missing = |error: &Error| error.kind() == ErrorKind::NotFound;
        let total = match broker.queue_info(&self.parking_queue).await {
            // It is declared at first need.
            Err(error) if missing(&error) && parking_queue.is_none() => {
                return broker.queue_info(queue).await.map(|_| 0);
            }
            info => info?.messages,
        };
        if total == 0 {
            return Ok(0);
        }
        if matches!(self.job, Job::Replay) {
            self.no_queue = broker.queue_info(queue).await.err().filter(missing);
        }
        // No queue has an empty name, so this comes back if publishing works.
        match self.send("", Message::default()).await {
            Err(error) if error.kind() != ErrorKind::Unroutable => {
                Err(error.context("reading is safe only while copies can be published"))
            }
            _ => Ok(total),
        }
    }

    /// A partition has no parking queue of its own. A wrong guess at its group does no harm, since
    /// only the messages that name the queue are then selected.
    async fn look_in_group(&mut self) {
        let Parked { broker, queue, parking_queue, .. } = &mut self.parked;
        let Some((group, number)) = queue.rsplit_once(['.', '-']) else { return };
        let (own, shared) = (&self.parking_queue, parking_queue_name(group));
        if parking_queue.is_none()
            && number.parse::<u16>().is_ok()
            && broker.queue_info(own).await.is_err_and(|it| it.kind() == ErrorKind::NotFound)
            && broker.queue_info(&shared).await.is_ok()
        {
            self.parking_queue.clone_from(parking_queue.insert(shared));
            self.parked.unmarked = false;
        }
    }

    async fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
        while self.progress.scanned < self.progress.total
            && (self.parked.limit > 0 || self.renewing)
        {
            if self.stop.is_cancelled() {
                return Err(closed());
            }
            let page = reader.page(self.progress.total - self.progress.scanned).await?;
            if page.is_empty() {
                break;
            }
            let mut page: Vec<_> = page.into_iter().map(|inbound| self.examine(inbound)).collect();
            let acted = self.act(&mut page).await;
            let renewed = self.renew(&mut page).await;
            let done: Vec<_> =
                page.iter().filter(|entry| entry.done).map(|entry| entry.tag).collect();
            reader.ack(&done);
            (self.parked.on_progress)(self.progress);
            acted.and(renewed)?;

            if let Job::List(pages) = &self.job {
                let selected = page.into_iter().filter_map(|entry| entry.selected).collect();
                let sent = self.stop.run_until_cancelled(pages.send(selected)).await;
                sent.and_then(Result::ok).ok_or_else(closed)?;
            }
        }
        Ok(())
    }

    fn examine(&mut self, Inbound { envelope, mut message, .. }: Inbound) -> Entry {
        let charged = delivery_count(&envelope, &message) > 0;
        // These count readings of the parking queue, and are no part of the message's history.
        if charged || message.headers.get_int(DELIVERY_COUNT) == Some(0) {
            message.headers.remove(DELIVERY_COUNT);
        }
        if envelope.redelivered {
            message.headers.remove(carried::ACQUIRED_COUNT);
        }
        // A message that cannot be unpacked is passed on as it is.
        let _ = copy::unpack(&mut message);
        let sender = message.headers.remove(SCAN);
        let mut entry =
            Entry { tag: envelope.tag, message, selected: None, renew: charged, done: false };
        if sender.is_none_or(|sender| sender.as_str() != Some(&self.id)) {
            self.progress.scanned += 1;
            self.renewing |= charged;
            entry.renew = self.renewing;
            let unmarked = self.parked.unmarked || self.parked.parking_queue.is_none();
            entry.selected = ParkedMessage::read(&entry.message, &self.parked.queue, unmarked)
                .filter(|parked| self.parked.limit > 0 && self.parked.selects(parked))
                .and_then(|parked| self.correct(parked));
            self.parked.limit -= u64::from(entry.selected.is_some());
        }
        entry
    }

    /// A failure does not end the scan at once, so that what stays parked keeps its order.
    fn correct(&mut self, parked: ParkedMessage) -> Option<ParkedMessage> {
        let Some(correct) = &self.parked.correction else { return Some(parked) };
        correction::apply(correct, parked)
            .map_err(|error| (self.uncorrected, self.parked.limit) = (Some(error), 0))
            .ok()
    }

    /// Does the job for the selected messages.
    async fn act(&mut self, page: &mut [Entry]) -> Result<(), Error> {
        let queue = &self.parked.queue;
        let outcome = match self.job {
            Job::List(_) => {
                self.progress.matched += count(page, |entry| entry.selected.is_some());
                return Ok(());
            }
            Job::Replay => {
                let mut selected = page.iter().filter_map(|entry| entry.selected.as_ref());
                if selected.any(|parked| parked.queue() == queue) {
                    self.no_queue.clone().map_or(Ok(()), Err)?;
                }
                let replay = |parked: &ParkedMessage| (parked.queue().to_owned(), parked.replay());
                self.send_all(page, |entry| entry.selected.as_ref().map(replay)).await
            }
            Job::Purge => {
                page.iter_mut().for_each(|entry| entry.done = entry.selected.is_some());
                Ok(())
            }
        };
        self.progress.matched += count(page, |entry| entry.done);
        outcome
    }

    /// A client cannot read a queue's delivery limit, so no message is returned to it a second
    /// time.
    async fn renew(&self, page: &mut [Entry]) -> Result<(), Error> {
        let copy = |entry: &Entry| {
            (entry.renew && !entry.done)
                .then(|| (self.parking_queue.clone(), copy::renewal(entry.message.clone())))
        };
        self.send_all(page, copy).await
    }

    /// Sends each copy to its queue, in order and without waiting in between, and marks those that
    /// are confirmed.
    async fn send_all(
        &self,
        page: &mut [Entry],
        copy: impl Fn(&Entry) -> Option<(String, Message)>,
    ) -> Result<(), Error> {
        let copies: Vec<_> = page.iter().map(copy).collect();
        if copies.iter().all(Option::is_none) {
            return Ok(());
        }
        let frame_max = self.channel.frame_max().await?;
        let send = async |(queue, copy): (String, Message)| {
            self.send(&queue, copy::fit(copy.with_header(SCAN, &self.id), frame_max)?).await
        };
        let sends: Vec<_> =
            copies.into_iter().map(|copy| OptionFuture::from(copy.map(send))).collect();
        let mut outcome = Ok(());
        for (entry, sent) in page.iter_mut().zip(join_all(sends).await) {
            entry.done |= matches!(sent, Some(Ok(())));
            outcome = outcome.and(sent.unwrap_or(Ok(())));
        }
        outcome
    }

    async fn send(&self, queue: &str, message: Message) -> Result<(), Error> {
        let broker = &self.parked.broker;
        let channel = &self.channel;
        timeout(broker.settings().timeout, channel.send(Destination::queue(queue), message))
            .await
            .unwrap_or_else(|_| Err(channel.delay()))
    }
}

fn count(page: &[Entry], test: impl Fn(&Entry) -> bool) -> u64 {
    page.iter().filter(|entry| test(entry)).count() as u64
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the broker handle is closed")
}
