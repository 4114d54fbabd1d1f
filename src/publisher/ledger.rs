//! Decides what a channel writes next, and what each confirm, return and closed channel means for
//! each message. It does no I/O.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    hash::BuildHasher,
    time::Duration,
};

use tokio::time::Instant;

use super::outgoing::Outgoing;
use crate::{
    Error, ErrorKind,
    amqp::{Inbound, check_header_size},
    message::{Message, Text},
    util::remove,
};

/// A channel that leaves a send unconfirmed this long is replaced.
const STUCK: Duration = Duration::from_secs(30);
const HELD_UP: Duration = Duration::from_millis(500);
/// Up to this size, a body is assumed to be under the broker's limit.
const SMALL_BODY: usize = 1 << 20;
const MAX_PROVEN: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// Callers wait for a reply, not just for the confirm.
    requests: bool,
    waiting: VecDeque<Box<Outgoing>>,
    /// Written on this channel and not confirmed, by confirm tag.
    unconfirmed: VecDeque<(u64, Box<Outgoing>)>,
    last_tag: u64,
    /// The last message that was written could be refused, and nothing follows it until that is
    /// known.
    alone: bool,
    /// The broker has not refused any message up to this tag, though it has yet to confirm some.
    cleared: u64,
    /// Confirmed requests, by correlation id.
    unanswered: HashMap<Text, Box<Outgoing>>,
    /// The requests in `unconfirmed`, since a reply can overtake the confirm.
    request_tags: HashMap<Text, u64>,
    /// Hashes of the exchanges, with user ids, that the broker has accepted.
    proven: HashSet<u64>,
    proven_size: usize,
}

impl Ledger {
    pub(super) fn new(requests: bool) -> Self {
        Self { requests, ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.unconfirmed.is_empty() && self.unanswered.is_empty()
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn push(&mut self, outgoing: Box<Outgoing>) {
        self.waiting.push_back(outgoing);
    }

    /// The next message to write, which from here on counts as written.
    ///
    /// A refused publish closes the channel, and its unconfirmed neighbours have to go again,
    /// perhaps twice over. So a message that could be refused travels alone.
    pub(super) fn next_to_write(&mut self, frame_max: usize, now: Instant) -> Option<&Outgoing> {
        loop {
            let next = self.waiting.front_mut()?;
            if let Err(error) = check_header_size(next.properties.len(), frame_max) {
                next.fail(error);
            }
            if next.is_awaited() {
                break;
            }
            self.waiting.pop_front();
        }
        let alone = self.could_be_refused(self.waiting.front()?);
        if (alone || self.alone) && self.uncleared().is_some() {
            return None;
        }
        let mut next = self.waiting.pop_front()?;
        (next.written, next.returned) = (Some(now), false);
        self.alone = alone;
        self.last_tag += 1;
        if let Some(id) = next.message.correlation_id.as_ref().filter(|_| self.requests) {
            self.request_tags.insert(id.clone(), self.last_tag);
        }
        self.unconfirmed.push_back((self.last_tag, next));
        self.unconfirmed.back().map(|(_, next)| &**next)
    }

    /// The latest message that the broker could still refuse.
    fn uncleared(&self) -> Option<&Outgoing> {
        self.unconfirmed.back().filter(|(tag, _)| *tag > self.cleared).map(|(_, sent)| &**sent)
    }

    /// Whether messages have long been waiting for a confirm, just to learn that there was no
    /// refusal. One queue that is slow to confirm must not hold up the others.
    pub(super) fn is_held_up(&self, now: Instant) -> bool {
        let written = self.uncleared().and_then(|sent| sent.written);
        self.has_waiting() && written.is_some_and(|written| now - written >= HELD_UP)
    }

    /// The channel has outlived everything that was written on it.
    pub(super) fn clear(&mut self) {
        if self.alone
            && let Some(sent) = self.uncleared()
        {
            self.prove(self.fingerprint(sent), sent.message.body.len());
        }
        (self.alone, self.cleared) = (false, self.last_tag);
    }

    fn prove(&mut self, fingerprint: u64, size: usize) {
        if self.proven.len() == MAX_PROVEN {
            self.proven.clear();
        }
        self.proven.insert(fingerprint);
        self.proven_size = self.proven_size.max(size);
    }

    fn could_be_refused(&self, outgoing: &Outgoing) -> bool {
        outgoing.suspect
            || outgoing.message.body.len() > self.proven_size.max(SMALL_BODY)
            || !self.proven.contains(&self.fingerprint(outgoing))
    }

    fn fingerprint(&self, outgoing: &Outgoing) -> u64 {
        self.proven.hasher().hash_one((&outgoing.destination.exchange, &outgoing.message.user_id))
    }

    /// A return has no tag, but it comes before its message's confirm and in the order of sending.
    /// So it belongs to the first unconfirmed message that looks the same.
    pub(super) fn returned(&mut self, Inbound { envelope, message, .. }: &Inbound) {
        let alike = |sent: &Outgoing| {
            !sent.returned
                && sent.destination.mandatory
                && sent.message.id == message.id
                && sent.destination.routing_key == envelope.destination.routing_key
                && sent.destination.exchange == envelope.destination.exchange
        };
        let identical = |sent: &Outgoing| alike(sent) && same_content(&sent.message, message);
        let first = |test: &dyn Fn(&Outgoing) -> bool| {
            self.unconfirmed.iter().position(|(_, sent)| test(sent))
        };
        if let Some(index) = first(&identical).or_else(|| first(&alike)) {
            self.unconfirmed[index].1.returned = true;
        }
    }

    pub(super) fn confirmed(&mut self, tag: u64, multiple: bool, accepted: bool) {
        if multiple {
            while self.unconfirmed.front().is_some_and(|(first, _)| *first <= tag) {
                self.conclude(0, accepted);
            }
        } else if let Some(index) = self.position(tag) {
            self.conclude(index, accepted);
        }
    }

    fn position(&self, tag: u64) -> Option<usize> {
        self.unconfirmed.binary_search_by_key(&tag, |(tag, _)| *tag).ok()
    }

    fn conclude(&mut self, index: usize, accepted: bool) {
        let Some((tag, mut sent)) = remove(&mut self.unconfirmed, index) else { return };
        if self.alone && tag == self.last_tag {
            self.prove(self.fingerprint(&sent), sent.message.body.len());
        }
        let request =
            sent.message.correlation_id.as_ref().and_then(|id| self.request_tags.remove_entry(id));
        if sent.returned {
            sent.fail(Error::new(ErrorKind::Unroutable, "no queue takes the message"));
        } else if !accepted {
            let refused = Error::new(
                ErrorKind::Refused,
                "the broker refused the message; its queue is full or down",
            );
            if sent.interrupted {
                sent.give_up(refused.context("when it was sent again"))
            } else {
                sent.fail(refused)
            }
        } else if let Some((id, _)) = request {
            sent.permit = None;
            self.unanswered.extend(sent.is_awaited().then_some((id, sent)));
        } else {
            sent.succeed(None);
        }
    }

    /// A reply that nobody waits for is dropped.
    pub(super) fn replied(&mut self, reply: Message) {
        let Some(id) = &reply.correlation_id else { return };
        if let Some(mut request) = self.unanswered.remove(id) {
            request.succeed(Some(Box::new(reply)));
        } else if let Some(index) = self.request_tags.get(id).and_then(|&tag| self.position(tag)) {
            self.unconfirmed[index].1.succeed(Some(Box::new(reply)));
        }
    }

    /// Returns whether a message was found to be the cause.
    pub(super) fn channel_lost(&mut self, cause: &Error) -> bool {
        let refusal = !matches!(cause.kind(), ErrorKind::Connection | ErrorKind::Timeout);
        // Only a message that had the channel to itself can be blamed.
        let culprit = if refusal && self.alone && self.uncleared().is_some() {
            self.unconfirmed.pop_back()
        } else {
            None
        };
        let blamed = culprit.is_some();
        match (culprit, cause.kind()) {
            (Some((_, mut culprit)), ErrorKind::Unknown) => culprit.give_up(cause.clone()),
            (Some((_, mut culprit)), ErrorKind::TooLarge) => culprit.fail(cause.clone()),
            (Some((_, mut culprit)), _) => {
                culprit.fail(cause.clone().with_kind(ErrorKind::Refused))
            }
            (None, _) if refusal => self.proven.clear(),
            (None, _) => {}
        }
        // The reply address has died with the channel.
        let lost = || cause.clone().context("no reply can come");
        for (tag, mut sent) in self.unconfirmed.drain(..).rev() {
            if self.requests {
                sent.give_up(lost());
            } else {
                sent.suspect |= refusal && tag > self.cleared;
                sent.interrupted |= !refusal;
                self.waiting.push_front(sent);
            }
        }
        self.unanswered
            .drain()
            .for_each(|(_, mut request)| request.fail(lost().with_kind(ErrorKind::Connection)));
        self.request_tags.clear();
        (self.last_tag, self.cleared) = (0, 0);
        blamed
    }

    /// Answers the callers whose time is up, and forgets those who have gone.
    pub(super) fn expire(&mut self, now: Instant, cause: impl Fn() -> Error) {
        let keep = |outgoing: &mut Outgoing| {
            if outgoing.deadline <= now && outgoing.is_awaited() {
                outgoing.give_up(cause());
            }
            outgoing.is_awaited()
        };
        self.waiting.retain_mut(|outgoing| keep(outgoing));
        for (_, sent) in &mut self.unconfirmed {
            keep(sent);
        }
        self.unanswered.retain(|_, request| {
            if request.deadline <= now {
                request.fail(Error::new(
                    ErrorKind::Timeout,
                    "the request was delivered, but no reply came in time",
                ));
            }
            request.is_awaited()
        });
    }

    /// Time before `since` does not count.
    pub(super) fn is_stuck(&self, now: Instant, since: Instant) -> bool {
        let oldest = self.unconfirmed.front().and_then(|(_, sent)| sent.written);
        oldest.is_some_and(|written| now - written.max(since) >= STUCK)
    }
}

/// The broker takes `BCC` off a message, and its interceptors can add headers.
fn same_content(sent: &Message, returned: &Message) -> bool {
    let kept = |(name, value)| name == "BCC" || returned.headers.get(name) == Some(value);
    sent.body == returned.body && sent.headers.iter().all(kept)
}

#[cfg(test)]
mod tests;
