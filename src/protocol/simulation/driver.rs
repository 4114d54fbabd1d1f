//! Drives the state machine of one worker.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use model::{Kind, Version};
use tokio_util::sync::CancellationToken;

use super::{
    Time,
    broker::{BrokerStep, Channel, Frame},
    replica::{RESTART, Replica},
    scenario::{Behaviour, LARGE, Regression, number},
    world::{Step, Verdict, World},
};
use crate::{
    Destination, HeaderValue, Headers, Message, Queue,
    amqp::{Envelope, Inbound, Spilled},
    listener::Source,
    message::carried::{ACQUIRED_COUNT, DEATH, DELIVERY_COUNT},
    protocol::{
        Action, Admission, Call, ChannelFacts, Disposed, Disposition, Event, MarkRequest, Marks,
        Reply, Settlement, Stalls, Subject, Unsettled, Worker, Workload,
    },
    telemetry::QueueMeters,
    topology::QueueFacts,
};

/// No simulated listener sends.
static PUBLISHER: std::sync::LazyLock<crate::Publisher> =
    std::sync::LazyLock::new(|| crate::testing::TestBroker::new().publisher());

const LARGE_BODY: Bytes = Bytes::from_static(&[0; LARGE]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WorkerId {
    pub(super) replica: usize,
    pub(super) queue: usize,
    pub(super) number: u32,
}

pub(super) struct Driver {
    pub(super) id: WorkerId,
    pub(super) machine: Worker,
    pub(super) stalls: Stalls,
    /// What it had when its machine was last advanced.
    pub(super) workload: Workload,
    pub(super) channel: Option<usize>,
    alarm: Option<Time>,
    cancelled: CancellationToken,
    /// The marks of a channel that it does not yet know to be lost.
    pub(super) stranded: Vec<Subject>,
    /// Since when it has been stopping with no call running.
    pub(super) stopping: Option<Time>,
    /// Since when it has had deliveries that wait, or nothing at all.
    pub(super) hoarding: Option<Time>,
    pub(super) idle: Option<Time>,
    /// Since when it has had deliveries, and no call or failure to show for them.
    pub(super) waiting: Option<Time>,
    /// The messages whose latest call here has failed.
    pub(super) failed: BTreeSet<usize>,
    /// The ids of the marks that it has placed, which their calls share.
    pub(super) marked: BTreeSet<u64>,
}

#[derive(Debug)]
pub(super) enum WorkerStep {
    Alarm,
    /// A shared slot has come to it.
    Rung,
    Stop,
    /// A stop that its calls are not told of.
    Retire,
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

impl World {
    pub(super) fn add_worker(&mut self, index: usize, queue: usize) -> Verdict {
        self.workers_made += 1;
        let id = WorkerId { replica: index, queue, number: self.workers_made };
        let (share, usual) = self.enrol(id).unwrap_or_default();
        let Replica { rules, gate, isolation, budget, unpacked, workers, .. } =
            &mut self.replicas[index];
        let admission = Admission::new(
            gate.clone(),
            rules.rate_limit.clone(),
            budget.clone(),
            unpacked.clone(),
            isolation.clone(),
        )
        .sharing(share);
        let stalls = Stalls::default();
        let (queue, meters) = (Queue::from("q"), QueueMeters::unrecorded());
        let machine = Worker::new(rules.clone(), queue, meters, admission, stalls.clone(), usual);
        let (channel, alarm, cancelled, stranded, stopping, hoarding, idle, waiting) =
            Default::default();
        workers.push(Driver {
            id,
            machine,
            stalls,
            workload: Workload::default(),
            channel,
            alarm,
            cancelled,
            stranded,
            stopping,
            hoarding,
            idle,
            waiting,
            failed: BTreeSet::new(),
            marked: BTreeSet::new(),
        });
        self.advance(id, None)
    }

    pub(super) fn driver(&mut self, id: WorkerId) -> Option<&mut Driver> {
        let replica = &mut self.replicas[id.replica];
        replica.place_of(id).map(|place| &mut replica.workers[place])
    }

    pub(super) fn step_worker(&mut self, id: WorkerId, step: WorkerStep) -> Verdict {
        let (now, finish_buffered) = (self.now, self.scenario.finish_buffered);
        let Some(driver) = self.driver(id) else { return Ok(()) };
        let channel = driver.channel;
        let event = match step {
            WorkerStep::Alarm if driver.alarm.take_if(|alarm| *alarm == now).is_none() => {
                return Ok(());
            }
            WorkerStep::Alarm | WorkerStep::Rung => None,
            WorkerStep::Retire => {
                driver.stopping.get_or_insert(now);
                Some(Event::Stop { finish_buffered: false })
            }
            WorkerStep::Stop => {
                driver.stopping = Some(now);
                if !finish_buffered {
                    driver.cancelled.cancel();
                }
                if let (Some(channel), Some(Regression::CancelAtStop)) =
                    (channel, self.scenario.regression)
                {
                    let Channel { id, consumer, .. } = self.broker.channels[channel];
                    let queue = &mut self.broker.queue_of(channel).model;
                    if queue.active() == Some((id, consumer)) {
                        queue.cancel(id, consumer);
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
                    self.within(RESTART, Step::Broker(BrokerStep::Forget(id.queue, subject)));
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
            && !self.broker.queues[id.queue].open.is_empty();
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
            source: Arc::new(Source {
                queue: "q".into(),
                cancelled,
                lost,
                manual_ack: false,
                publisher: Box::new(&*PUBLISHER),
            }),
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
        let mut message = match &self.scenario.group {
            Some(group) => Message::default().with_key(group.keys[number].to_string()),
            None => Message::default(),
        };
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
    pub(super) fn advance(&mut self, id: WorkerId, event: Option<Event>) -> Verdict {
        let now = self.instant();
        let Some(driver) = self.driver(id) else { return Ok(()) };
        if let Some(event) = event {
            driver.machine.handle(event, now);
        }
        let wake_at = driver.machine.advance(now);
        driver.workload = driver.machine.workload();
        let (channel, alarm, done) = (driver.channel, driver.alarm, driver.machine.is_done());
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
        if done { self.remove_worker(id) } else { Ok(()) }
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
            (Action::Call(call), _) => self.start_call(id, channel, call)?,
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
}
