//! Sends the replies of a queue's listener.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use tokio::time::Instant;

use super::disposition::Disposer;
use crate::{
    Error, ErrorKind,
    listener::{Delivery, Fault},
    message::{Destination, Message, Priority, Text},
    publisher::ConfirmChannel,
    telemetry::LogLimit,
    util::lock,
};

/// Senders choose the addresses, so only this many are remembered.
const REMEMBERED: usize = 1024;
/// A likelier reading can become right, as when a caller declares its queue again.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);

pub(super) struct Replies {
    /// Apart from copies, because the sender of a request chooses where its reply goes.
    channel: ConfirmChannel,
    routes: Mutex<Routes>,
    log: LogLimit,
}

impl Replies {
    pub(super) fn new(channel: ConfirmChannel, queue: &str) -> Self {
        let log = LogLimit::new("replies that went nowhere", Some(queue));
        Self { channel, routes: Mutex::default(), log }
    }

    /// Sends to the request's address if it has one, and otherwise to `destination`.
    ///
    /// A reply that the broker refuses fails its request, unless it is going where the container
    /// was told to send it. Then the fault is not the request's, and it waits for a repair.
    ///
    /// Gives `None` if the worker retires first.
    pub(super) async fn send(
        &self,
        disposer: &Disposer,
        request: &Delivery,
        destination: Destination,
        mut reply: Message,
    ) -> Option<Result<(), Fault>> {
        // Spring sends 0, and from RabbitMQ 4.3 our default would starve a Spring replica's replies.
        reply.priority.get_or_insert(request.priority().min(Priority::NORMAL));
        // Left in a reply that is made from the request, it would have the answer answered for ever.
        reply.reply_to.take_if(|own| Some(&*own) == request.reply_to.as_ref());

        let context = &disposer.status.context;
        let address = request.reply_address();
        let configured =
            address.is_none() && context.container.rules.reply_to.as_ref() == Some(&destination);
        let attempt = || async {
            let sent = match address {
                Some(address) => self.send_to_address(address, &reply).await,
                None => self.channel.send(destination.clone(), reply.clone()).await,
            };
            match sent {
                // The request has been handled, and its caller has most likely left.
                Err(error) if error.kind() == ErrorKind::Unroutable && address.is_some() => {
                    context.meters.unroutable_replies.increment(1);
                    if self.log.admit() {
                        tracing::warn!(
                            queue = request.queue(),
                            message_id = request.id(),
                            reply_to = address.map(Text::as_str),
                            "a reply went nowhere, because no queue takes the request's address"
                        );
                    }
                    Ok(Ok(()))
                }
                Err(error) if error.kind() == ErrorKind::TooLarge || !configured => {
                    Ok(Err(Fault::unsendable_reply(error)))
                }
                sent => sent.map(Ok),
            }
        };
        disposer.insist("reply to", &self.channel, attempt).await
    }

    /// Tries what the address can mean, until a queue takes the reply. If none does, the error is
    /// that of the address's usual meaning, or `Unroutable` if nothing of that name exists.
    async fn send_to_address(&self, address: &Text, reply: &Message) -> Result<(), Error> {
        let readings = lock(&self.routes).readings(address, Instant::now);
        let mut failures = Vec::new();
        for reading in readings {
            // Before RabbitMQ 4.2 a mandatory direct reply comes back though it was delivered. Later
            // brokers take it even if its caller has left.
            let mandatory = !reading.is_direct_reply();
            let destination = Destination { mandatory, ..reading.clone() };
            let Err(error) = self.channel.send(destination, reply.clone()).await else {
                if !failures.is_empty() {
                    lock(&self.routes).remember(address, reading, Instant::now());
                }
                return Ok(());
            };
            match (error.kind(), reading.queue_name()) {
                (ErrorKind::Unroutable, _) | (ErrorKind::Refused, None) => {}
                (ErrorKind::Refused, _) if error.to_string().contains("ACCESS_REFUSED") => {
                    lock(&self.routes).queues_forbidden = true;
                }
                // The queue exists and is full, or it may have the reply.
                _ => return Err(error),
            }
            failures.push((reading, error));
        }
        // A queue `app/gone` that has been deleted also reads as a missing exchange `app`.
        let unroutable = |error: &Error| error.kind() == ErrorKind::Unroutable;
        let missing = |error: &Error| error.to_string().contains("NOT_FOUND - no exchange");
        let mut errors = failures.iter().map(|(_, error)| error);
        if errors.clone().all(|error| unroutable(error) || missing(error))
            && let Some(error) = errors.find(|error| unroutable(error))
        {
            return Err(error.clone());
        }
        let usual = Destination::from_address(address.as_bytes());
        let failure = failures.into_iter().find(|(reading, _)| *reading == usual);
        Err(failure.expect("an address's usual meaning is among its readings").1)
    }
}

/// What earlier replies have shown. A wrong reading costs a round trip, and a refused one the
/// channel.
#[derive(Default)]
struct Routes {
    /// The addresses whose likeliest reading was wrong, with the right one and when it was found.
    found: HashMap<Text, (Destination, Instant)>,
    /// The user may not write to the default exchange.
    queues_forbidden: bool,
}

impl Routes {
    fn readings(&self, address: &Text, now: impl Fn() -> Instant) -> Vec<Destination> {
        let found = self.found.get(address).filter(|(_, at)| now() < *at + REMEMBERED_FOR);
        let mut readings = Destination::readings_of(address.as_bytes());
        readings.sort_by_key(|reading| {
            let forbidden = self.queues_forbidden && reading.queue_name().is_some();
            (found.is_none_or(|(found, _)| found != reading), forbidden)
        });
        readings
    }

    fn remember(&mut self, address: &Text, reading: Destination, now: Instant) {
        if self.found.len() >= REMEMBERED {
            self.found.clear();
        }
        self.found.insert(address.clone(), (reading, now));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};

    use super::*;

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn the_reading_that_worked_comes_first_for_a_while_and_none_is_lost(
            address in "(queue|exchange|a|[/:]){1,6}".prop_map(Text::from),
            worked: Index,
            queues_forbidden: bool,
        ) {
            let all = Destination::readings_of(address.as_bytes());
            let mut routes = Routes { queues_forbidden, ..Routes::default() };
            let now = Instant::now();
            let afresh = routes.readings(&address, || now);
            routes.remember(&address, worked.get(&all).clone(), now);
            prop_assert_eq!(routes.readings(&address, || now + REMEMBERED_FOR), afresh);
            let ordered = routes.readings(&address, || now);
            prop_assert_eq!(&ordered[0], worked.get(&all));
            prop_assert!(ordered.len() == all.len() && all.iter().all(|one| ordered.contains(one)));
        }
    }

    #[test]
    fn a_flood_of_addresses_is_not_kept() {
        let mut routes = Routes::default();
        for number in 0..3 * REMEMBERED {
            routes.remember(
                &format!("a/{number}").into(),
                Destination::exchange("a", ""),
                Instant::now(),
            );
        }
        assert!(routes.found.len() <= REMEMBERED);
    }
}
