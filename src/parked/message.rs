//! What a parked message says about its failure, whoever parked it. It does no I/O.

use std::time::SystemTime;

use crate::{
    message::carried::{ATTEMPTS, DEATH, DELAYS, FAILED_QUEUE},
    message::{Destination, HeaderValue, Headers, Message, Partitioning},
    retry::copy::{self, ERROR, FAILED_AT, FAILED_GROUP},
};

/// Spring AMQP's `RepublishMessageRecoverer` adds it.
const STACK_TRACE: &str = "x-exception-stacktrace";

/// A message in a parking queue, and what is known of its failure.
#[derive(Clone, Debug)]
pub struct ParkedMessage {
    message: Message,
    queue: String,
    destination: Destination,
    error: Option<String>,
    failed_at: Option<SystemTime>,
}

impl ParkedMessage {
    /// Gives `None` unless the message failed in `queue`, or in a partition of that group.
    /// `unmarked` is the answer for one whose headers do not say.
    pub(super) fn read(message: &Message, queue: &str, unmarked: bool) -> Option<Self> {
        let headers = &message.headers;
        let in_group = headers.get_str(FAILED_GROUP) == Some(queue);
        let queue = headers.get_str(FAILED_QUEUE).filter(|_| in_group).unwrap_or(queue);
        let deaths = headers.get(DEATH).and_then(HeaderValue::as_array).unwrap_or_default();
        let death = deaths
            .iter()
            .filter_map(HeaderValue::as_table)
            .find(|death| death.get_str("queue") == Some(queue));
        let error = headers.get(ERROR).and_then(HeaderValue::to_text);
        let recorded_here = match headers.get_str(FAILED_QUEUE) {
            Some(failed_queue) => failed_queue == queue,
            // Spring names no queue, and keeps the deaths of earlier ones.
            None if error.is_some() || headers.get(STACK_TRACE).is_some() || deaths.is_empty() => {
                unmarked
                    || copy::origin(headers)
                        .is_some_and(|origin| origin.queue_name() == Some(queue))
            }
            None => false,
        };
        if !recorded_here && death.is_none() {
            return None;
        }
        let own = Some(headers).filter(|_| recorded_here);
        let reason = || Some(format!("dead-lettered by the broker: {}", death?.get_str("reason")?));
        let failed_at = own.and_then(|own| own.get(FAILED_AT)).or_else(|| death?.get("time"));
        Some(Self {
            destination: own
                .and_then(copy::origin)
                .or_else(|| sent_to(death?))
                .unwrap_or_else(|| Destination::queue(queue)),
            error: own.and(error).map(|error| error.as_str().to_owned()).or_else(reason),
            failed_at: failed_at.and_then(HeaderValue::as_time),
            message: message.clone(),
            queue: queue.to_owned(),
        })
    }

    /// The message, with the headers that record its failure. A compressed body is still
    /// compressed.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Takes the message.
    pub fn into_message(self) -> Message {
        self.message
    }

    /// The queue that it failed in, and to which a replay returns it.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// Where its sender sent it or, if that was not recorded, the queue that it failed in.
    pub fn destination(&self) -> &Destination {
        &self.destination
    }

    /// The text of its last failure, or the broker's reason for dead-lettering it.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// When it last failed, to the second. Spring AMQP does not record that.
    pub fn failed_at(&self) -> Option<SystemTime> {
        self.failed_at
    }

    /// How many calls failed, if whoever parked it counted them.
    pub fn attempts(&self) -> Option<u32> {
        self.message.headers.get_int(ATTEMPTS)
    }

    pub(super) fn with_message(self, message: Message) -> Self {
        Self { message, ..self }
    }

    /// Whether its key chose its queue. One that the broker dead-lettered names no group.
    pub(super) fn is_partitioned(&self) -> bool {
        self.message.headers.get(FAILED_GROUP).is_some()
            || Partitioning::count_in(self.destination.routing_key()).is_some()
    }

    /// The copy that starts again in its queue.
    pub(super) fn replay(&self) -> Message {
        let mut copy = self.message.clone();
        for name in [ERROR, STACK_TRACE, ATTEMPTS, DELAYS, FAILED_AT, FAILED_GROUP] {
            copy.headers.remove(name);
        }
        copy.disarm();
        copy::mark_origin(&mut copy.headers, &self.queue, &self.destination);
        copy
    }
}

fn sent_to(death: &Headers) -> Option<Destination> {
    let key = death.get("routing-keys")?.as_array()?.first()?.to_text()?;
    Some(Destination::received(death.get("exchange")?.to_text()?, key))
        .filter(|destination| destination.check().is_ok())
}
