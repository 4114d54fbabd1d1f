//! The model and a real queue, kept in step.

use std::{array, iter, time::Duration};

use harness::{PATIENCE, Rabbit, within};
use model::{ChannelId, Delivery, Kind, Queue, Rules, Version};
use tokio::time::{Instant, sleep};

use crate::{
    operations::{Operation, Operations, SLOTS},
    real::RealQueue,
};

const OPERATIONS_PER_SEED: usize = 200;

/// How much was compared.
#[derive(Debug, Default)]
pub(crate) struct Coverage {
    operations: usize,
    deliveries: usize,
    pub(crate) redeliveries: usize,
    pub(crate) deletions: usize,
    pub(crate) dead_lettered: usize,
    /// Cancels that followed an ack which had checked messages out to their consumer.
    cancels_raced: usize,
    /// Those of them that made the broker take the messages back.
    pub(crate) cancels_returning: usize,
}

/// What a client can see after one operation.
#[derive(Debug, Default, PartialEq)]
struct Outcome {
    deliveries: [Vec<Delivery>; SLOTS],
    /// Sorted, because dead-lettering promises no order.
    deleted: Vec<u32>,
    ready: u32,
    consumers: u32,
}

impl Outcome {
    /// Whether this could still turn into `expected`, if the broker is given time.
    fn may_become(&self, expected: &Self) -> bool {
        let mut channels = iter::zip(&self.deliveries, &expected.deliveries);
        channels.all(|(seen, expected)| seen.iter().all(|delivery| expected.contains(delivery)))
            && self.deleted.iter().all(|message| expected.deleted.contains(message))
    }
}

pub(crate) struct Comparison<'a> {
    rules: Rules,
    seed: u64,
    model: Queue,
    channels: [ChannelId; SLOTS],
    real: RealQueue<'a>,
    operations: Operations,
    history: Vec<String>,
    pub(crate) coverage: &'a mut Coverage,
}

impl<'a> Comparison<'a> {
    pub(crate) async fn start(
        rabbit: &'a Rabbit,
        rules: Rules,
        seed: u64,
        coverage: &'a mut Coverage,
    ) -> Self {
        let real = within(PATIENCE, RealQueue::declare(rabbit, format!("seed-{seed}"), rules));
        let mut model = Queue::new(rules);
        Self {
            rules,
            seed,
            channels: array::from_fn(|_| model.open()),
            model,
            real: real.await.expect("declare the queue"),
            operations: Operations::new(seed),
            history: Vec::new(),
            coverage,
        }
    }

    /// Plays the seed's operations.
    pub(crate) async fn run(mut self) {
        for _ in 0..OPERATIONS_PER_SEED {
            let operation = self.operations.next(self.model.len());
            if !self.endangers_the_queue(&operation) {
                self.step(operation).await;
            }
        }
        for operation in self.operations.ending() {
            self.step(operation).await;
        }
        self.finish().await;
    }

    pub(crate) async fn finish(self) {
        within(PATIENCE, self.real.delete()).await.expect("delete the queue");
    }

    /// Once a new message has overtaken the backlog of a classic queue, 3.13 can fail an assertion
    /// of its own some deliveries later, and the queue crashes. One test stops at the overtaking.
    fn endangers_the_queue(&self, operation: &Operation) -> bool {
        if (self.rules.kind, self.rules.version) != (Kind::Classic, Version::V3_13)
            || !matches!(operation, Operation::Publish(_) | Operation::DeadLetter { .. })
        {
            return false;
        }
        let mut trial = self.model.clone();
        trial.publish(0);
        self.model.ready() > 0 && trial.ready() == self.model.ready()
    }

    /// Plays one operation to both sides, and panics unless they come to agree.
    pub(crate) async fn step(&mut self, operation: Operation) {
        self.history.push(format!("{operation:?}"));
        self.operations.record(&operation);
        if let Err(error) = within(PATIENCE, self.real.play(&operation)).await {
            self.fail(&format!("the broker refused that: {error}"));
        }
        let expected = self.predict(operation);
        self.await_outcome(&expected).await;

        self.coverage.operations += 1;
        self.coverage.deletions += expected.deleted.len();
        for (slot, deliveries) in expected.deliveries.into_iter().enumerate() {
            for delivery in deliveries {
                self.history.push(format!("    slot {slot} got {delivery:?}"));
                self.operations.received(slot, delivery);
                self.coverage.deliveries += 1;
                self.coverage.redeliveries += usize::from(delivery.redelivered);
            }
            assert_eq!(self.model.held(self.channels[slot]), self.operations.unacked(slot).len());
        }
        let held: usize = (0..SLOTS).map(|slot| self.operations.unacked(slot).len()).sum();
        assert_eq!(self.model.len(), expected.ready as usize + held);
    }

    fn predict(&mut self, operation: Operation) -> Outcome {
        let mut outcome = Outcome::default();
        let (model, channels) = (&mut self.model, &mut self.channels);
        let deleted_before = model.deleted().len();
        match operation {
            Operation::Publish(messages) => messages.for_each(|message| model.publish(message)),
            Operation::DeadLetter { message, count } => {
                self.coverage.dead_lettered += 1;
                model.publish_dead_lettered(message, count);
            }
            Operation::Consume { slot, consumer, prefetch } => {
                model.consume(channels[slot], consumer, prefetch);
            }
            Operation::Cancel { slot, consumer } => model.cancel(channels[slot], consumer),
            Operation::AckAndCancel { slot, tag, consumer } => {
                model.ack(channels[slot], tag, true);
                outcome.deliveries[slot] = self.race_cancel(slot, consumer);
            }
            Operation::Ack { slot, tag, multiple } => model.ack(channels[slot], tag, multiple),
            Operation::Nack { slot, tag } => model.nack(channels[slot], tag),
            Operation::Reject { slot, tag, requeue } => model.reject(channels[slot], tag, requeue),
            Operation::Reopen { slot } => {
                model.close(channels[slot]);
                channels[slot] = model.open();
            }
        }

        for (deliveries, channel) in iter::zip(&mut outcome.deliveries, self.channels) {
            deliveries.extend(iter::from_fn(|| self.model.deliver(channel)));
        }
        outcome.deleted = self.model.deleted()[deleted_before..].to_vec();
        outcome.deleted.sort_unstable();
        Outcome { ready: self.model.ready(), consumers: self.model.consumers(), ..outcome }
    }

    /// Cancels in the model, once it has delivered as much to the consumer as the broker did.
    /// The broker decides who wins that race, and the model must get the consequences right.
    fn race_cancel(&mut self, slot: usize, consumer: u32) -> Vec<Delivery> {
        let channel = self.channels[slot];
        let is_its = |delivery: &Delivery| delivery.consumer == consumer;
        let last = self.real.received(slot).into_iter().rfind(is_its);

        let mut undisturbed = self.model.clone();
        let raced = iter::from_fn(|| undisturbed.deliver(channel)).any(|next| is_its(&next));
        self.coverage.cancels_raced += usize::from(raced);
        self.coverage.cancels_returning += usize::from(raced && last.is_none());

        // A classic queue never takes anything back, so there the model gets no such help.
        let mut delivered = Vec::new();
        while self.rules.kind == Kind::Quorum
            && delivered.last().map(|next: &Delivery| next.tag) < last.map(|last| last.tag)
            && let Some(delivery) = self.model.deliver(channel)
        {
            delivered.push(delivery);
        }
        self.model.cancel(channel, consumer);
        delivered
    }

    /// A delivery too many that comes after this returns fails the next step instead.
    async fn await_outcome(&mut self, expected: &Outcome) {
        let deadline = Instant::now() + PATIENCE;
        let mut seen = Outcome::default();
        loop {
            (seen.ready, seen.consumers) = within(PATIENCE, self.real.counts())
                .await
                .unwrap_or_else(|error| self.fail(&format!("the broker gave no counts: {error}")));
            seen.deliveries = array::from_fn(|slot| self.real.received(slot));
            seen.deleted.extend(self.real.take_deleted());
            seen.deleted.sort_unstable();
            if seen == *expected {
                return self.real.forget_received();
            }
            if !seen.may_become(expected) || Instant::now() > deadline {
                self.fail(&format!("model:  {expected:?}\nbroker: {seen:?}"));
            }
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// The tag of the latest delivery that a slot holds.
    pub(crate) fn last_tag(&self, slot: usize) -> u64 {
        self.operations.unacked(slot).last().expect("an unacked delivery").tag
    }

    fn fail(&self, why: &str) -> ! {
        panic!("{}\n{why}\nseed {} with {:?}", self.history.join("\n"), self.seed, self.rules);
    }
}
