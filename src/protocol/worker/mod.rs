//! The state machine. This file takes events in; the others each make one kind of decision.

mod dispatch;
mod failures;
mod outcomes;
mod resize;
mod session;
mod stop;
mod trials;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::Instant;

use self::{session::Session, stop::Stop};
use super::{
    Action, Admission, Event, Forget, LongCall, MarkRequest, Notice, Reply, Request, Rules, Share,
    Stalls, Unsettled, UsualCall,
    prefetch::Prefetch,
    schedule::Schedule,
    slots::Slots,
    stalls::Stall,
    suspects::{Ids, Timeouts, Trial},
    unsettled::Receipt,
};
use crate::{amqp::Inbound, telemetry::QueueMeters, topology::Queue};

/// How often to look at what another worker can change: the budget and the isolation.
const POLL: Duration = Duration::from_millis(10);

/// What is here outlives a channel, so the limit on calls and the order of keys hold across a
/// reconnect.
pub(crate) struct Worker {
    rules: Arc<Rules>,
    queue: Queue,
    meters: QueueMeters,
    admission: Admission,
    stalls: Stalls,
    /// `None` between channels.
    session: Option<Box<Session>>,
    opening: bool,
    channels: u32,
    stop: Option<Stop>,
    prefetch: Prefetch,
    schedule: Schedule<Unsettled>,
    slots: Slots,
    /// The emptied batches of calls that have ended, for the next ones.
    batches: Vec<Vec<Unsettled>>,
    trials: Vec<Trial>,
    timeouts: Timeouts,
    /// The delivery for which the broker last timed a consumer out.
    timed_out: Option<Receipt>,
    dispositions: usize,
    /// Since when calls have waited for a suspect to run alone.
    held_up: Option<(Instant, Option<Stall>)>,
    ids: Ids,
    finished: u64,
    out: Output,
}

/// What the machine wants done, and when it wants to be asked again.
#[derive(Default)]
struct Output {
    actions: VecDeque<Action>,
    wake_at: Option<Instant>,
}

impl Output {
    fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn request(&mut self, request: impl Into<Option<Request>>) {
        self.actions.extend(request.into().map(Action::Request));
    }

    fn mark(&mut self, request: impl Into<Option<MarkRequest>>) {
        self.actions.extend(request.into().map(Action::Mark));
    }

    fn report(&mut self, notice: Notice) {
        self.push(Action::Report(notice));
    }

    /// Whether `time` has come. If not, the machine is woken then.
    fn is_due(&mut self, time: Instant, now: Instant) -> bool {
        if time > now {
            self.wake(time);
        }
        time <= now
    }

    fn wake(&mut self, time: Instant) {
        self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
    }
}

/// What a worker has in hand.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Workload {
    /// The deliveries that are not finished. At a stop, with those that have been given back.
    pub(crate) held: usize,
    pub(crate) oldest: Option<Instant>,
    pub(crate) busy_slots: usize,
    /// The deliveries in a listener call.
    pub(crate) in_flight: usize,
    pub(crate) long_call: Option<LongCall>,
    /// The deliveries that it has ever finished.
    pub(crate) finished: u64,
}

impl Worker {
    pub(crate) fn new(
        rules: Arc<Rules>,
        queue: Queue,
        meters: QueueMeters,
        admission: Admission,
        stalls: Stalls,
        usual: UsualCall,
    ) -> Self {
        Self {
            session: None,
            opening: false,
            channels: 0,
            stop: None,
            prefetch: Prefetch::new(&rules, admission.byte_budget()),
            schedule: Schedule::new(rules.is_serial(None)),
            slots: Slots::new(rules.in_flight, usual),
            batches: Vec::new(),
            trials: Vec::new(),
            timeouts: Timeouts::default(),
            timed_out: None,
            dispositions: 0,
            held_up: None,
            ids: Ids::default(),
            finished: 0,
            out: Output::default(),
            rules,
            queue,
            meters,
            admission,
            stalls,
        }
    }

    /// The most deliveries that the broker can have sent it on one channel.
    pub(crate) fn capacity(&self) -> usize {
        // Two consumers overlap while one replaces the other.
        2 * usize::from(self.prefetch.widest()) + 8
    }

    pub(crate) fn deliver(&mut self, inbound: Box<Inbound>, now: Instant) {
        let Some(session) = self.session.as_mut().filter(|session| !session.closing) else {
            return;
        };
        self.meters.received.increment(1);
        session.receive(inbound, &mut self.prefetch, &mut self.out, now);
    }

    pub(crate) fn handle(&mut self, event: Event, now: Instant) {
        match event {
            Event::Opened(facts) => {
                (self.opening, self.channels) = (false, self.channels + 1);
                let session = Session::new(self.channels, facts, &self.rules, &self.prefetch, now);
                self.session = Some(Box::new(session));
            }
            Event::Lost { timed_out } => self.lose_channel(timed_out, now),
            Event::Replied(reply) => self.replied(reply, now),
            Event::Loaded(body) => {
                if let Some(session) = &mut self.session {
                    session.loaded(body);
                }
            }
            Event::SlotFreed => self.slots.release(),
            Event::CallEnded { call, took, frees_slot } => {
                self.end_call(call, took, frees_slot, now)
            }
            Event::Disposed(unsettled, disposed) => self.disposed(*unsettled, disposed, now),
            Event::Counted { id, marks } => self.counted(id, marks, now),
            Event::Stop { finish_buffered } => self.begin_stop(finish_buffered, now),
        }
    }

    /// Decides what to do, and returns when to do so again if nothing happens before.
    pub(crate) fn advance(&mut self, now: Instant) -> Option<Instant> {
        // First, so that its next call waits behind those of other partitions.
        self.pass_on_slots();
        if let Some(session) = &self.session {
            self.schedule.set_serial(self.rules.is_serial(session.facts.single_active));
            self.watch(now);
            self.rescue(now);
            let hungry = self.may_call(now) && self.start_calls(now);
            if self.stop.is_some() {
                self.wind_down(now)
            } else {
                self.resize(hungry, now)
            }
            self.session.iter_mut().for_each(|open| open.flush_if_due(&mut self.out, now));
        } else {
            self.open();
        }
        self.yield_isolation(now);
        self.pass_on_slots().into_iter().for_each(Share::leave_line_if_idle);
        self.out.wake_at.take()
    }

    fn pass_on_slots(&mut self) -> Option<&mut Share> {
        let busy = self.admission.share.as_ref().map(|_| self.busy_slots())?;
        let share = self.admission.share.as_mut()?;
        share.keep(busy);
        Some(share)
    }

    fn busy_slots(&self) -> usize {
        self.rules.in_flight - self.free_slots()
    }

    pub(crate) fn next_action(&mut self) -> Option<Action> {
        self.out.actions.pop_front()
    }

    /// Whether it has stopped.
    pub(crate) fn is_done(&self) -> bool {
        self.stop.is_some() && self.session.is_none() && self.is_quiet()
    }

    pub(crate) fn workload(&self) -> Workload {
        let acks = self.session.as_ref().map(|session| &session.acks);
        let held = acks.map_or(0, |acks| acks.unfinished());
        Workload {
            held: self.stop.as_ref().map_or(held, |stop| stop.returned(held)),
            oldest: acks.and_then(|acks| acks.oldest()).map(|(_, arrived)| arrived),
            busy_slots: self.busy_slots(),
            in_flight: self.slots.deliveries(),
            long_call: self.slots.longest(),
            finished: self.finished,
        }
    }

    /// The settlements that wait for company, for a driver that is about to drop the channel.
    pub(crate) fn abort(&mut self, now: Instant) {
        self.session.iter_mut().for_each(|session| session.flush(&mut self.out, now));
    }

    /// Waits until a channel could lead to progress, since a lost one is charged to its messages.
    fn open(&mut self) {
        let stuck = self.slots.free() == 0 || (self.dispositions > 0 && self.stalls.any());
        if !(stuck || self.opening || self.stop.is_some()) {
            self.opening = true;
            self.out.push(Action::Open);
        }
    }

    fn replied(&mut self, reply: Reply, now: Instant) {
        let Some(session) = &mut self.session else { return };
        if matches!(reply, Reply::Census(_)) != session.subscription.awaits_census() {
            return;
        }
        let (answered, next) = session.subscription.answered();
        self.out.request(next);
        match (answered, reply) {
            (Some(Request::Consume { consumer, .. }), _) => {
                session.last_credit = now;
                if consumer == 1 {
                    self.out.report(Notice::Subscribed);
                }
            }
            (Some(Request::Cancel { .. }), _) => session.forget_former(now),
            (Some(Request::Census), Reply::Census(census)) => self.take_census(census, now),
            (Some(Request::Close { .. }), _) => {
                self.out.report(Notice::Closed);
                self.lose_channel(false, now);
            }
            _ => {}
        }
    }

    /// The broker takes back what the channel held, and none of that may reach the listener.
    fn lose_channel(&mut self, timed_out: bool, now: Instant) {
        self.opening = false;
        self.end_trials(|_| false, now);
        self.schedule.drain();
        let Some(mut session) = self.session.take() else { return };
        self.out.mark(session.watch.retract(Forget::No));
        if timed_out {
            let oldest = session.acks.oldest();
            self.timed_out = oldest.map(|(tag, _)| Receipt { channel: session.number, tag });
        }
        if let Some(stop) = &mut self.stop {
            stop.lose_channel(session.acks.unfinished());
        }
    }

    fn is_quiet(&self) -> bool {
        self.slots.is_idle() && self.dispositions == 0
    }
}
