//! A worker's record of one message, from its arrival to its settlement.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use bytes::Bytes;
use tokio::time::Instant;
use xxhash_rust::xxh3::Xxh3Default;

use super::{
    Admission, Rules,
    delivery_limit::Risk,
    schedule::{Key, Keyed},
    stalls::Stall,
};
use crate::{
    Error,
    amqp::{Charge, Inbound, Spilled},
    listener::{Delivery, Failure, Fault, Source},
    message::carried,
    message::{DELIVERY_COUNT, Destination, Message},
    retry::{Progress, copy},
    util::Backoff,
};

/// How an attempt ended: perhaps with a reply, or with a fault. Every form of listener ends in
/// this.
type Outcome = Result<Option<Box<Message>>, Box<Fault>>;

/// The right to settle one delivery. No channel but its own accepts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Receipt {
    pub(super) channel: u32,
    pub(super) tag: u64,
}

#[derive(Debug)]
pub(crate) struct Unsettled {
    pub(crate) delivery: Delivery,
    pub(crate) progress: Progress,
    /// Of the latest attempt. A fault before the first one means that there can be no call.
    pub(crate) outcome: Outcome,
    /// `None` once it has been acked on receipt.
    pub(super) receipt: Option<Receipt>,
    pub(super) arrived: Instant,
    /// How often its queue has had it returned.
    pub(super) returns: u32,
    pub(super) risk: Risk,
    pub(super) fragment: bool,
    /// It is being parked for killing the process.
    pub(super) convicted: bool,
    /// Its latest call ran alone in the process, and failed.
    pub(super) failed_alone: bool,
    /// Its batch had to wait through no fault of its own, and is to be called again as a batch.
    pub(super) batched: bool,
    pub(super) failures: Option<Box<Failures>>,
    pub(super) key: Option<Key>,
    /// Only a large or unpacked message has this.
    pub(super) storage: Option<Box<Storage>>,
}

/// The charges are here, and not in the delivery, which a listener may keep for ever.
#[derive(Debug, Default)]
pub(super) struct Storage {
    charges: Vec<Charge>,
    spilled: Option<Spilled>,
    loaded: bool,
    /// The message as it came, if the listener sees it decompressed.
    compressed: Option<Message>,
}

/// What a worker remembers of a message's failures.
#[derive(Debug)]
pub(super) struct Failures {
    pub(super) since: Instant,
    /// Those that the circuit breaker has judged.
    pub(super) calls: usize,
    pub(super) outage: Option<Outage>,
}

/// Kept while a message waits for a dependency that is unavailable.
#[derive(Debug, Default)]
pub(super) struct Outage {
    pub(super) waits: u32,
    pub(super) backoff: Backoff,
    pub(super) stall: Option<Stall>,
}

impl Unsettled {
    pub(super) fn new(
        mut inbound: Box<Inbound>,
        source: Arc<Source>,
        channel: u32,
        arrived: Instant,
    ) -> Self {
        let Inbound { envelope, charge, spilled, .. } = &mut *inbound;
        let storage = (charge.is_some() || spilled.is_some()).then(|| {
            let charges = charge.take().into_iter().collect();
            Box::new(Storage { charges, spilled: spilled.take(), ..Storage::default() })
        });
        Self {
            receipt: Some(Receipt { channel, tag: envelope.tag }),
            delivery: Delivery::new(inbound, source),
            progress: Progress::default(),
            outcome: Ok(None),
            arrived,
            returns: 0,
            risk: Risk::Low,
            fragment: false,
            convicted: false,
            failed_alone: false,
            batched: false,
            failures: None,
            key: None,
            storage,
        }
    }

    /// The size of its body, if that is on disk.
    pub(super) fn spilled_size(&self) -> Option<usize> {
        Some(self.storage.as_ref()?.spilled.as_ref()?.len())
    }

    /// Whether there is room to read its body back, or to decompress it.
    pub(super) fn fits(&self, admission: &Admission) -> bool {
        match self.spilled_size() {
            Some(size) => admission.has_room(size),
            // One that has been read back is itself what takes the room.
            None => !self.delivery.may_expand() || self.is_loaded() || admission.has_room(0),
        }
    }

    fn is_loaded(&self) -> bool {
        self.storage.as_ref().is_some_and(|storage| storage.loaded)
    }

    /// Takes the body's place on disk, and counts it as in memory.
    pub(super) fn begin_load(&mut self, admission: &Admission) -> Option<Spilled> {
        let storage = self.storage.as_mut()?;
        let spilled = storage.spilled.take()?;
        storage.loaded = true;
        storage.charges.extend(admission.charge(spilled.len()));
        Some(spilled)
    }

    pub(super) fn end_load(&mut self, body: Bytes) {
        self.delivery.inbound_mut().message.body = body;
    }

    /// Undoes what made it a copy, if it is one, without running user code or decoding its body.
    pub(super) fn restore(&mut self) {
        if !copy::may_be_one(self.delivery.headers()) {
            return;
        }
        let source = Arc::clone(self.delivery.source());
        let Inbound { envelope, message, .. } = self.delivery.inbound_mut();
        if let Err(error) = copy::unpack(message) {
            self.outcome = Err(Box::new(Fault::permanent(error)));
        }
        if let Some((progress, origin)) = copy::resume(&message.headers, &source.queue) {
            self.progress = progress;
            if let Some(origin) = origin {
                envelope.destination = origin;
            }
        }
    }

    /// Decompresses it, and splits it if it is a Spring batch. Gives what then takes its place, if
    /// anything does.
    pub(super) fn unpack(&mut self, rules: &Rules, admission: &Admission) -> Vec<Self> {
        self.restore();
        if self.outcome.is_err() || !self.delivery.may_expand() {
            return Vec::new();
        }
        self.expand(rules.max_decompressed_size, admission).unwrap_or_else(|error| {
            self.outcome = Err(Box::new(Fault::permanent(error)));
            Vec::new()
        })
    }

    pub(super) fn find_key(&mut self, rules: &Rules) {
        let Some(key) = rules.key.as_ref().filter(|_| self.outcome.is_ok()) else { return };
        match catch_unwind(AssertUnwindSafe(|| key(&self.delivery))) {
            Ok(key) => self.key = key,
            Err(panic) => {
                let text = Fault::from(Failure::panicked(panic)).text;
                let fault = Fault::permanent(format_args!("the key function {text}"));
                self.outcome = Err(Box::new(fault));
            }
        }
    }

    /// Gives nothing for a message that is neither compressed nor a batch.
    fn expand(&self, limit: usize, admission: &Admission) -> Result<Vec<Self>, Error> {
        let part = |message: Message, compressed: Option<Message>| {
            let size = size_of::<(Self, Message)>()
                + message.encode_properties().map_or(0, |properties| properties.len())
                + message.body().len()
                + compressed.as_ref().map_or(0, |compressed| compressed.body().len());
            let inbound = Inbound::new(self.delivery.envelope().clone(), message);
            let charges = admission.charge(size).into();
            Self {
                delivery: Delivery::new(Box::new(inbound), self.delivery.source().clone()),
                outcome: Ok(None),
                fragment: compressed.is_none(),
                failures: None,
                key: None,
                storage: Some(Box::new(Storage { charges, compressed, ..Storage::default() })),
                ..*self
            }
        };
        let (original, inflated) = (self.delivery.message(), self.delivery.inflated(limit)?);
        Ok(match (inflated.as_ref().unwrap_or(original).fragments()?, inflated) {
            (Some(fragments), _) => fragments.into_iter().map(|one| part(one, None)).collect(),
            (None, Some(message)) => vec![part(message, Some(original.clone()))],
            (None, None) => Vec::new(),
        })
    }

    /// Whether a crash may be why it has come back. One return is everyday business, but a classic
    /// queue does not count them.
    pub(super) fn is_suspect(&self) -> bool {
        self.delivery.redelivered() && self.returns != 1
    }

    /// Whether it must be out of its queue before any call can kill the process.
    pub(super) fn is_rescue(&self) -> bool {
        self.risk == Risk::Doomed || self.convicted
    }

    pub(super) fn failures(&mut self, now: Instant) -> &mut Failures {
        self.failures
            .get_or_insert_with(|| Box::new(Failures { since: now, calls: 0, outage: None }))
    }

    pub(super) fn take_outcome(&mut self) -> Outcome {
        std::mem::replace(&mut self.outcome, Ok(None))
    }

    /// The same for each delivery of one message, in any process. It names a stored mark.
    pub(crate) fn fingerprint(&self) -> u128 {
        let mut message = self.delivery.message().clone();
        for count in [DELIVERY_COUNT, carried::ACQUIRED_COUNT] {
            message.headers.remove(count);
        }
        // The broker sorts the headers when it adds a count.
        message.headers.sort();
        let mut hash = Xxh3Default::new();
        hash.update(&message.encode_properties().unwrap_or_default());
        hash.update(message.body());
        hash.digest128()
    }

    /// The copy to park or delay.
    pub(crate) fn copy(&self, error: &str) -> Message {
        let (queue, origin) = (self.delivery.queue(), self.delivery.destination());
        copy::of(self.original(), &copy::Report { queue, origin, error, progress: self.progress })
    }

    /// The copy that takes its place in its own queue.
    pub(crate) fn renewal(&self) -> Message {
        let mut copy = copy::renewal(self.original());
        copy::mark_origin(&mut copy.headers, self.delivery.queue(), self.delivery.destination());
        copy
    }

    fn original(&self) -> Message {
        let compressed = self.storage.as_ref().and_then(|storage| storage.compressed.as_ref());
        compressed.unwrap_or(self.delivery.message()).clone()
    }

    /// Finds where its reply goes, and ties that to it as Spring AMQP does.
    pub(super) fn address(
        &self,
        reply: &mut Message,
        fallback: Option<&Destination>,
    ) -> Result<Destination, Fault> {
        let request = &self.delivery;
        // The caller may be gone, and before RabbitMQ 4.2 a mandatory direct reply always comes
        // back.
        let destination = (request.reply_to().map(Destination::allow_unroutable))
            .or_else(|| reply.destination.take().map(|own| *own))
            .or_else(|| fallback.cloned());
        let destination = destination.ok_or_else(|| {
            Fault::permanent(
                "the listener replied, but neither the message nor the container has a `reply_to`",
            )
        })?;
        let correlation_id =
            request.correlation_id.as_ref().filter(|id| !id.as_str().trim().is_empty());
        reply.correlation_id = correlation_id.or(request.id.as_ref()).cloned();
        reply.stamp();
        destination
            .check()
            .and_then(|()| reply.encode_properties())
            .map_err(Fault::unsendable_reply)?;
        Ok(destination)
    }
}

impl Keyed for Unsettled {
    fn key(&self) -> Option<&Key> {
        self.key.as_ref()
    }
}
