//! What a seed chooses for replicas that share partitions, and which of them are meant to run.

use std::{fmt, time::Duration};

use fastrand::Rng;
use model::{Kind, Version};

use super::{
    Time,
    dependency::{Dependency, Trouble},
    scenario::{Behaviour, Fault, Listener, Message, Scenario, UNREACHABLE, pick},
};
use crate::{ContainerSettings, Partitioned, Partitions, RetryPolicy, protocol::Rules};

const SECOND: Duration = Duration::from_secs(1);
const LONG_RETRY: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Size {
    /// Up to 12 partitions and 5 replicas, with any listener.
    Small,
    /// 64 partitions, up to 16 replicas, a quick listener with keys, and this many messages.
    Large(usize),
}

pub(super) struct Group {
    pub(super) partitions: usize,
    /// For all of a replica's partitions together.
    pub(super) in_flight: usize,
    /// Of each message.
    pub(super) keys: Vec<usize>,
    pub(super) longest_call: Duration,
    long_retries: bool,
    /// The replicas that run from the beginning.
    founders: usize,
}

impl Group {
    pub(super) fn rules(&self, listener: Listener, prefetch: Option<u16>) -> Rules {
        let mut settings =
            ContainerSettings { prefetch, in_flight: self.in_flight, ..Default::default() };
        if self.long_retries {
            settings.retry = RetryPolicy::no_retries().in_process([LONG_RETRY; 3]);
        }
        if let Listener::Batch(size) = listener {
            settings.batch_size = size;
        }
        let mut partitions = Partitioned::new("q", self.partitions as u16).group("group");
        if listener == Listener::Serial {
            partitions = Partitions::existing("group", partitions.queues);
        }
        let batched = matches!(listener, Listener::Batch(_));
        settings.partition_rules(&partitions, batched, None).expect("settings that can work")
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { partitions, in_flight, longest_call, long_retries, .. } = self;
        write!(
            f,
            "{partitions} partitions, in_flight {in_flight}, calls of up to {longest_call:?}, \
             long retries {long_retries}"
        )
    }
}

impl Scenario {
    pub(super) fn partitioned(seed: u64, size: Size) -> Self {
        let random = &mut Rng::with_seed(seed);
        let small = size == Size::Small;
        let (partitions, replicas, count) = match size {
            Size::Small => {
                (pick(random, &[1, 2, 3, 6, 12]), random.usize(2..=5), pick(random, &[10, 60, 200]))
            }
            Size::Large(messages) => (64, 16, messages),
        };
        let in_flight = pick(random, if small { &[1, 1, 2, 4, 16] } else { &[4, 16] });
        let listener = match random.u8(..6) {
            0 if small => Listener::Serial,
            1 if small => Listener::Batch(4),
            _ => Listener::Keyed(in_flight),
        };
        let millis = pick(random, if small { &[0, 1, 20, 200, 2000] } else { &[20] });
        let keys = partitions * pick(random, if small { &[1, 3, 20] } else { &[20] });
        let group = Group {
            partitions,
            in_flight,
            // Some keys are far busier than others.
            keys: (0..count).map(|_| (random.f64().powi(2) * keys as f64) as usize).collect(),
            longest_call: Duration::from_millis(millis),
            long_retries: small && random.bool(),
            // A few changes would seldom reach the full size otherwise.
            founders: if !small && seed % 2 == 1 {
                replicas - 1
            } else {
                random.usize(1..=replicas)
            },
        };
        let version = pick(random, &[Version::V4_2, Version::V4_3]);
        let (kind, delivery_limit) = (Kind::Quorum, Some(UNREACHABLE));
        let latency = pick(random, if small { &[100, 2000, 20_000] } else { &[2000] });
        let mut scenario = Self {
            queue: model::Rules { kind, version, single_active: true, delivery_limit },
            unlimited: true,
            listener,
            prefetch: (small && random.u8(..3) == 0).then(|| random.u16(4..16)),
            finish_buffered: false,
            twins: false,
            replicas,
            workers: partitions,
            latency: Duration::from_micros(latency),
            messages: Vec::new(),
            faults: Vec::new(),
            dependency: Dependency::default(),
            group: None,
            regression: None,
            random: random.fork(),
        };
        let changes = if small { random.usize(1..8) } else { 5 + count / 4000 };
        let end = scenario.choose_changes(random, group.founders, changes);
        scenario.choose_traffic(random, &group, small, end);
        Self { group: Some(group), ..scenario }
    }

    /// The group grows to all its replicas and shrinks to one, over and over. Returns when it ends.
    fn choose_changes(&mut self, random: &mut Rng, founders: usize, changes: usize) -> Time {
        let mut present = Vec::from_iter(0..founders);
        let mut absent = Vec::from_iter(founders..self.replicas);
        let graceful = changes < 50 && random.bool();
        let (mut at, mut growing) = (Time::ZERO, random.bool());
        for _ in 0..changes {
            // Some come in the middle of a move, and some after the balance must be back.
            let (least, most) = pick(random, &[(0, 50), (0, 1500), (2000, 5000), (10_500, 12_000)]);
            at += Duration::from_millis(random.u64(least..most));
            growing = present.len() == 1 || (growing && !absent.is_empty());
            if !absent.is_empty() && random.u8(..10) < if growing { 7 } else { 1 } {
                let replica = absent.swap_remove(random.usize(..absent.len()));
                present.push(replica);
                self.faults.push((at, Fault::Join(replica)));
                continue;
            }
            let place = random.usize(..present.len());
            let replica = present[place];
            let fault = match random.u8(..if graceful { 6 } else { 13 }) {
                0..4 => Fault::Deploy(replica),
                4..6 => Fault::Pause(replica),
                6..10 => Fault::Kill(replica),
                10..12 => Fault::Cut(replica),
                _ => Fault::Outage,
            };
            let ends = !matches!(fault, Fault::Cut(_) | Fault::Outage);
            if ends && present.len() > 1 && random.u8(..10) < if growing { 3 } else { 9 } {
                absent.push(present.swap_remove(place));
                self.faults.push((at, Fault::Dismiss(replica)));
            }
            self.faults.push((at, fault));
        }
        at
    }

    /// Messages come until just after the last change, in bursts that leave backlogs.
    fn choose_traffic(&mut self, random: &mut Rng, group: &Group, small: bool, end: Time) {
        let (count, end) = (group.keys.len(), end + SECOND);
        let burst = if small { pick(random, &[1, 10, 60]) } else { 500 };
        let mut times = Vec::from_iter((0..count.div_ceil(burst)).map(|_| random.f64()));
        times.sort_by(f64::total_cmp);
        let one_in = if small { pick(random, &[20, 20, 1000]) } else { 1000 };
        let messages = (0..count).map(|number| Message {
            sent: end.mul_f64(times[number / burst]),
            takes: group.longest_call.mul_f32(random.f32()),
            behaviour: match random.u32(..one_in) {
                0 => Behaviour::Flaky,
                1 => Behaviour::Hopeless,
                _ => Behaviour::Healthy,
            },
            large: false,
            inherited: false,
        });
        self.messages = messages.collect();
        let from = end.mul_f32(random.f32());
        let time = from..from + SECOND * pick(random, &[3, 30]);
        self.dependency.trouble = match random.u8(..if small { 8 } else { 2 }) {
            0 => Trouble::Down(time),
            1 => Trouble::Unavailable(time),
            2 => Trouble::Ban(time),
            _ => Trouble::None,
        };
    }
}

/// Which replicas are meant to run.
pub(super) struct Roster {
    pub(super) wanted: Vec<bool>,
    /// The starts that have been put off, and whether each is of a new process.
    put_off: Vec<Option<bool>>,
}

impl Roster {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let founders = scenario.group.as_ref().map_or(scenario.replicas, |group| group.founders);
        let wanted = (0..scenario.replicas).map(|replica| replica < founders).collect();
        Self { wanted, put_off: vec![None; scenario.replicas] }
    }

    /// Puts a start off, if the replica is not wanted.
    pub(super) fn keeps_away(&mut self, replica: usize, process: bool) -> bool {
        self.put_off[replica] = (!self.wanted[replica]).then_some(process);
        !self.wanted[replica]
    }

    pub(super) fn dismiss(&mut self, replica: usize) {
        self.wanted[replica] = false;
    }

    /// Gives the start that was put off.
    pub(super) fn recall(&mut self, replica: usize) -> Option<bool> {
        self.wanted[replica] = true;
        self.put_off[replica].take()
    }
}
