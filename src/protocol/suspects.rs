//! Finds the message that kills the process, on evidence.
//!
//! That a message has come back says nothing of why. So a worker that holds such suspects also
//! holds a mark on their *queue*, which stays on the broker only if the process dies. Deploys and
//! outages leave none, and cost the suspects nothing more.
//!
//! Once the queue has marks, each suspect is called under a mark of its *own*. One that has been
//! running at a crash gets little company, and after two it runs alone in the process. Three
//! crashes alone convict it.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::{Forget, MarkRequest, Subject, Unsettled, prefetch::USUAL_LIMIT};

/// How many suspects with no mark, and with one, a worker calls at once. Each takes a channel.
const COMPANY: [usize; 2] = [128, 8];
pub(super) const CRASHES_ALONE: u32 = 3;
/// A call that outlasts the broker's consumer timeout this often will never be acked.
pub(super) const TIMEOUTS: u8 = 3;
const TIMEOUTS_REMEMBERED: usize = 16;
/// How often the queue's marks are counted again while there are any, and how long its mark is
/// kept for the next suspect.
const RECOUNT: Duration = Duration::from_millis(500);

/// A worker's mark on its queue.
#[derive(Debug, Default)]
pub(super) struct Watch {
    mark: Option<u64>,
    /// The tag of the latest suspect: that has arrived, that a count was asked for after, and that
    /// one has been answered for. A count from before a suspect came could miss the crash that
    /// returned it.
    latest: u64,
    asked: u64,
    counted: u64,
    /// `None` while a count is awaited.
    counted_at: Option<Instant>,
    crashes: u32,
    /// The suspects that have run harmlessly since the last crash.
    acquitted: usize,
    /// A message that was never returned has come since then, and returned ones are served first.
    fresh: bool,
}

impl Watch {
    /// One return is everyday business. A classic queue does not count, and gives 0.
    pub(super) fn is_suspect(redelivered: bool, returns: u32) -> bool {
        redelivered && returns != 1
    }

    pub(super) fn note_suspect(&mut self, tag: u64) {
        self.latest = tag;
    }

    pub(super) fn note_fresh(&mut self) {
        self.fresh = true;
    }

    /// Whether the suspect needs a mark of its own, once that is known. Either kind of queue lets
    /// three crashes pass, which may well be kills from outside.
    pub(super) fn needs_mark(&self, tag: u64, returns: u32) -> Option<bool> {
        (tag <= self.counted).then_some(self.crashes >= if returns == 0 { 2 } else { 1 })
    }

    pub(super) fn crashes(&self) -> u32 {
        self.crashes
    }

    /// `oldest` is the lowest tag that is not settled, `starved` says that the consumer has room
    /// and gets nothing, and `next_id` names a new mark.
    pub(super) fn poll(
        &mut self,
        oldest: Option<u64>,
        starved: bool,
        next_id: impl FnOnce() -> u64,
        now: Instant,
    ) -> Option<MarkRequest> {
        let holding = oldest.is_some_and(|oldest| oldest <= self.latest);
        let due = self.mark.is_some() && now >= self.counted_at? + RECOUNT;
        if holding && (self.asked < self.latest || (due && self.crashes > 0)) {
            (self.asked, self.counted_at) = (self.latest, None);
            let id = *self.mark.get_or_insert_with(next_id);
            return Some(MarkRequest::Place { id, subject: Subject::Queue });
        }
        // The suspects have all run, and none waits in the queue, so the crashes had another cause.
        let forget = if self.fresh || starved { Forget::UpTo(self.crashes) } else { Forget::No };
        (due && !holding).then(|| self.retract(forget))?
    }

    pub(super) fn wake_at(&self) -> Option<Instant> {
        self.mark.and(self.counted_at).map(|counted| counted + RECOUNT)
    }

    /// Returns whether the answer was for this.
    pub(super) fn counted(&mut self, id: u64, marks: Option<u32>, now: Instant) -> bool {
        if self.mark == Some(id) {
            let crashes = marks.unwrap_or(0);
            if crashes > self.crashes {
                (self.acquitted, self.fresh) = (0, false);
            }
            (self.crashes, self.counted, self.counted_at) = (crashes, self.asked, Some(now));
        }
        self.mark == Some(id)
    }

    /// A killer comes back at the head of its queue. So after a few buffers of harmless suspects there is
    /// none, though a restarted classic queue calls its whole backlog redelivered.
    pub(super) fn acquit(&mut self, prefetch: u16) -> Option<MarkRequest> {
        self.acquitted += 1;
        (self.acquitted >= 2 * usize::from(prefetch.max(USUAL_LIMIT)))
            .then(|| self.retract(Forget::Yes))?
    }

    pub(super) fn retract(&mut self, forget: Forget) -> Option<MarkRequest> {
        let id = self.mark.take()?;
        *self = Self { latest: self.latest, ..Self::default() };
        Some(MarkRequest::Retract { id, forget })
    }
}

/// A suspect on its way to a call under a mark. It has a slot, and its id is the mark's and the
/// call's.
#[derive(Debug)]
pub(super) struct Trial {
    pub(super) id: u64,
    pub(super) subject: Subject,
    pub(super) stage: Stage,
    pub(super) company: Company,
    /// `None` once it is in its call.
    pub(super) suspect: Option<Unsettled>,
}

impl Trial {
    /// Whether its mark has been asked for.
    pub(super) fn is_under_way(&self) -> bool {
        matches!(self.stage, Stage::Marking | Stage::Marked)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Counting,
    /// For the company that its marks allow. A mark placed sooner could blame it for another.
    Waiting(Instant),
    Marking,
    Marked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Company {
    /// At most this many suspects of its kind.
    Of(usize),
    Alone,
}

impl Company {
    pub(super) const WIDEST: usize = COMPANY[0];

    /// `None` for a message that has had its chances.
    pub(super) fn after(marks: u32) -> Option<Self> {
        match COMPANY.get(marks as usize) {
            Some(&most) => Some(Self::Of(most)),
            None => (marks < COMPANY.len() as u32 + CRASHES_ALONE).then_some(Self::Alone),
        }
    }
}

/// The messages whose calls have outlasted the consumer timeout, by fingerprint. The process
/// survives that, so it needs no mark.
#[derive(Debug, Default)]
pub(super) struct Timeouts(VecDeque<(u128, u8)>);

impl Timeouts {
    pub(super) fn record(&mut self, fingerprint: u128) {
        let before = self.take(fingerprint).unwrap_or(0);
        self.0.truncate(TIMEOUTS_REMEMBERED - 1);
        self.0.push_front((fingerprint, before + 1));
    }

    pub(super) fn convicts(&mut self, fingerprint: impl FnOnce() -> u128) -> bool {
        let hopeless = |(_, timeouts): &(u128, u8)| *timeouts >= TIMEOUTS;
        if !self.0.iter().any(hopeless) {
            return false;
        }
        let fingerprint = fingerprint();
        self.0.iter().any(|known| known.0 == fingerprint && hopeless(known))
            && self.take(fingerprint).is_some()
    }

    fn take(&mut self, fingerprint: u128) -> Option<u8> {
        let index = self.0.iter().position(|(known, _)| *known == fingerprint)?;
        self.0.remove(index).map(|(_, timeouts)| timeouts)
    }
}
