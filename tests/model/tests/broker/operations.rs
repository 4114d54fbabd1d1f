//! A seeded choice among the operations that a client may do next.

use std::ops::Range;

use fastrand::Rng;
use model::Delivery;

/// How many channels are open. One that closes is replaced in its slot.
pub(crate) const SLOTS: usize = 3;

#[derive(Clone, Debug)]
pub(crate) enum Operation {
    Publish(Range<u32>),
    DeadLetter {
        message: u32,
        count: u32,
    },
    Consume {
        slot: usize,
        consumer: u32,
        prefetch: u16,
    },
    Cancel {
        slot: usize,
        consumer: u32,
    },
    /// A multiple ack with a cancel right behind it, to catch deliveries in transit.
    AckAndCancel {
        slot: usize,
        tag: u64,
        consumer: u32,
    },
    Ack {
        slot: usize,
        tag: u64,
        multiple: bool,
    },
    Nack {
        slot: usize,
        tag: u64,
    },
    Reject {
        slot: usize,
        tag: u64,
        requeue: bool,
    },
    Reopen {
        slot: usize,
    },
}

/// Seeds take turns at these, since no one mixture reaches every rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Workload {
    /// Small windows, with the queue often empty.
    Trickle,
    /// Wide windows, with a backlog.
    Backlog,
    /// Two messages that nobody acks, so that they reach the default limit.
    Poison,
}

/// What the client knows of one channel.
#[derive(Debug, Default)]
struct Slot {
    consumers: Vec<u32>,
    unacked: Vec<Delivery>,
}

#[derive(Debug)]
pub(crate) struct Operations {
    rng: Rng,
    workload: Workload,
    slots: [Slot; SLOTS],
    messages: u32,
    consumers: u32,
}

impl Operations {
    pub(crate) fn new(seed: u64) -> Self {
        let workload = [Workload::Trickle, Workload::Backlog, Workload::Poison][seed as usize % 3];
        let rng = Rng::with_seed(seed);
        Self { rng, workload, slots: Default::default(), messages: 0, consumers: 0 }
    }

    pub(crate) fn received(&mut self, slot: usize, delivery: Delivery) {
        self.slots[slot].unacked.push(delivery);
    }

    pub(crate) fn unacked(&self, slot: usize) -> &[Delivery] {
        &self.slots[slot].unacked
    }

    /// The next operation on a queue with `len` messages.
    pub(crate) fn next(&mut self, len: usize) -> Operation {
        loop {
            if let Some(operation) = self.attempt(len) {
                return operation;
            }
        }
    }

    /// Closes every channel and takes all that is left, which shows its order and counts.
    pub(crate) fn ending(&self) -> Vec<Operation> {
        let closes = (0..SLOTS).map(|slot| Operation::Reopen { slot });
        let drain = Operation::Consume { slot: 0, consumer: self.consumers, prefetch: 0 };
        closes.chain([drain]).collect()
    }

    /// Notes an operation that is about to be played.
    pub(crate) fn record(&mut self, operation: &Operation) {
        match *operation {
            Operation::Publish(Range { end, .. }) => self.messages = end,
            Operation::DeadLetter { message, .. } => self.messages = message + 1,
            Operation::Consume { slot, consumer, .. } => {
                self.consumers = consumer + 1;
                self.slots[slot].consumers.push(consumer);
            }
            Operation::Cancel { slot, consumer } => {
                self.slots[slot].consumers.retain(|other| *other != consumer);
            }
            Operation::AckAndCancel { slot, tag, consumer } => {
                self.record(&Operation::Ack { slot, tag, multiple: true });
                self.record(&Operation::Cancel { slot, consumer });
            }
            Operation::Ack { slot, tag, multiple: true } => {
                self.slots[slot].unacked.retain(|delivery| delivery.tag > tag);
            }
            Operation::Ack { slot, tag, .. }
            | Operation::Nack { slot, tag }
            | Operation::Reject { slot, tag, .. } => {
                self.slots[slot].unacked.retain(|delivery| delivery.tag != tag);
            }
            Operation::Reopen { slot } => self.slots[slot] = Slot::default(),
        }
    }

    fn attempt(&mut self, len: usize) -> Option<Operation> {
        let (capacity, burst, prefetches): (_, _, &[u16]) = match self.workload {
            Workload::Trickle => (12, 3, &[1, 1, 2, 3]),
            Workload::Backlog => (70, 30, &[1, 2, 4, 7, 7, 40]),
            Workload::Poison => (2, 1, &[0, 1, 2]),
        };
        let (rng, message) = (&mut self.rng, self.messages);
        let slot = rng.usize(..SLOTS);
        let Slot { consumers, unacked } = &self.slots[slot];
        let settles = self.workload != Workload::Poison;
        let tag = rng.choice(unacked).map(|delivery| delivery.tag);

        Some(match rng.u32(..100) {
            0..14 if len < capacity => Operation::Publish(message..message + rng.u32(1..=burst)),
            14..19 if len < capacity => {
                Operation::DeadLetter { message, count: rng.choice([1, 1, 2, 3, 3, 3, 21])? }
            }
            19..31 if consumers.len() < 3 && (settles || consumers.is_empty()) => {
                let prefetch = *rng.choice(prefetches)?;
                Operation::Consume { slot, consumer: self.consumers, prefetch }
            }
            31..36 if settles || tag.is_some() => {
                Operation::Cancel { slot, consumer: *rng.choice(consumers)? }
            }
            36..42 if settles => {
                // Few enough for one batch to stay within 32, past which 3.13 shuffles it.
                let Delivery { tag, consumer, .. } =
                    *rng.choice(&unacked[..unacked.len().min(8)])?;
                consumers.contains(&consumer).then_some(())?;
                Operation::AckAndCancel { slot, tag, consumer }
            }
            42..60 if settles => Operation::Ack { slot, tag: tag?, multiple: rng.bool() },
            60..63 if settles => Operation::Reject { slot, tag: tag?, requeue: false },
            63..76 => Operation::Nack { slot, tag: tag? },
            76..94 => Operation::Reject { slot, tag: tag?, requeue: true },
            94..100 if settles || tag.is_some() => Operation::Reopen { slot },
            _ => return None,
        })
    }
}
