//! The broker's side: the model of the queue, the network to it, and the queues of marks.

use std::collections::BTreeMap;

use model::{ChannelId, Kind, Queue};

use super::{
    Time,
    replica::{WorkerId, WorkerStep},
    scenario::{Regression, Scenario},
    world::{Step, Verdict, World},
};
use crate::protocol::{Census, Forget, MarkRequest, Reply, Request, Settlement, Subject};

/// What a message has that was dead-lettered at RabbitMQ's default limit.
const INHERITED_COUNT: u32 = 21;

pub(super) struct Broker {
    pub(super) queue: Queue,
    pub(super) channels: Vec<Channel>,
    /// The marks that have been left.
    marks: BTreeMap<Subject, u32>,
}

pub(super) struct Channel {
    pub(super) id: ChannelId,
    pub(super) worker: WorkerId,
    /// Nothing passes any more, though the broker may not know.
    pub(super) silent: bool,
    pub(super) closed: bool,
    /// The consumer that was made last.
    pub(super) consumer: u32,
    /// When the latest frame arrives, in each direction. None overtakes another.
    inbound: Time,
    outbound: Time,
    pumping: bool,
    /// The messages by their tags.
    unacked: BTreeMap<u64, usize>,
    /// The marks that its worker holds, by their ids.
    marks: BTreeMap<u64, Subject>,
}

#[derive(Debug)]
pub(super) enum BrokerStep {
    Frame(usize, Frame),
    /// Deliveries that are in transit reach their channel.
    Pump(usize),
    /// The broker notices that a connection is dead.
    Drop(usize),
    /// A worker that has lost its connection deletes a queue of marks.
    Forget(Subject),
}

#[derive(Debug)]
pub(super) enum Frame {
    Settle(u64, Settlement, bool),
    Request(Request),
    Mark(MarkRequest),
}

impl Broker {
    pub(super) fn new(scenario: &Scenario) -> Self {
        Self { queue: Queue::new(scenario.queue), channels: Vec::new(), marks: BTreeMap::new() }
    }

    pub(super) fn open(&mut self, worker: WorkerId) -> usize {
        self.channels.push(Channel {
            id: self.queue.open(),
            worker,
            silent: false,
            closed: false,
            consumer: 0,
            inbound: Time::ZERO,
            outbound: Time::ZERO,
            pumping: false,
            unacked: BTreeMap::new(),
            marks: BTreeMap::new(),
        });
        self.channels.len() - 1
    }

    pub(super) fn has_open_channel(&self) -> bool {
        self.channels.iter().any(|channel| !channel.closed)
    }
}

impl World {
    pub(super) fn publish(&mut self, number: usize) {
        if self.scenario.messages[number].inherited {
            self.broker.queue.publish_dead_lettered(number as u32, INHERITED_COUNT);
        } else {
            self.broker.queue.publish(number as u32);
        }
        self.audit.progressed = self.now;
        self.pump_all();
    }

    pub(super) fn send(&mut self, channel: usize, frame: Frame) {
        let arrives = (self.now + self.latency()).max(self.broker.channels[channel].inbound);
        self.broker.channels[channel].inbound = arrives;
        self.at(arrives, Step::Broker(BrokerStep::Frame(channel, frame)));
    }

    fn answer(&mut self, channel: usize, step: WorkerStep) {
        let arrives = (self.now + self.latency()).max(self.broker.channels[channel].outbound);
        self.broker.channels[channel].outbound = arrives;
        let step = WorkerStep::Received(channel, Box::new(step));
        self.at(arrives, Step::Worker(self.broker.channels[channel].worker, step));
    }

    pub(super) fn step_broker(&mut self, step: BrokerStep) -> Verdict {
        let active = self.broker.queue.active();
        let dropped = matches!(step, BrokerStep::Drop(_));
        match step {
            BrokerStep::Frame(channel, _) | BrokerStep::Pump(channel)
                if self.broker.channels[channel].silent => {}
            BrokerStep::Frame(channel, Frame::Settle(tag, settlement, multiple)) => {
                self.settle(channel, tag, settlement, multiple)?;
            }
            BrokerStep::Frame(channel, Frame::Request(request)) => self.serve(channel, request),
            BrokerStep::Frame(channel, Frame::Mark(request)) => self.mark(channel, request),
            BrokerStep::Pump(channel) => self.pump(channel),
            BrokerStep::Drop(channel) => self.close(channel),
            BrokerStep::Forget(subject) => self.forget(subject),
        }
        self.pump_all();
        self.check_queue(active, dropped)
    }

    fn settle(
        &mut self,
        index: usize,
        tag: u64,
        settlement: Settlement,
        multiple: bool,
    ) -> Verdict {
        let channel = &mut self.broker.channels[index];
        let (id, tags) = (channel.id, if multiple { 0..=tag } else { tag..=tag });
        let settled: Vec<_> =
            channel.unacked.extract_if(tags, |_, _| true).map(|(_, it)| it).collect();
        self.log(format_args!("broker: channel {index} settles {settled:?} with {settlement:?}"));
        match settlement {
            Settlement::Ack => self.broker.queue.ack(id, tag, multiple),
            Settlement::HandBack => self.broker.queue.nack(id, tag),
            other => self.broker.queue.reject(id, tag, other == Settlement::Requeue),
        }
        let removed = matches!(settlement, Settlement::Ack | Settlement::Reject);
        settled.into_iter().filter(|_| removed).try_for_each(|message| self.audit.removed(message))
    }

    fn serve(&mut self, channel: usize, request: Request) {
        self.log(format_args!("broker: channel {channel} gets {request:?}"));
        let (id, mut reply) = (self.broker.channels[channel].id, Reply::Done);
        match request {
            Request::Consume { consumer, prefetch } => {
                self.broker.channels[channel].consumer = consumer;
                self.broker.queue.consume(id, consumer, prefetch);
            }
            Request::Cancel { consumer } => {
                self.broker.queue.cancel(id, consumer);
                // A classic queue's channel delivers what is in transit, ahead of its answer.
                if self.scenario.queue.kind == Kind::Classic {
                    self.deliver(channel, usize::MAX);
                } else if self.scenario.finish_buffered {
                    self.audit.cancelled_to_drain(&self.scenario, self.now);
                }
            }
            Request::Census => {
                let blind = self.scenario.regression == Some(Regression::NarrowRestart);
                reply = Reply::Census(Some(Census {
                    ready: if blind { 0 } else { self.broker.queue.ready() },
                    consumers: self.broker.queue.consumers(),
                    single_active: Some(self.scenario.queue.single_active),
                }));
            }
            Request::Close { .. } => {
                self.broker.channels[channel].closed = true;
                self.broker.queue.close(id);
            }
        }
        self.answer(channel, WorkerStep::Replied(reply));
    }

    fn close(&mut self, index: usize) {
        self.log(format_args!("broker: drops channel {index}"));
        let channel = &mut self.broker.channels[index];
        for subject in std::mem::take(&mut channel.marks).into_values() {
            *self.broker.marks.entry(subject).or_default() += 1;
        }
        if !std::mem::replace(&mut channel.closed, true) {
            self.broker.queue.close(channel.id);
        }
    }

    fn pump_all(&mut self) {
        for index in 0..self.broker.channels.len() {
            let channel = &mut self.broker.channels[index];
            if !(channel.closed || channel.silent || channel.pumping)
                && self.broker.queue.in_transit(channel.id) > 0
            {
                channel.pumping = true;
                self.within(self.scenario.latency, Step::Broker(BrokerStep::Pump(index)));
            }
        }
    }

    fn pump(&mut self, index: usize) {
        self.broker.channels[index].pumping = false;
        let most = self.scenario.random.choice([1, 3, usize::MAX]).unwrap_or(1);
        self.deliver(index, most);
    }

    fn deliver(&mut self, index: usize, most: usize) {
        for _ in 0..most {
            let channel = &mut self.broker.channels[index];
            let next = (!channel.closed).then(|| self.broker.queue.deliver(channel.id));
            let Some(delivery) = next.flatten() else { return };
            channel.unacked.insert(delivery.tag, delivery.message as usize);
            self.answer(index, WorkerStep::Delivered(delivery));
        }
    }

    fn mark(&mut self, channel: usize, request: MarkRequest) {
        self.log(format_args!("broker: channel {channel} gets {request:x?}"));
        match request {
            MarkRequest::Count { id, subject } | MarkRequest::Place { id, subject } => {
                if matches!(request, MarkRequest::Place { .. }) {
                    self.broker.channels[channel].marks.insert(id, subject);
                }
                let marks = self.broker.marks.get(&subject).copied().unwrap_or(0);
                self.answer(channel, WorkerStep::Counted(id, marks));
            }
            MarkRequest::Erase(subject) => self.forget(subject),
            MarkRequest::Retract { id, forget } => {
                let Some(subject) = self.broker.channels[channel].marks.remove(&id) else { return };
                let mut held =
                    self.broker.channels.iter().flat_map(|channel| channel.marks.values());
                let left = self.broker.marks.get(&subject).copied().unwrap_or(0);
                if forget == Forget::Yes || (!held.any(|it| *it == subject) && forget.covers(left))
                {
                    self.broker.marks.remove(&subject);
                }
            }
        }
    }

    /// Deleting the queue takes the marks that are held, too.
    fn forget(&mut self, subject: Subject) {
        self.broker.marks.remove(&subject);
        for channel in &mut self.broker.channels {
            channel.marks.retain(|_, held| *held != subject);
        }
    }

    pub(super) fn marks_of(&self, channel: usize) -> Vec<Subject> {
        self.broker.channels[channel].marks.values().copied().collect()
    }
}
