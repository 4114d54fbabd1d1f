//! What a seed chooses before its schedule begins.

use std::{fmt, time::Duration};

use fastrand::Rng;
use model::{Kind, Version};

use super::{Time, dependency::Dependency, group::Group};
use crate::{
    ContainerSettings, Delivery, RateLimit,
    protocol::{Key, KeyFn, Rules},
};

/// The limit of a quorum queue that the library creates.
pub(super) const UNREACHABLE: u32 = i32::MAX as u32;
pub(super) const BYTE_BUDGET: usize = 1 << 20;
pub(super) const LARGE: usize = 100 << 10;

/// A fault of an earlier design, which the simulation's driver can put back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Regression {
    /// A queue of ours has RabbitMQ's default limit.
    DefaultLimit,
    /// After a slow call, a worker moves to a new channel before it has left the old one.
    SubscribeBeforeClosing,
    /// A stop cancels a single active consumer whose calls are still running.
    CancelAtStop,
    /// A new channel takes only the first of the returned messages.
    NarrowRestart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Listener {
    Serial,
    Keyed(usize),
    Concurrent(usize),
    Batch(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Behaviour {
    Healthy,
    /// Its first call in each delivery fails.
    Flaky,
    Hopeless,
    Killer,
    /// Its first call in each delivery fails, and the next kills the process.
    KillerOnRetry,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub(super) sent: Time,
    pub(super) takes: Duration,
    pub(super) behaviour: Behaviour,
    pub(super) large: bool,
    /// It was dead-lettered at another queue's limit.
    pub(super) inherited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// A graceful stop, and a new process.
    Deploy(usize),
    /// A graceful stop, and new workers in the same process.
    Pause(usize),
    Kill(usize),
    Cut(usize),
    /// Every connection goes silent, and the broker drops them one at a time.
    Outage,
    /// From now on the replica does not start again, after a stop or a death.
    Dismiss(usize),
    /// It may start again.
    Join(usize),
}

pub(super) struct Scenario {
    pub(super) queue: model::Rules,
    /// The library created the queue, or it is a classic one.
    pub(super) unlimited: bool,
    pub(super) listener: Listener,
    pub(super) prefetch: Option<u16>,
    pub(super) finish_buffered: bool,
    /// The healthy messages cannot be told apart.
    pub(super) twins: bool,
    pub(super) replicas: usize,
    pub(super) workers: usize,
    /// The most that the network, or a step in the broker, takes.
    pub(super) latency: Duration,
    pub(super) messages: Vec<Message>,
    pub(super) faults: Vec<(Time, Fault)>,
    pub(super) dependency: Dependency,
    /// If the queues are partitions.
    pub(super) group: Option<Group>,
    pub(super) regression: Option<Regression>,
    pub(super) random: Rng,
}

pub(super) fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Scenario {
    pub(super) fn new(seed: u64, regression: Option<Regression>) -> Self {
        let random = &mut Rng::with_seed(seed);
        let kind = pick(random, &[Kind::Quorum, Kind::Quorum, Kind::Quorum, Kind::Classic]);
        let version = pick(random, &[Version::V3_13, Version::V4_2, Version::V4_3]);
        let unlimited = kind == Kind::Classic || random.u8(..3) > 0;
        let ours = unlimited && regression != Some(Regression::DefaultLimit);
        let delivery_limit = (kind == Kind::Quorum && ours).then_some(UNREACHABLE);
        let queue =
            model::Rules { kind, version, single_active: random.u8(..3) == 0, delivery_limit };
        let calls = pick(random, &[2, 4, 16]);
        let listener = match random.u8(..8) {
            0..4 => Listener::Serial,
            4 | 5 => Listener::Keyed(calls),
            6 => Listener::Concurrent(calls),
            _ => Listener::Batch(calls),
        };
        let least = if listener == Listener::Serial { 1 } else { calls as u16 };
        let pooled = !matches!(listener, Listener::Keyed(_)) && random.u8(..8) == 0;
        let replicas = pick(random, &[1, 1, 1, 1, 2, 2, 3, 3, 5, 24]);
        let mut scenario = Self {
            queue,
            unlimited,
            listener,
            prefetch: (random.u8(..3) == 0).then(|| least + random.u16(..12)),
            finish_buffered: !queue.single_active && random.u8(..12) == 0,
            twins: random.u8(..5) == 0,
            replicas,
            workers: if pooled && replicas < 24 { 3 } else { 1 },
            latency: Duration::from_micros(pick(random, &[100, 2000, 20_000])),
            messages: Vec::new(),
            faults: Vec::new(),
            dependency: Dependency::default(),
            group: None,
            regression,
            random: random.fork(),
        };
        scenario.choose_messages(random);
        scenario.choose_faults(random);
        scenario.choose_dependency(random);
        scenario
    }

    fn choose_messages(&mut self, random: &mut Rng) {
        let count = if random.u8(..40) == 0 { 300 } else { random.usize(1..50) };
        let gap = pick(random, &[0, 0, 1, 50, 700]);
        let (failing, large) = (random.u8(..4) == 0, random.u8(..6) == 0);
        let inherited = self.queue.kind == Kind::Quorum && random.u8(..12) == 0;
        let (mut sent, mut millis) = (Duration::ZERO, 0);
        for number in 0..count {
            if number == 0 || random.u8(..12) == 0 {
                millis = pick(random, &[0, 0, 1, 20, 500, 2000]);
            }
            sent += Duration::from_millis(random.u64(..=gap));
            let hangs = random.u16(..300) == 0;
            self.messages.push(Message {
                sent,
                takes: Duration::from_millis(if hangs { 40_000 } else { millis }),
                behaviour: match random.u8(..20) {
                    0 if failing => Behaviour::Flaky,
                    1 if failing => Behaviour::Hopeless,
                    _ => Behaviour::Healthy,
                },
                large: large && number > count / 4,
                inherited: inherited && random.u8(..4) > 0,
            });
        }
        for _ in 0..pick(random, &[0, 0, 0, 0, 1, 1, 2]) * usize::from(!inherited) {
            let killer = &mut self.messages[random.usize(..count)];
            (killer.behaviour, killer.takes) = (
                pick(random, &[Behaviour::Killer, Behaviour::Killer, Behaviour::KillerOnRetry]),
                killer.takes.min(Duration::from_secs(2)),
            );
        }
    }

    fn choose_faults(&mut self, random: &mut Rng) {
        let (count, gap) = (pick(random, &[0, 1, 3, 8, 30]), pick(random, &[30, 300, 3000]));
        let (graceful, mut at) = (random.u8(..3) == 0, Duration::ZERO);
        for _ in 0..count {
            at += Duration::from_micros(random.u64(..gap * 1000));
            let replica = random.usize(..self.replicas);
            let fault = match random.u8(..if graceful { 4 } else { 9 }) {
                0..3 => Fault::Deploy(replica),
                3 => Fault::Pause(replica),
                4 | 5 => Fault::Kill(replica),
                6 | 7 => Fault::Cut(replica),
                _ => Fault::Outage,
            };
            self.faults.push((at, fault));
        }
    }

    pub(super) fn rules(&self) -> Rules {
        if let Some(group) = &self.group {
            return group.rules(self.listener, self.prefetch);
        }
        let mut settings = ContainerSettings {
            prefetch: self.prefetch,
            consumers: self.workers..=self.workers,
            rate_limit: self.dependency.rate.map(RateLimit::per_second),
            ..ContainerSettings::default()
        };
        match self.listener {
            Listener::Serial => {}
            Listener::Keyed(calls) | Listener::Concurrent(calls) => settings.in_flight = calls,
            Listener::Batch(size) => settings.batch_size = size,
        }
        let key: KeyFn = Box::new(|delivery| Some(Key::of(number(delivery) % 3)));
        let key = matches!(self.listener, Listener::Keyed(_)).then_some(key);
        settings.rules(matches!(self.listener, Listener::Batch(_)), key)
    }

    pub(super) fn queues(&self) -> usize {
        self.group.as_ref().map_or(1, |group| group.partitions)
    }

    pub(super) fn queue_of(&self, message: usize) -> usize {
        self.group.as_ref().map_or(0, |group| group.keys[message] % group.partitions)
    }

    /// What a message shares with those that must not overtake it, if its order is promised.
    pub(super) fn key(&self, message: usize) -> Option<usize> {
        let alone = self.queue.single_active || (self.replicas, self.workers) == (1, 1);
        match self.listener {
            Listener::Serial | Listener::Batch(_) if alone => Some(self.queue_of(message)),
            Listener::Keyed(_) if alone => {
                Some(self.group.as_ref().map_or(message % 3, |group| group.keys[message]))
            }
            _ => None,
        }
    }

    /// One consumer keeps order only if the broker never has two.
    pub(super) fn is_sole(&self) -> bool {
        !self.queue.single_active && self.key(0).is_some()
    }

    pub(super) fn has_fault(&self, test: impl Fn(Fault) -> bool) -> bool {
        self.faults.iter().any(|&(_, fault)| test(fault))
    }
}

/// Which of the scenario's messages it is.
pub(super) fn number(delivery: &Delivery) -> usize {
    delivery.routing_key().parse().expect("each message has its number there")
}

impl fmt::Debug for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { queue, listener, prefetch, finish_buffered, replicas, workers, .. } = self;
        write!(
            f,
            "{queue:?}, {listener:?}, prefetch {prefetch:?}, finish_buffered {finish_buffered}, \
             {replicas} replicas of {workers} workers, {} messages, {} faults, {:?}",
            self.messages.len(),
            self.faults.len(),
            self.dependency,
        )?;
        self.group.iter().try_for_each(|group| write!(f, ", {group}, latency {:?}", self.latency))
    }
}
