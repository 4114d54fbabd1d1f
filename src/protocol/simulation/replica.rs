//! A process, and the driver of its workers' state machines.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use model::{Kind, Version};
use tokio_util::sync::CancellationToken;

use super::{
    Time,
    broker::{BrokerStep, Frame},
    dependency::Usage,
    scenario::{BYTE_BUDGET, Behaviour, LARGE, Regression, Scenario, number},
    world::{Step, Verdict, World},
};
use crate::{
    Destination, HeaderValue, Headers, Message, Queue,
    amqp::{Budget, Envelope, Inbound, Spilled},
    listener::{self, Fault, Source},
    message::carried::{ACQUIRED_COUNT, DEATH, DELIVERY_COUNT},
    protocol::{
        Action, Admission, Call, ChannelFacts, Disposed, Disposition, Event, Gate, Isolation,
        MarkRequest, Marks, Reply, Rules, Settlement, Stalls, Subject, Unsettled, UsualCall,
        Worker,
    },
    telemetry::QueueMeters,
    topology::QueueFacts,
};

const RESTART: Duration = Duration::from_millis(200);
const LARGE_BODY: Bytes = Bytes::from_static(&[0; LARGE]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WorkerId {
    pub(super) replica: usize,
    number: u32,
}

pub(super) struct Replica {
    pub(super) rules: Arc<Rules>,
    pub(super) gate: Gate,
    pub(super) usage: Usage,
    isolation: Arc<Isolation>,
    pub(super) budget: Budget,
    unpacked: Budget,
    pub(super) workers: Vec<Driver>,
    leaving: Option<Leaving>,
    /// It can open no connection before this.
    offline_until: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Leaving {
    ForNewProcess,
    ForNewWorkers,
}

pub(super) struct Driver {
    pub(super) id: WorkerId,
    pub(super) machine: Worker,
    pub(super) stalls: Stalls,
    pub(super) channel: Option<usize>,
    alarm: Option<Time>,
    cancelled: CancellationToken,
    /// The marks of a channel that it does not yet know to be lost.
    stranded: Vec<Subject>,
    /// Since when it has been stopping with no call running.
    pub(super) stopping: Option<Time>,
    /// Since when it has had deliveries that wait, or nothing at all.
    pub(super) hoarding: Option<Time>,
    pub(super) idle: Option<Time>,
    /// The messages whose latest call here has failed.
    pub(super) failed: BTreeSet<usize>,
    /// The ids of the marks that it has placed, which their calls share.
    marked: BTreeSet<u64>,
}

#[derive(Debug)]
pub(super) enum WorkerStep {
    Alarm,
    Stop,
    Open,
    /// From the broker, on this channel.
    Received(usize, Box<Self>),
    Delivered(model::Delivery),
    Replied(Reply),
    Counted(u64, u32),
    Loaded(usize),
    Lost(usize),
    CallEnds(Box<Call>, Duration),
    /// The copy reaches the broker, and then its confirm reaches the worker.
    Stored(Box<Unsettled>, Disposition),
    Confirmed(Box<Unsettled>),
}

impl Replica {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let rules = Arc::new(scenario.rules());
        Self {
            gate: Gate::new(rules.circuit_breaker),
            usage: Usage::default(),
            rules,
            isolation: Arc::default(),
            budget: Budget::new(BYTE_BUDGET),
            unpacked: Budget::new(usize::MAX),
            workers: Vec::new(),
            leaving: None,
            offline_until: Time::ZERO,
        }
    }
}

impl World {
    pub(super) fn start(&mut self, index: usize, process: bool) -> Verdict {
        if process {
            self.replicas[index] = Replica::new(&self.scenario);
        }
        self.replicas[index].leaving = None;
        (0..self.scenario.workers).try_for_each(|_| self.add_worker(index))
    }

    fn add_worker(&mut self, index: usize) -> Verdict {
        self.workers_made += 1;
        let id = WorkerId { replica: index, number: self.workers_made };
        let Replica { rules, gate, isolation, budget, unpacked, workers, .. } =
            &mut self.replicas[index];
        let admission = Admission::new(
            gate.clone(),
            rules.rate_limit.clone(),
            budget.clone(),
            unpacked.clone(),
            isolation.clone(),
        );
        let stalls = Stalls::default();
        let (queue, meters) = (Queue::from("q"), QueueMeters::unrecorded());
        let machine = Worker::new(
            rules.clone(),
            queue,
            meters,
            admission,
            stalls.clone(),
            UsualCall::default(),
        );
        let (channel, alarm, cancelled, stranded, stopping, hoarding, idle) = Default::default();
        workers.push(Driver {
            id,
            machine,
            stalls,
            channel,
            alarm,
            cancelled,
            stranded,
            stopping,
            hoarding,
            idle,
            failed: BTreeSet::new(),
            marked: BTreeSet::new(),
        });
        self.advance(id, None)
    }

    pub(super) fn stop(&mut self, index: usize, leaving: Leaving) {
        let replica = &mut self.replicas[index];
        if !replica.workers.is_empty() && replica.leaving.replace(leaving).is_none() {
            for id in replica.workers.iter().map(|driver| driver.id).collect::<Vec<_>>() {
                self.at(self.now, Step::Worker(id, WorkerStep::Stop));
            }
        }
    }

    pub(super) fn kill(&mut self, index: usize) {
        if std::mem::take(&mut self.replicas[index].workers).is_empty() {
            return;
        }
        self.audit.died(index, self.held_marks(index));
        self.drop_connection(index, Duration::ZERO);
        self.within(RESTART, Step::Start { replica: index, process: true });
    }

    /// Each side notices after at least `least`, and at most `spread` more.
    pub(super) fn cut(&mut self, index: usize, least: Duration, spread: Duration) {
        let noticed = self.now + least + self.up_to(spread);
        self.replicas[index].offline_until = noticed.max(self.replicas[index].offline_until);
        for (id, channel) in self.live_channels(index) {
            let marks = self.marks_of(channel);
            self.driver(id).into_iter().for_each(|driver| driver.stranded.extend(&marks));
            self.at(noticed, Step::Worker(id, WorkerStep::Lost(channel)));
        }
        self.audit.cut_off(index, self.held_marks(index));
        let dropped = least + self.up_to(spread);
        self.drop_connection(index, dropped);
    }

    fn held_marks(&self, replica: usize) -> Vec<Subject> {
        self.live_channels(replica).into_iter().flat_map(|(_, it)| self.marks_of(it)).collect()
    }

    fn live_channels(&self, replica: usize) -> Vec<(WorkerId, usize)> {
        let channels = self.broker.channels.iter().enumerate();
        channels
            .filter(|(_, channel)| channel.worker.replica == replica && !channel.silent)
            .map(|(index, channel)| (channel.worker, index))
            .collect()
    }

    fn drop_connection(&mut self, replica: usize, after: Duration) {
        let dropped = self.now + after + self.latency();
        for (_, channel) in self.live_channels(replica) {
            self.broker.channels[channel].silent = true;
            self.at(dropped, Step::Broker(BrokerStep::Drop(channel)));
        }
    }

    fn driver(&mut self, id: WorkerId) -> Option<&mut Driver> {
        self.replicas[id.replica].workers.iter_mut().find(|driver| driver.id == id)
    }

    pub(super) fn step_worker(&mut self, id: WorkerId, step: WorkerStep) -> Verdict {
        let (now, finish_buffered) = (self.now, self.scenario.finish_buffered);
        let Some(driver) = self.driver(id) else { return Ok(()) };
        let channel = driver.channel;
        let event = match step {
            WorkerStep::Alarm if driver.alarm.take_if(|alarm| *alarm == now).is_none() => {
                return Ok(());
            }
            WorkerStep::Alarm => None,
            WorkerStep::Stop => {
                driver.stopping = Some(now);
                if !finish_buffered {
                    driver.cancelled.cancel();
                }
                if let (Some(channel), Some(Regression::CancelAtStop)) =
                    (channel, self.scenario.regression)
                {
                    let consumer = self.broker.channels[channel].consumer;
                    if self.broker.queue.active()
                        == Some((self.broker.channels[channel].id, consumer))
                    {
                        self.broker.queue.cancel(self.broker.channels[channel].id, consumer);
                    }
                }
                Some(Event::Stop { finish_buffered })
            }
            WorkerStep::Open => self.open(id),
            WorkerStep::Received(on, step) => {
                let arrives = channel == Some(on) && !self.broker.channels[on].silent;
                return if arrives { self.step_worker(id, *step) } else { Ok(()) };
            }
            WorkerStep::Delivered(delivery) => {
                self.log(format_args!("{id:?} receives {delivery:?}"));
                let (inbound, now) = (self.inbound(id, &delivery), self.instant());
                if let Some(driver) = self.driver(id) {
                    driver.machine.deliver(inbound, now);
                }
                None
            }
            WorkerStep::Replied(reply) => Some(Event::Replied(reply)),
            WorkerStep::Counted(id, marks) => {
                Some(Event::Counted { id, marks: Marks::Left(marks) })
            }
            WorkerStep::Loaded(on) => (channel == Some(on)).then_some(Event::Loaded(LARGE_BODY)),
            WorkerStep::Lost(on) => {
                let marks = std::mem::take(&mut driver.stranded);
                let lost = driver.channel.take_if(|channel| *channel == on).is_some();
                self.log(format_args!("{id:?} has lost channel {on}"));
                for subject in marks {
                    self.within(RESTART, Step::Broker(BrokerStep::Forget(subject)));
                }
                lost.then_some(Event::Lost { timed_out: false })
            }
            WorkerStep::CallEnds(call, took) => {
                driver.stopping = driver.stopping.and(Some(now));
                return self.end_call(id, *call, took);
            }
            WorkerStep::Stored(unsettled, disposition) => {
                self.store(id, &unsettled, &disposition)?;
                self.within(
                    self.scenario.latency,
                    Step::Worker(id, WorkerStep::Confirmed(unsettled)),
                );
                return Ok(());
            }
            WorkerStep::Confirmed(unsettled) => {
                Some(Event::Disposed(unsettled, Disposed::Settle(Settlement::Ack)))
            }
        };
        self.advance(id, event)
    }

    fn open(&mut self, id: WorkerId) -> Option<Event> {
        // No client can keep order while the broker has not dropped its dead connection.
        let early = self.scenario.is_sole()
            && self.scenario.regression != Some(Regression::SubscribeBeforeClosing)
            && self.broker.has_open_channel();
        if early || self.now < self.replicas[id.replica].offline_until {
            self.within(RESTART, Step::Worker(id, WorkerStep::Open));
            return None;
        }
        let channel = self.broker.open(id);
        self.log(format_args!("{id:?} opens channel {channel}"));
        self.driver(id)?.channel = Some(channel);
        let model::Rules { kind, version, single_active, delivery_limit } = self.scenario.queue;
        let (quorum, single_active) = (kind == Kind::Quorum, Some(single_active));
        let (cancelled, lost) = (self.driver(id)?.cancelled.clone(), CancellationToken::new());
        Some(Event::Opened(ChannelFacts {
            source: Arc::new(Source { queue: "q".into(), cancelled, lost, manual_ack: false }),
            queue: QueueFacts { quorum, single_active, delivery_limit, ..QueueFacts::default() },
            version: match version {
                Version::V3_13 => (3, 13),
                Version::V4_2 => (4, 2),
                Version::V4_3 => (4, 3),
            },
        }))
    }

    /// Does as the socket's task would.
    fn inbound(&self, id: WorkerId, delivery: &model::Delivery) -> Box<Inbound> {
        let &model::Delivery { tag, consumer, redelivered, .. } = delivery;
        let number = delivery.message as usize;
        let mut message = Message::default();
        let twin =
            self.scenario.twins && self.scenario.messages[number].behaviour == Behaviour::Healthy;
        message.timestamp = (!twin).then_some(number as u64);
        let counts =
            [(DELIVERY_COUNT, delivery.delivery_count), (ACQUIRED_COUNT, delivery.acquired_count)];
        message
            .headers
            .extend(counts.into_iter().filter_map(|(name, count)| Some((name, i64::from(count?)))));
        if self.scenario.messages[number].inherited {
            let death: Headers = [("reason", "delivery_limit")].into_iter().collect();
            message.headers.insert(DEATH, vec![HeaderValue::from(death)]);
        }
        let envelope = Envelope {
            tag,
            consumer,
            redelivered,
            destination: Destination::queue(number.to_string()),
        };
        let (mut inbound, budget) =
            (Inbound::new(envelope, message), &self.replicas[id.replica].budget);
        if self.scenario.messages[number].large {
            if budget.used() + LARGE <= budget.limit() / 2 {
                (inbound.message.body, inbound.charge) = (LARGE_BODY, Some(budget.charge(LARGE)));
            } else {
                inbound.spilled = Some(Spilled::pretend(LARGE));
            }
        }
        Box::new(inbound)
    }

    /// The simulation's `main_loop`.
    fn advance(&mut self, id: WorkerId, event: Option<Event>) -> Verdict {
        let now = self.instant();
        let Some(driver) = self.driver(id) else { return Ok(()) };
        if let Some(event) = event {
            driver.machine.handle(event, now);
        }
        let wake_at = driver.machine.advance(now);
        let (channel, alarm) = (driver.channel, driver.alarm);
        while let Some(action) = self.driver(id).and_then(|driver| driver.machine.next_action()) {
            self.carry_out(id, channel, action)?;
        }
        if let Some(time) = wake_at.map(|instant| self.time_of(instant))
            && alarm.is_none_or(|alarm| time < alarm)
            && let Some(driver) = self.driver(id)
        {
            driver.alarm = Some(time);
            self.at(time, Step::Worker(id, WorkerStep::Alarm));
        }
        self.check_worker(id)?;

        let replica = &mut self.replicas[id.replica];
        replica.workers.retain(|driver| driver.id != id || !driver.machine.is_done());
        if let Some(leaving) = replica.leaving.filter(|_| replica.workers.is_empty()) {
            let process = leaving == Leaving::ForNewProcess;
            self.log(format_args!("replica {} has stopped", id.replica));
            let pause = self.scenario.random.choice([Duration::ZERO, RESTART]).unwrap_or_default();
            self.within(pause, Step::Start { replica: id.replica, process });
        }
        Ok(())
    }

    fn carry_out(&mut self, id: WorkerId, channel: Option<usize>, action: Action) -> Verdict {
        let latency = self.scenario.latency;
        match (action, channel) {
            (Action::Open, _) => self.within(latency * 5, Step::Worker(id, WorkerStep::Open)),
            (Action::Request(request), Some(channel)) => {
                self.send(channel, Frame::Request(request))
            }
            (Action::Settle(frames), Some(channel)) => {
                for (tag, settlement, multiple) in frames {
                    self.send(channel, Frame::Settle(tag, settlement, multiple));
                }
            }
            (Action::Mark(request), Some(channel)) => {
                if let (MarkRequest::Place { id: mark, .. }, Some(driver)) =
                    (request, self.driver(id))
                {
                    driver.marked.insert(mark);
                }
                self.send(channel, Frame::Mark(request));
            }
            (Action::Load(_), Some(channel)) => {
                self.within(latency, Step::Worker(id, WorkerStep::Loaded(channel)));
            }
            (Action::Call(call), _) => {
                let numbers: Vec<_> = call.batch.iter().map(|one| number(&one.delivery)).collect();
                self.log(format_args!("{id:?} calls {numbers:?}"));
                let live = channel.is_some_and(|channel| !self.broker.channels[channel].silent);
                self.audit.called(&self.scenario, id, &call, live)?;
                let marked = self.driver(id).is_some_and(|driver| driver.marked.remove(&call.id));
                self.use_dependency(id.replica, marked)?;
                let takes =
                    numbers.iter().map(|&number| self.scenario.messages[number].takes).max();
                let took = takes.unwrap_or_default() + self.up_to(Duration::from_micros(100));
                self.at(
                    self.now + took,
                    Step::Worker(id, WorkerStep::CallEnds(Box::new(call), took)),
                );
            }
            (Action::Dispose(unsettled, disposition), _) => {
                self.driver(id).map(|driver| driver.failed.remove(&number(&unsettled.delivery)));
                self.audit.set_aside(
                    number(&unsettled.delivery),
                    matches!(disposition, Disposition::Renew),
                );
                self.within(
                    latency * 2,
                    Step::Worker(id, WorkerStep::Stored(unsettled, disposition)),
                );
            }
            (Action::Report(_) | Action::Mark(_), _) => {}
            (action, None) => return Err(format!("{action:?} with no channel")),
        }
        Ok(())
    }

    fn end_call(&mut self, id: WorkerId, mut call: Call, took: Duration) -> Verdict {
        let behaviour = |one: &Unsettled| self.scenario.messages[number(&one.delivery)].behaviour;
        if let Some(killer) = call.batch.iter().find(|one| match behaviour(one) {
            Behaviour::Killer => true,
            Behaviour::KillerOnRetry => one.progress.attempts > 0,
            _ => false,
        }) {
            let killer = number(&killer.delivery);
            self.log(format_args!("{killer} kills replica {}", id.replica));
            self.audit.crashed(&self.scenario, killer, self.now)?;
            self.kill(id.replica);
            return Ok(());
        }
        for one in &mut call.batch {
            let message = number(&one.delivery);
            let action = match self.scenario.messages[message].behaviour {
                Behaviour::Flaky | Behaviour::KillerOnRetry if one.progress.attempts == 0 => {
                    Some(listener::Action::Retry)
                }
                Behaviour::Hopeless => Some(listener::Action::Permanent),
                _ => self.ask_dependency(id.replica, message),
            };
            if let Some(driver) = self.driver(id) {
                driver.failed.remove(&message);
                driver.failed.extend(action.map(|_| message));
            }
            one.outcome =
                action.map_or(Ok(None), |action| Err(Fault { action, text: String::new() }.into()));
        }
        self.audit.returned(id, &call, self.now);
        if took >= Duration::from_secs(2)
            && self.scenario.regression == Some(Regression::SubscribeBeforeClosing)
            && self.scenario.is_sole()
            && self.replicas[id.replica].workers.len() == 1
        {
            self.add_worker(id.replica)?;
            self.within(self.scenario.latency * 10, Step::Worker(id, WorkerStep::Stop));
        }
        self.advance(id, Some(Event::CallEnded { call, took, frees_slot: true }))
    }

    fn store(&mut self, id: WorkerId, unsettled: &Unsettled, disposition: &Disposition) -> Verdict {
        let message = number(&unsettled.delivery);
        self.log(format_args!("broker: stores {message} for {disposition:?}"));
        if matches!(disposition, Disposition::Renew) {
            self.scenario.messages[message].inherited = false;
            self.audit.renewed(message);
            self.publish(message);
            return Ok(());
        }
        let excused =
            unsettled.progress.attempts > 0 && self.excuses_parking(id.replica, message)?;
        self.audit.parked(&self.scenario, unsettled, excused, self.now)
    }
}
