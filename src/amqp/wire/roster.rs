//! The channels that a connection has on the broker, and which of their frames lapin may see.
//!
//! lapin logs each channel that the broker closes, though a refusal is often just the answer to a
//! question of ours. So we answer such a close ourselves. To lapin the channel stays open until we
//! close it, and that close we answer too.

use std::collections::{HashMap, HashSet};

use tokio::time::Instant;

use super::frames::{CHANNEL_CLOSE, CHANNEL_CLOSE_OK, CHANNEL_OPEN, CHANNEL_OPEN_OK, Method};

#[derive(Debug, Default)]
pub(in crate::amqp) struct Roster {
    channels: HashMap<u16, State>,
    /// Asked for, and not yet confirmed.
    opening: usize,
    /// Those of them whose `channel.open` lapin has written.
    unanswered: HashSet<u16>,
    pub(in crate::amqp) last_closed: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Open,
    /// lapin's close has gone to the broker, which answers it even if it crosses one of its own.
    Closing,
    /// The broker has closed it, and lapin does not know.
    Dismissed,
}

/// What to do with a frame from lapin.
#[derive(Debug, PartialEq)]
pub(super) enum Relay {
    Pass,
    Discard,
    /// Give lapin a `channel.close-ok` in the broker's place.
    ConfirmClose,
}

impl Roster {
    /// The channels that the broker has granted.
    pub(super) fn granted(&self) -> usize {
        self.channels.len()
    }

    /// Those of them that it is sure to count still.
    pub(in crate::amqp) fn open(&self) -> usize {
        self.channels.values().filter(|state| **state == State::Open).count()
    }

    #[cfg(test)]
    pub(in crate::amqp) fn opening(&self) -> usize {
        self.opening
    }

    /// Counts one more as asked for, unless that would make more than `most`.
    pub(in crate::amqp) fn reserve(&mut self, most: usize) -> bool {
        let room = self.opening + self.granted() < most;
        self.opening += usize::from(room);
        room
    }

    pub(in crate::amqp) fn unreserve(&mut self) {
        self.opening = self.opening.saturating_sub(1);
    }

    /// Gives the opens that are now ours to answer, or `None` once no more can come.
    pub(super) fn take_unanswered(&mut self) -> Option<HashSet<u16>> {
        let opening = self.opening;
        self.opening = opening.saturating_sub(self.unanswered.len());
        (opening > 0).then(|| std::mem::take(&mut self.unanswered))
    }

    /// The broker has closed a channel, and has had its answer.
    pub(super) fn dismiss(&mut self, channel: u16) {
        if let Some(state @ State::Open) = self.channels.get_mut(&channel) {
            *state = State::Dismissed;
        }
    }

    /// Whether lapin is to get a method that the broker has sent.
    pub(super) fn incoming(&mut self, channel: u16, method: Method) -> bool {
        match (self.channels.get(&channel), method) {
            (_, CHANNEL_OPEN_OK) => {
                if !self.unanswered.remove(&channel) {
                    return false;
                }
                self.unreserve();
                self.channels.insert(channel, State::Open);
            }
            (Some(State::Closing), CHANNEL_CLOSE_OK) => self.remove(channel),
            (Some(State::Open | State::Closing), _) => {}
            // A queue's late answer can follow the close of its channel.
            (Some(State::Dismissed) | None, _) => return channel == 0,
        }
        true
    }

    pub(super) fn outgoing(&mut self, channel: u16, method: Method) -> Relay {
        match (self.channels.get_mut(&channel), method) {
            (_, CHANNEL_OPEN) => {
                self.unanswered.insert(channel);
                Relay::Pass
            }
            (Some(State::Dismissed), CHANNEL_CLOSE) => {
                self.remove(channel);
                Relay::ConfirmClose
            }
            (Some(State::Dismissed), _) => Relay::Discard,
            (Some(state), CHANNEL_CLOSE) => {
                *state = State::Closing;
                Relay::Pass
            }
            _ => Relay::Pass,
        }
    }

    fn remove(&mut self, channel: u16) {
        self.channels.remove(&channel);
        self.last_closed = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    const QOS: Method = (60, 10);
    const QOS_OK: Method = (60, 11);

    proptest! {
        #![proptest_config(crate::util::seeded())]

        /// Each life of the channel has calls, and perhaps the broker's close before one of them or
        /// across lapin's own.
        #[test]
        fn lapin_gets_one_answer_to_its_close_and_the_broker_nothing_after_its_own(
            lives in vec((0..4_usize, 0..7_usize), 1..8),
        ) {
            let mut roster = Roster::default();
            for (calls, closed_at) in lives {
                prop_assert!(roster.reserve(1) && !roster.reserve(1));
                prop_assert_eq!(roster.outgoing(1, CHANNEL_OPEN), Relay::Pass);
                prop_assert!(roster.incoming(1, CHANNEL_OPEN_OK) && !roster.reserve(1));
                for call in 0..calls {
                    if call == closed_at {
                        roster.dismiss(1);
                    }
                    let open = call < closed_at;
                    prop_assert_eq!(roster.outgoing(1, QOS) == Relay::Pass, open);
                    prop_assert_eq!(roster.incoming(1, QOS_OK), open);
                }
                let relay = roster.outgoing(1, CHANNEL_CLOSE);
                if closed_at < calls {
                    prop_assert_eq!(relay, Relay::ConfirmClose);
                } else {
                    prop_assert_eq!(relay, Relay::Pass);
                    if closed_at == calls {
                        roster.dismiss(1);
                    }
                    prop_assert!(roster.incoming(1, CHANNEL_CLOSE_OK));
                }
                prop_assert!(!roster.incoming(1, CHANNEL_CLOSE_OK) && roster.granted() == 0);
            }
        }
    }
}
