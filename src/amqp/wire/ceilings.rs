//! What the limits that ended one connection teach its successors, which would otherwise go past
//! them again and again.

use std::time::Duration;

use tokio::time::Instant;

use super::limit::Limit;
use crate::Error;

/// The broker counts channels in the background, and so for a moment after they have gone: alone,
/// or with their connection.
const CHANNEL_FORGOTTEN: Duration = Duration::from_millis(50);
const CONNECTION_FORGOTTEN: Duration = Duration::from_millis(500);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a limit is believed once probes cannot connect. If it still holds after that, finding
/// out costs the connection.
const BELIEVED_FOR: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Ceilings {
    /// Why a channel may not have a second consumer. We never need a third.
    pub(in crate::amqp) single_consumer: Option<Error>,
    channels: Option<ChannelCeiling>,
}

/// Other connections share the limit, so the room can grow again. A probe finds that out.
#[derive(Debug)]
struct ChannelCeiling {
    most: usize,
    cause: Error,
    /// No channel is opened before this.
    settled: Instant,
    /// A caller has gone without since the latest probe began.
    wanted: bool,
    next_probe: Instant,
    pause: Duration,
    /// How many channels the next probe asks for.
    step: usize,
    /// Since when probes have had no connection, and why the latest had none.
    unchecked: Option<(Instant, Error)>,
}

impl Ceilings {
    /// A connection that had been `granted` so many channels has ended.
    pub(super) fn learn(&mut self, cause: &Error, granted: usize, now: Instant) {
        match Limit::of(cause) {
            Some(Limit::Consumers) => self.single_consumer = Some(cause.clone()),
            Some(Limit::Channels) => {
                let pause = self.channels.as_ref().map_or(SHORTEST_PAUSE, ChannelCeiling::longer);
                self.channels = Some(ChannelCeiling {
                    most: granted,
                    cause: cause.clone(),
                    settled: now + CONNECTION_FORGOTTEN,
                    wanted: false,
                    next_probe: now + pause,
                    pause,
                    step: 1,
                    unchecked: None,
                });
            }
            _ => {}
        }
    }

    /// Fails with the limit unless a connection may have this many channels. It has `open` now.
    pub(in crate::amqp) fn check(
        &mut self,
        channels: usize,
        open: impl Fn() -> usize,
    ) -> Result<(), Error> {
        let Some(ceiling) = self.channels.as_mut().filter(|ceiling| channels > ceiling.most) else {
            return Ok(());
        };
        // A probe would take the room that the connection has yet to fill for more room.
        ceiling.wanted |= open() >= ceiling.most;
        Err(ceiling.cause())
    }

    /// A caller has to wait for another's channel.
    pub(in crate::amqp) fn want_more(&mut self) {
        self.channels.iter_mut().for_each(|ceiling| ceiling.wanted = true);
    }

    /// The limit on channels, if one is known.
    pub(in crate::amqp) fn cause(&self) -> Option<Error> {
        self.channels.as_ref().map(ChannelCeiling::cause)
    }

    /// The number up to which a connection may open channels at this moment.
    pub(in crate::amqp) fn room(&self, last_closed: Option<Instant>, now: Instant) -> usize {
        let Some(ceiling) = &self.channels else { return usize::MAX };
        let forgotten = last_closed.is_none_or(|closed| closed + CHANNEL_FORGOTTEN <= now);
        if forgotten && ceiling.settled <= now { ceiling.most } else { 0 }
    }

    /// How many channels to try for on a spare connection, if it is time to.
    pub(crate) fn begin_probe(&mut self, now: Instant) -> Option<usize> {
        self.channels.take_if(|ceiling| ceiling.has_expired(now));
        let ceiling = self.channels.as_mut().filter(|ceiling| ceiling.next_probe <= now)?;
        if ceiling.most == 0 {
            // A connection with no channel has nothing to lose, and needs no spare.
            (ceiling.most, ceiling.wanted) = (1, false);
            return None;
        }
        std::mem::take(&mut ceiling.wanted).then(|| {
            ceiling.next_probe = now + ceiling.longer();
            ceiling.step
        })
    }

    /// The spare connection was granted so many, and is gone.
    pub(crate) fn end_probe(&mut self, granted: usize, now: Instant) {
        let Some(ceiling) = &mut self.channels else { return };
        ceiling.unchecked = None;
        if granted > 0 {
            ceiling.most += granted;
            ceiling.settled = now + CONNECTION_FORGOTTEN;
        }
        if granted < ceiling.step {
            (ceiling.step, ceiling.pause) = (1, ceiling.longer());
            ceiling.next_probe = now + ceiling.pause;
        } else {
            (ceiling.step, ceiling.next_probe) = (2 * granted, now + SHORTEST_PAUSE);
        }
    }

    /// The spare connection could not be opened, which says nothing of the limit on channels.
    pub(crate) fn fail_probe(&mut self, error: Error, now: Instant) {
        let Some(ceiling) = &mut self.channels else { return };
        let since = ceiling.unchecked.as_ref().map_or(now, |(since, _)| *since);
        ceiling.unchecked = Some((since, error));
        ceiling.pause = ceiling.longer();
        ceiling.next_probe = now + ceiling.pause;
    }
}

impl ChannelCeiling {
    fn has_expired(&self, now: Instant) -> bool {
        self.unchecked.as_ref().is_some_and(|(since, _)| *since + BELIEVED_FOR <= now)
    }

    fn cause(&self) -> Error {
        let Some((_, error)) = &self.unchecked else { return self.cause.clone() };
        let doubt = "that may no longer hold, but no spare connection can be opened to find out";
        Error::new(self.cause.kind(), format_args!("{}; {doubt}: {error}", self.cause))
    }

    fn longer(&self) -> Duration {
        (3 * self.pause).min(LONGEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::amqp::wire::fault::closed_by_broker;

    const TICK: Duration = Duration::from_millis(250);

    /// A link that wants so many channels, and asks for one at each tick.
    struct Client {
        ceilings: Ceilings,
        now: Instant,
        wants: usize,
        has: usize,
    }

    impl Client {
        /// Gives the connections that it lost while they had channels, and all that it opened.
        fn run(&mut self, limit: usize, period: Duration) -> (usize, usize) {
            let text = b"NOT_ALLOWED - number of channels opened for user 'u' has reached it";
            let (end, mut lost, mut opened) = (self.now + period, 0, 0);
            while self.now < end && self.has < self.wants {
                self.now += TICK;
                if let Some(step) = self.ceilings.begin_probe(self.now) {
                    opened += 1;
                    self.ceilings.end_probe(step.min(limit - self.has), self.now);
                }
                let allowed = self.ceilings.check(self.has + 1, || self.has).is_ok();
                if !allowed || self.ceilings.room(None, self.now) <= self.has {
                    continue;
                } else if self.has < limit {
                    self.has += 1;
                } else {
                    self.ceilings.learn(&closed_by_broker(530, text), self.has, self.now);
                    (lost, opened) = (lost + usize::from(self.has > 0), opened + 1);
                    self.has = 0;
                }
            }
            (lost, opened)
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_limit_is_filled_and_rarely_tried_and_its_end_is_noticed(
            limit in prop_oneof![0..3_usize, 3..40_usize],
            more in 1..40_usize,
        ) {
            let (ceilings, now) = (Ceilings::default(), Instant::now());
            let mut client = Client { ceilings, now, wants: limit + more, has: 0 };
            let (lost, opened) = client.run(limit, 10 * LONGEST_PAUSE);
            prop_assert!(lost <= 1 && opened <= 14, "{} lost of {}", lost, opened);
            prop_assert_eq!(client.has, limit);
            let (lost, _) = client.run(limit + more, 2 * LONGEST_PAUSE);
            prop_assert_eq!((lost, client.has), (0, client.wants));
        }
    }
}
