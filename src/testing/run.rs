//! Plays the broker for a worker's real state machine.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{
    Fate, Report, TestContainer,
    delivery::{inbound, source},
};
use crate::{
    AckMode, Delivery, HeaderValue, Headers, Message,
    amqp::Budget,
    listener::Action::{Throttled, Unavailable},
    message::{FRAGMENT, carried::DEATH},
    protocol::{
        Action, Admission, Call, ChannelFacts, Disposed, Disposition, Event, Gate, Notice, Reply,
        Settlement, Stalls, Unsettled, UsualCall, Worker,
    },
    retry::queues,
    telemetry::QueueMeters,
    topology::QueueFacts,
    util::{PAUSED_CLOCK, after, is_clock_paused},
};

/// How long a message is held for something that is unavailable, before it is reported as waiting.
const PATIENCE: Duration = Duration::from_secs(600);
/// So much of that is not skipped, since only real time can bring back what is outside the test.
const REAL_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Run<'a> {
    container: &'a TestContainer,
    worker: Worker,
    /// For each delivery tag, from 1, which of the messages it is.
    messages: Vec<usize>,
    /// By message and fragment, each with when it was first seen.
    reports: BTreeMap<(usize, i64), (Instant, Report)>,
    /// The worker's clock is this far ahead of tokio's.
    skipped: Duration,
    /// Since when calls have found something unavailable.
    outage: Option<Instant>,
}

impl<'a> Run<'a> {
    pub(super) fn new(container: &'a TestContainer) -> Self {
        let TestContainer { rules, queue, broker, .. } = container;
        let unlimited = || Budget::new(usize::MAX);
        let admission =
            Admission::new(Gate::new(None), None, unlimited(), unlimited(), Arc::default());
        let meters = QueueMeters::unrecorded();
        let mut worker = Worker::new(
            Arc::clone(rules),
            queue.clone(),
            meters,
            admission,
            Stalls::default(),
            UsualCall::default(),
        );
        let source = source(queue.name(), broker, rules.ack_mode == AckMode::Manual);
        let queue = QueueFacts { single_active: Some(true), ..QueueFacts::default() };
        worker
            .handle(Event::Opened(ChannelFacts { source, queue, version: (4, 0) }), Instant::now());
        let (messages, reports, skipped, outage) = Default::default();
        Self { container, worker, messages, reports, skipped, outage }
    }

    pub(super) fn deliver(&mut self, index: usize, message: Message) {
        self.messages.push(index);
        let (queue, tag) = (self.container.queue.name(), self.messages.len() as u64);
        self.worker.deliver(inbound(message, queue, tag, false), self.now());
    }

    fn now(&self) -> Instant {
        Instant::now() + self.skipped
    }

    /// A paused clock is left to jump by itself, so that the listener sees the time pass too.
    async fn skip_to(&mut self, time: Instant) {
        if is_clock_paused() || self.outage.is_some_and(|since| since.elapsed() < REAL_PATIENCE) {
            sleep_until(time - self.skipped).await;
        } else {
            self.skipped += time.saturating_duration_since(self.now());
            tokio::task::yield_now().await;
        }
    }

    pub(super) async fn finish(mut self) -> Vec<Report> {
        loop {
            let wake_at = self.worker.advance(self.now());
            let mut events = Vec::new();
            while let Some(action) = self.worker.next_action() {
                events.extend(self.carry_out(action).await);
            }
            match wake_at.filter(|_| self.worker.workload().held > 0) {
                _ if !events.is_empty() => {}
                Some(time) => self.skip_to(time).await,
                None => return self.reports.into_values().map(|(_, report)| report).collect(),
            }
            let now = self.now();
            events.into_iter().for_each(|event| self.worker.handle(event, now));
        }
    }

    async fn carry_out(&mut self, action: Action) -> Option<Event> {
        match action {
            Action::Call(call) => return Some(self.call(call).await),
            Action::Dispose(unsettled, disposition) => {
                self.dispose(&unsettled, disposition).await;
                return Some(Event::Disposed(unsettled, Disposed::Settle(Settlement::Ack)));
            }
            Action::Request(_) => return Some(Event::Replied(Reply::Done)),
            Action::Report(Notice::Dropped { delivery, error, settlement, .. }) => {
                let fate =
                    if settlement == Settlement::Ack { Fate::Discarded } else { Fate::Rejected };
                self.record(&delivery, |report| report.end(fate, error));
            }
            _ => {}
        }
        None
    }

    async fn call(&mut self, mut call: Call) -> Event {
        let began = Instant::now();
        call.batch.iter().for_each(|one| self.record(&one.delivery, |report| report.attempts += 1));
        self.container.pipeline.call(&mut call.batch).await;
        let mut faults = call.batch.iter().filter_map(|one| one.outcome.as_ref().err());
        let waits = faults.any(|fault| fault.action == Unavailable);
        self.outage = waits.then(|| self.outage.unwrap_or(began));
        for Unsettled { delivery, outcome, .. } in &mut call.batch {
            self.record(delivery, |report| {
                report.error = outcome.as_ref().err().map(|fault| fault.text.clone());
                if let Some(error) = &report.error {
                    assert!(!error.contains(PAUSED_CLOCK), "{error}");
                }
                if let Err(fault) = outcome
                    && matches!(fault.action, Unavailable | Throttled(_))
                    && report.elapsed >= PATIENCE
                {
                    // The worker would hold it for ever, and never come to the next.
                    (report.fate, *outcome) = (Fate::Waiting, Ok(None));
                }
            });
        }
        Event::CallEnded { call, took: began.elapsed(), frees_slot: true }
    }

    async fn dispose(&mut self, unsettled: &Unsettled, disposition: Disposition) {
        let delivery = &unsettled.delivery;
        match disposition {
            Disposition::Reply(_, reply) => {
                self.record(delivery, |report| report.reply = Some(*reply))
            }
            Disposition::Park { error, .. } => self.record(delivery, |report| {
                report.parked = Some(unsettled.copy(&error));
                report.end(Fate::Parked, error);
            }),
            Disposition::Delay { wait, error, .. } => {
                self.skip_to(after(self.now(), wait)).await;
                let queue = queues::delay_queue_name(delivery.queue(), wait);
                let death = Headers::from_iter([("queue", queue.as_str()), ("reason", "expired")]);
                let copy =
                    unsettled.copy(&error).with_header(DEATH, vec![HeaderValue::from(death)]);
                self.deliver(self.index(delivery), copy);
            }
            Disposition::Requeue { .. } | Disposition::Renew => {
                self.record(delivery, |report| report.fate = Fate::Requeued);
            }
        }
    }

    fn index(&self, delivery: &Delivery) -> usize {
        self.messages[delivery.envelope().tag as usize - 1]
    }

    fn record(&mut self, delivery: &Delivery, change: impl FnOnce(&mut Report)) {
        let key = (self.index(delivery), delivery.headers().get_int(FRAGMENT).unwrap_or(0));
        let now = self.now();
        let (began, report) = self.reports.entry(key).or_insert_with(|| {
            let (fate, elapsed) = (Fate::Acked, Duration::ZERO);
            (now, Report { fate, attempts: 0, error: None, parked: None, reply: None, elapsed })
        });
        report.elapsed = now - *began;
        change(report);
    }
}

impl Report {
    fn end(&mut self, fate: Fate, error: String) {
        (self.fate, self.error) = (fate, Some(error));
    }
}
