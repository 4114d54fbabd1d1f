//! The broker's side: the models of the queues, the network to them, and the queues of marks.

use std::collections::BTreeMap;

use model::{ChannelId, Kind, Queue};

use super::{
    Time,
    driver::{WorkerId, WorkerStep},
    scenario::{Regression, Scenario},
    world::{Step, Verdict, World},
};
use crate::protocol::{Census, Forget, MarkRequest, Reply, Request, Settlement, Subject};

/// What a message has that was dead-lettered at RabbitMQ's default limit.
const INHERITED_COUNT: u32 = 21;

pub(super) struct Broker {
    /// One, or one for each partition.
    pub(super) queues: Vec<Hosted>,
    pub(super) channels: Vec<Channel>,
}

pub(super) struct Hosted {
    pub(super) model: Queue,
    /// Its channels that are not closed, from the oldest.
    pub(super) open: Vec<usize>,
    /// The marks that have been left.
    left: BTreeMap<Subject, u32>,
    /// The marks that workers hold, by their channels and ids.
    held: BTreeMap<(usize, u64), Subject>,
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
    pub(super) unacked: BTreeMap<u64, usize>,
}

#[derive(Debug)]
pub(super) enum BrokerStep {
    Frame(usize, Frame),
    /// Deliveries that are in transit reach their channel.
    Pump(usize),
    /// The broker notices that a connection is dead.
    Drop(usize),
    /// A worker that has lost its connection deletes one of a queue's queues of marks.
    Forget(usize, Subject),
}

#[derive(Debug)]
pub(super) enum Frame {
    Settle(u64, Settlement, bool),
    Request(Request),
    Mark(MarkRequest),
}

impl Broker {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let hosted = |_| {
            let (open, left, held) = Default::default();
            Hosted { model: Queue::new(scenario.queue), open, left, held }
        };
        Self { queues: (0..scenario.queues()).map(hosted).collect(), channels: Vec::new() }
    }

    pub(super) fn open(&mut self, worker: WorkerId) -> usize {
        let hosted = &mut self.queues[worker.queue];
        hosted.open.push(self.channels.len());
        self.channels.push(Channel {
            id: hosted.model.open(),
            worker,
            silent: false,
            closed: false,
            consumer: 0,
            inbound: Time::ZERO,
            outbound: Time::ZERO,
            pumping: false,
            unacked: BTreeMap::new(),
        });
        self.channels.len() - 1
    }

    /// How many messages are ready or held, in all.
    pub(super) fn len(&self) -> usize {
        self.queues.iter().map(|hosted| hosted.model.len()).sum()
    }

    /// The channel of the queue's single active consumer.
    pub(super) fn active(&self, queue: usize) -> Option<&Channel> {
        let (id, _) = self.queues[queue].model.active()?;
        self.open_channels(queue).find(|channel| channel.id == id)
    }

    pub(super) fn open_channels(&self, queue: usize) -> impl Iterator<Item = &Channel> {
        self.queues[queue].open.iter().map(|&index| &self.channels[index])
    }

    pub(super) fn queue_of(&mut self, channel: usize) -> &mut Hosted {
        &mut self.queues[self.channels[channel].worker.queue]
    }

    pub(super) fn marks_of(&self, channel: usize) -> Vec<Subject> {
        let held = &self.queues[self.channels[channel].worker.queue].held;
        held.range((channel, 0)..(channel + 1, 0)).map(|(_, &subject)| subject).collect()
    }

    fn close(&mut self, channel: usize) {
        if !std::mem::replace(&mut self.channels[channel].closed, true) {
            let (id, hosted) = (self.channels[channel].id, self.queue_of(channel));
            hosted.open.retain(|&open| open != channel);
            hosted.model.close(id);
        }
    }
}

impl Hosted {
    /// Deleting the queue takes the marks that are held, too.
    fn forget(&mut self, subject: Subject) {
        self.left.remove(&subject);
        self.held.retain(|_, held| *held != subject);
    }
}

impl World {
    pub(super) fn publish(&mut self, number: usize) {
        let queue = self.scenario.queue_of(number);
        if self.scenario.messages[number].inherited {
            self.broker.queues[queue].model.publish_dead_lettered(number as u32, INHERITED_COUNT);
        } else {
            self.broker.queues[queue].model.publish(number as u32);
        }
        self.audit.progressed = self.now;
        self.pump_all(queue);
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
        let queue = match step {
            BrokerStep::Frame(channel, _)
            | BrokerStep::Pump(channel)
            | BrokerStep::Drop(channel) => self.broker.channels[channel].worker.queue,
            BrokerStep::Forget(queue, _) => queue,
        };
        let active = self.broker.queues[queue].model.active();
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
            BrokerStep::Drop(channel) => self.drop_channel(channel),
            BrokerStep::Forget(_, subject) => self.broker.queues[queue].forget(subject),
        }
        self.pump_all(queue);
        self.check_queue(queue, active, dropped)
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
        let queue = &mut self.broker.queue_of(index).model;
        match settlement {
            Settlement::Ack => queue.ack(id, tag, multiple),
            Settlement::HandBack => queue.nack(id, tag),
            other => queue.reject(id, tag, other == Settlement::Requeue),
        }
        let removed = matches!(settlement, Settlement::Ack | Settlement::Reject);
        settled.into_iter().filter(|_| removed).try_for_each(|message| self.audit.removed(message))
    }

    fn serve(&mut self, channel: usize, request: Request) {
        self.log(format_args!("broker: channel {channel} gets {request:?}"));
        let Channel { id, .. } = self.broker.channels[channel];
        let (queue, mut reply) = (&mut self.broker.queue_of(channel).model, Reply::Done);
        match request {
            Request::Consume { consumer, prefetch } => {
                queue.consume(id, consumer, prefetch);
                self.broker.channels[channel].consumer = consumer;
            }
            Request::Cancel { consumer } => {
                queue.cancel(id, consumer);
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
                    ready: if blind { 0 } else { queue.ready() },
                    consumers: queue.consumers(),
                    single_active: Some(self.scenario.queue.single_active),
                }));
            }
            Request::Close { .. } => self.broker.close(channel),
        }
        self.answer(channel, WorkerStep::Replied(reply));
    }

    fn drop_channel(&mut self, channel: usize) {
        self.log(format_args!("broker: drops channel {channel}"));
        let Hosted { left, held, .. } = self.broker.queue_of(channel);
        for (_, subject) in held.extract_if((channel, 0)..(channel + 1, 0), |_, _| true) {
            *left.entry(subject).or_default() += 1;
        }
        self.broker.close(channel);
    }

    fn pump_all(&mut self, queue: usize) {
        for place in 0..self.broker.queues[queue].open.len() {
            let Hosted { model, open, .. } = &self.broker.queues[queue];
            let (index, channel) = (open[place], &mut self.broker.channels[open[place]]);
            if !(channel.silent || channel.pumping) && model.in_transit(channel.id) > 0 {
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
            let queue = &mut self.broker.queues[channel.worker.queue].model;
            let next = (!channel.closed).then(|| queue.deliver(channel.id));
            let Some(delivery) = next.flatten() else { return };
            channel.unacked.insert(delivery.tag, delivery.message as usize);
            self.answer(index, WorkerStep::Delivered(delivery));
        }
    }

    fn mark(&mut self, channel: usize, request: MarkRequest) {
        self.log(format_args!("broker: channel {channel} gets {request:x?}"));
        let hosted = self.broker.queue_of(channel);
        match request {
            MarkRequest::Count { id, subject } | MarkRequest::Place { id, subject } => {
                if matches!(request, MarkRequest::Place { .. }) {
                    hosted.held.insert((channel, id), subject);
                }
                let marks = hosted.left.get(&subject).copied().unwrap_or(0);
                self.answer(channel, WorkerStep::Counted(id, marks));
            }
            MarkRequest::Erase(subject) => hosted.forget(subject),
            MarkRequest::Retract { id, forget } => {
                let Some(subject) = hosted.held.remove(&(channel, id)) else { return };
                let shared = hosted.held.values().any(|held| *held == subject);
                let left = hosted.left.get(&subject).copied().unwrap_or(0);
                if forget == Forget::Yes || (!shared && forget.covers(left)) {
                    hosted.left.remove(&subject);
                }
            }
        }
    }
}
