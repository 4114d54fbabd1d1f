//! The invariants. The audit sees what the listener and the broker see, and of a machine only the
//! workload that health shows.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use model::ChannelId;

use super::{
    Time,
    broker::Channel,
    dependency::Firsts,
    driver::WorkerId,
    scenario::{BYTE_BUDGET, Behaviour, Fault, LARGE, Listener, Message, Scenario, number},
    world::{Verdict, World},
};
use crate::protocol::{Call, Subject, Unsettled};

const MOST_CRASHES: u32 = 10;
/// A stop with no call running takes no longer, beside the time that the broker takes.
const PROMPT_STOP: Duration = Duration::from_millis(800);
const LONGEST_HOARDING: Duration = Duration::from_secs(10);

macro_rules! check {
    ($condition:expr, $($text:tt)+) => {
        if !$condition {
            return Err(format!($($text)+));
        }
    };
}
pub(super) use check;

#[derive(Clone, Debug, Default)]
struct Record {
    handled: bool,
    parked: bool,
    /// It has failed for good, or a copy of it is on its way, so it has given up its place.
    set_aside: bool,
    /// Copies that have gone to the back of the queue, whose originals may be acked.
    renewals: u32,
    deleted: bool,
    crashes: u32,
    /// Its call has failed when it had used half of the usual delivery limit.
    failed_near_limit: bool,
    raced_cancel: bool,
    /// It was unacked on a channel whose connection died.
    interrupted: bool,
}

impl Record {
    fn has_left_its_place(&self) -> bool {
        self.handled || self.set_aside || self.deleted
    }
}

struct Running {
    worker: WorkerId,
    message: usize,
    /// Its channel is, as far as the broker knows.
    connected: bool,
}

pub(super) struct Audit {
    records: Vec<Record>,
    /// The messages of each key, from the first that may still have its place.
    lines: BTreeMap<usize, VecDeque<usize>>,
    running: Vec<Running>,
    /// How often a process was killed or cut off while it held a mark, and ran no other call. The
    /// broker cannot tell the two apart.
    killed_alone: BTreeMap<Subject, u32>,
    /// How many of each queue's have been seen.
    deletions: Vec<usize>,
    /// A message has killed a process.
    crashed: bool,
    /// The calls of messages that had been handled or parked.
    pub(super) repeats: usize,
    /// Messages have used half of a limit that can be reached, and a channel has been lost since.
    /// From there on, keeping them from deletion comes before their order.
    near_limit: bool,
    /// A stop has had to send messages to the back of the queue.
    renewing: bool,
    /// When the single active consumer last changed.
    activated: Time,
    pub(super) progressed: Time,
    pub(super) firsts: Firsts,
}

impl Audit {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let mut lines = BTreeMap::<_, VecDeque<_>>::new();
        for message in 0..scenario.messages.len() {
            scenario.key(message).inspect(|&key| lines.entry(key).or_default().push_back(message));
        }
        Self {
            records: vec![Record::default(); scenario.messages.len()],
            lines,
            running: Vec::new(),
            killed_alone: BTreeMap::new(),
            deletions: vec![0; scenario.queues()],
            crashed: false,
            repeats: 0,
            near_limit: false,
            renewing: false,
            activated: Time::ZERO,
            progressed: Time::ZERO,
            firsts: Firsts::default(),
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.records.iter().rev().all(|record| record.handled || record.parked || record.deleted)
    }

    fn note_count(&mut self, scenario: &Scenario, count: u32) {
        self.near_limit |= !scenario.unlimited
            && !scenario.queue.single_active
            && count >= 10
            && (scenario.has_fault(Fault::is_abrupt) || self.crashed);
    }

    pub(super) fn called(
        &mut self,
        scenario: &Scenario,
        worker: WorkerId,
        call: &Call,
        connected: bool,
    ) -> Verdict {
        let before = self.running.len();
        for delivery in call.batch.iter().map(|one| &one.delivery) {
            let message = number(delivery);
            self.note_count(scenario, delivery.delivery_count());
            let Record { handled, parked, interrupted, .. } = self.records[message];
            if (handled || parked) && scenario.group.is_some() {
                check!(
                    interrupted,
                    "{message} was called again, though no connection died with it"
                );
                self.repeats += 1;
            }
            if let Some(key) = scenario.key(message).filter(|_| connected) {
                let same_key = |other: usize| scenario.key(other) == Some(key);
                let mut others = self.running[..before].iter();
                if let Some(other) = others.find(|other| {
                    same_key(other.message) && (other.connected || other.worker == worker)
                }) {
                    return Err(format!("{message} overlaps {}", other.message));
                }
                let in_this_call =
                    |other| self.running[before..].iter().any(|it| it.message == other);
                let gone = |other: usize| self.records[other].has_left_its_place();
                let line = self.lines.get_mut(&key).expect("each key has a line");
                while line.front().is_some_and(|&first| gone(first)) {
                    line.pop_front();
                }
                let mut ahead = line.iter().copied().take_while(|&earlier| earlier < message);
                let overtaken = ahead.find(|&earlier| !(gone(earlier) || in_this_call(earlier)));
                // An inherited count cannot be told from one that was earned here, so no sort can
                // undo what a lost channel does to such messages. A renewed one has lost its place.
                let unsortable = !scenario.queue.single_active
                    && scenario.messages.iter().any(|message| message.inherited)
                    && scenario.has_fault(Fault::is_abrupt);
                let excused = self.near_limit
                    || unsortable
                    || self.records[message].set_aside
                    || self.records[message].raced_cancel && !scenario.queue.single_active
                    || self.renewing;
                if let Some(earlier) = overtaken.filter(|_| !excused) {
                    return Err(format!("{message} overtook {earlier}"));
                }
            }
            self.running.push(Running { worker, message, connected });
        }
        Ok(())
    }

    pub(super) fn returned(&mut self, worker: WorkerId, call: &Call, now: Time) {
        for one in &call.batch {
            let message = number(&one.delivery);
            let running =
                self.running.iter().position(|it| (it.worker, it.message) == (worker, message));
            self.running.remove(running.expect("it was called"));
            self.records[message].failed_near_limit |=
                one.outcome.is_err() && one.delivery.delivery_count() >= 10;
            if one.outcome.is_ok() && !std::mem::replace(&mut self.records[message].handled, true) {
                self.progressed = now;
            }
        }
    }

    pub(super) fn set_aside(&mut self, message: usize, renewal: bool) {
        self.renewing |= renewal;
        self.records[message].set_aside = true;
    }

    /// A message that is published just now goes back ahead of the buffer. That shows if the
    /// buffer goes back too, which takes a crash or a lost connection.
    pub(super) fn cancelled_to_drain(&mut self, scenario: &Scenario, now: Time) {
        for (record, message) in self.records.iter_mut().zip(&scenario.messages) {
            record.raced_cancel |=
                now.checked_sub(message.sent).is_some_and(|age| age <= scenario.latency * 4);
        }
    }

    pub(super) fn renewed(&mut self, message: usize) {
        self.records[message].renewals += 1;
    }

    pub(super) fn parked(
        &mut self,
        scenario: &Scenario,
        unsettled: &Unsettled,
        excused: bool,
        now: Time,
    ) -> Verdict {
        let (message, count) = (number(&unsettled.delivery), unsettled.delivery.delivery_count());
        self.note_count(scenario, count);
        let alone =
            self.killed_alone.get(&Subject::Alone(unsettled.fingerprint())).copied().unwrap_or(0);
        let record = &mut self.records[message];
        (record.parked, self.progressed) = (true, now);
        let guilty = matches!(scenario.messages[message].behaviour, Behaviour::Hopeless)
            || record.crashes > 0 && record.crashes + alone >= 3
            // A worker that comes back erases its marks, so lost connections alone convict nobody.
            || alone >= 3 && (scenario.has_fault(|it| matches!(it, Fault::Kill(_))) || self.crashed);
        // Deploys alone use up a limit only where one consumer must take a whole buffer each time,
        // or where they go on to interrupt a message near it that waits for a retry or a permit.
        let charged = scenario.queue.single_active
            || self.records.iter().any(|it| it.failed_near_limit)
            || scenario.dependency.rate.is_some()
            || scenario.has_fault(Fault::is_abrupt)
            || scenario.messages.iter().any(|message| {
                matches!(message.behaviour, Behaviour::Killer | Behaviour::KillerOnRetry)
            });
        let doomed =
            !scenario.unlimited && charged && count >= 16 && !scenario.messages[message].inherited;
        check!(guilty || doomed || excused, "{message} was parked, though it never failed");
        Ok(())
    }

    pub(super) fn removed(&mut self, message: usize) -> Verdict {
        let Record { handled, parked, renewals, .. } = self.records[message];
        check!(
            handled || parked || renewals > 0,
            "{message} was acked with nothing to show for it"
        );
        Ok(())
    }

    pub(super) fn crashed(&mut self, scenario: &Scenario, killer: usize, now: Time) -> Verdict {
        self.records[killer].crashes += 1;
        (self.crashed, self.progressed) = (true, now);
        // A worker that loses its connection gives up the evidence, to be sure of blaming nobody.
        let cuts =
            scenario.faults.iter().filter(|(_, it)| matches!(it, Fault::Cut(_) | Fault::Outage));
        let (crashes, most) =
            (self.records[killer].crashes, MOST_CRASHES * (1 + cuts.count() as u32));
        check!(crashes <= most, "{killer} has caused {crashes} crashes");
        Ok(())
    }

    /// The process has ended, and had not taken back these marks.
    pub(super) fn died(&mut self, replica: usize, marks: Vec<Subject>) {
        let calls = self.running.extract_if(.., |it| it.worker.replica == replica).count();
        self.note_marks(calls, marks);
    }

    pub(super) fn cut_off(&mut self, replica: usize, marks: Vec<Subject>) {
        let running = self.running.iter_mut().filter(|it| it.worker.replica == replica);
        let calls = running.map(|running| running.connected = false).count();
        self.note_marks(calls, marks);
    }

    /// The channel's connection has died.
    pub(super) fn interrupted(&mut self, channel: &Channel) {
        for &message in channel.unacked.values().filter(|_| !channel.closed) {
            self.records[message].interrupted = true;
        }
    }

    fn note_marks(&mut self, calls: usize, marks: Vec<Subject>) {
        for mark in marks.into_iter().filter(|_| calls <= 1) {
            *self.killed_alone.entry(mark).or_default() += 1;
        }
    }
}

impl Fault {
    fn is_abrupt(self) -> bool {
        matches!(self, Self::Kill(_) | Self::Cut(_) | Self::Outage)
    }
}

impl World {
    /// `active` was the single active consumer before this step, and `dropped` says whether the
    /// step was the end of a dead connection.
    pub(super) fn check_queue(
        &mut self,
        index: usize,
        active: Option<(ChannelId, u32)>,
        dropped: bool,
    ) -> Verdict {
        let (scenario, queue) = (&self.scenario, &self.broker.queues[index].model);
        for &message in &queue.deleted()[self.audit.deletions[index]..] {
            let record = &mut self.audit.records[message as usize];
            record.deleted = true;
            // On someone else's queue, no client can help what dead connections do to a count.
            let helpless = !scenario.unlimited && dropped && scenario.has_fault(Fault::is_abrupt);
            // Nor can it help a message that one return deletes, if that is sent as its consumer
            // leaves: just published, or to a standby that has just become active.
            let Message { inherited, sent, .. } = scenario.messages[message as usize];
            let sent = sent.max(self.audit.activated);
            let helpless = helpless || (inherited && self.now - sent <= scenario.latency * 4);
            check!(record.handled || record.parked || helpless, "{message} was deleted");
        }
        self.audit.deletions[index] = queue.deleted().len();

        if queue.active() != active {
            self.audit.activated = self.now;
        }
        if let Some((channel, _)) = active.filter(|_| queue.active() != active) {
            let closed = self.broker.open_channels(index).all(|it| it.id != channel);
            let fragile = !scenario.unlimited
                && (self.audit.renewing
                    || scenario.messages.iter().any(|message| message.inherited));
            check!(closed || fragile, "the single active consumer moved without cause");
            self.note_move(index)?;
        }
        Ok(())
    }

    pub(super) fn check_worker(&mut self, id: WorkerId) -> Verdict {
        let (now, replica) = (self.now, &mut self.replicas[id.replica]);
        let used = replica.budget.used();
        check!(used <= BYTE_BUDGET + LARGE, "{used} bytes are in memory");
        let Some(place) = replica.place_of(id) else { return Ok(()) };
        let driver = &mut replica.workers[place];
        let workload = driver.workload;
        let connected = driver.channel.is_some_and(|channel| !self.broker.channels[channel].silent);
        let since =
            |state: &mut Option<Time>, holds: bool| *state = holds.then(|| state.unwrap_or(now));
        let working = connected && driver.stopping.is_none();
        // It may keep what its slots and its next call need. While a suspect runs alone it keeps its
        // retries too, and health says so.
        // It also keeps the messages that wait for a retry, and a few to probe with.
        let failed = driver.failed.len() + if replica.gate.circuit_open() { 4 } else { 0 };
        let needed = (workload.busy_slots + 1) * replica.rules.call_size() + failed;
        since(&mut driver.hoarding, working && workload.held > needed && !driver.stalls.any());
        since(&mut driver.idle, working && workload.held + workload.in_flight == 0);
        let untried = workload.held > 0 && workload.in_flight == 0 && driver.failed.is_empty();
        since(&mut driver.waiting, working && untried);

        let calling = || self.audit.running.iter().any(|running| running.worker == id);
        if let Some(since) = driver.stopping.filter(|_| connected && !calling()) {
            // Near a delivery limit, it may first have to park what it holds.
            let since =
                if self.scenario.unlimited { since } else { since.max(self.audit.progressed) };
            let prompt = now - since <= PROMPT_STOP + self.scenario.latency * 30;
            check!(prompt || self.scenario.finish_buffered, "a stop lingers");
        }
        Ok(())
    }

    /// No worker keeps deliveries waiting while another has nothing to do.
    pub(super) fn check_sharing(&self) -> Verdict {
        let Scenario { queue, unlimited, listener, prefetch, .. } = &self.scenario;
        if queue.single_active
            || !unlimited
            || prefetch.is_some()
            || matches!(listener, Listener::Keyed(_))
        {
            return Ok(());
        }
        let live =
            |channel: Option<usize>| channel.is_some_and(|it| !self.broker.channels[it].silent);
        let drivers = self.replicas.iter().flat_map(|replica| &replica.workers);
        let mut drivers = drivers.filter(|driver| live(driver.channel));
        let long =
            |since: Option<Time>| since.is_some_and(|since| self.now - since > LONGEST_HOARDING);
        let hoarder = drivers.clone().find(|driver| long(driver.hoarding));
        if let (Some(hoarder), true) = (hoarder, drivers.any(|driver| long(driver.idle))) {
            return Err(format!("{:?} hoards", hoarder.id));
        }
        Ok(())
    }
}
