//! Finds the message that kills the process, on evidence.
//!
//! That a message has come back says nothing of why. So a worker that holds such suspects also
//! holds a mark on their *queue*, which stays on the broker only if the process dies. Deploys and
//! outages leave none, and cost the suspects nothing more.
//!
//! Once the queue has marks, each suspect is called under a mark of its *own*. One that has been
//! running at a crash gets little company, and after two it runs alone in the process. Only marks
//! made there convict it, since identical messages share theirs.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::{Forget, MarkRequest, Marks, Subject, Unsettled};

pub(super) const CRASHES_ALONE: u32 = 3;
/// A suspect runs alone once it has been running at this many.
pub(super) const CRASHES_IN_COMPANY: u32 = 2;
/// For a user who may not make marks, only the counts are left. From the first of these, suspects
/// are called one at a time, so the killer is soon the first. That one is parked at the second.
const RETURNS_BEFORE_SINGLY: u32 = 3;
pub(super) const RETURNS_BEFORE_PARKING: u32 = 10;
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
    /// The user may not make marks.
    refused: bool,
    /// The latest delivery had a count that would do to blame it.
    blamed: bool,
}

/// How a delivery is to be called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Care {
    None,
    /// With no other call in its worker.
    Singly,
    Marked,
}

/// Names calls and marks.
#[derive(Debug, Default)]
pub(super) struct Ids(u64);

impl Ids {
    pub(super) fn next(&mut self) -> u64 {
        self.0 += 1;
        self.0
    }
}

impl Watch {
    pub(super) fn note_suspect(&mut self, tag: u64) {
        self.latest = tag;
    }

    pub(super) fn note_fresh(&mut self) {
        self.fresh = true;
    }

    /// For a suspect, once the queue's marks have been counted for it.
    pub(super) fn care(&self, tag: u64, returns: u32) -> Option<Care> {
        (tag <= self.counted).then_some(match self.refused {
            true if returns >= RETURNS_BEFORE_SINGLY => Care::Singly,
            false if self.crashes > 0 => Care::Marked,
            _ => Care::None,
        })
    }

    /// Whether the next delivery is to be parked for its count alone.
    pub(super) fn blames(&mut self, returns: u32) -> bool {
        let high = self.refused && returns >= RETURNS_BEFORE_PARKING;
        !std::mem::replace(&mut self.blamed, high) && high
    }

    /// The queue's marks, if they have been counted since its present mark was placed.
    pub(super) fn latest_count(&self) -> Option<u32> {
        (self.counted > 0).then_some(self.crashes)
    }

    pub(super) fn crashes(&self) -> u32 {
        self.crashes
    }

    /// `oldest` is the lowest tag that is not settled. `starved` says that the consumer has room
    /// and gets nothing.
    pub(super) fn poll(
        &mut self,
        oldest: Option<u64>,
        starved: bool,
        ids: &mut Ids,
        now: Instant,
    ) -> Option<MarkRequest> {
        let holding = oldest.is_some_and(|oldest| oldest <= self.latest);
        let due = self.mark.is_some() && now >= self.counted_at? + RECOUNT;
        if holding && (self.asked < self.latest || (due && self.crashes > 0)) {
            (self.asked, self.counted_at) = (self.latest, None);
            let id = *self.mark.get_or_insert_with(|| ids.next());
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
    pub(super) fn counted(&mut self, id: u64, marks: Marks, now: Instant) -> bool {
        if self.mark == Some(id) {
            let crashes = marks.left();
            self.refused = marks == Marks::Refused;
            if crashes > self.crashes {
                (self.acquitted, self.fresh) = (0, false);
            }
            (self.crashes, self.counted, self.counted_at) = (crashes, self.asked, Some(now));
        }
        self.mark == Some(id)
    }

    /// A killer comes back at the head of its queue. So after a few buffers of harmless suspects
    /// there is none, though a restarted classic queue calls its whole backlog redelivered. `depth`
    /// is how far from the head it could be.
    pub(super) fn acquit(&mut self, depth: usize) -> Option<MarkRequest> {
        self.acquitted += 1;
        (self.acquitted >= 2 * depth).then(|| self.retract(Forget::Yes))?
    }

    pub(super) fn retract(&mut self, forget: Forget) -> Option<MarkRequest> {
        let id = self.mark.take()?;
        *self = Self { latest: self.latest, blamed: self.blamed, ..Self::default() };
        Some(MarkRequest::Retract { id, forget })
    }
}

/// A suspect on its way to running under a mark. It has a slot, and its id is the mark's and the
/// call's.
#[derive(Debug)]
pub(super) struct Trial {
    pub(super) id: u64,
    pub(super) fingerprint: u128,
    pub(super) purpose: Purpose,
    pub(super) stage: Stage,
    pub(super) company: Company,
    /// The crashes that it has been running at, in company.
    pub(super) crashes: u32,
    /// `None` once it is in its call.
    pub(super) suspect: Option<Unsettled>,
}

impl Trial {
    /// Each takes a channel.
    pub(super) const MOST: usize = 128;

    /// Whether its mark has been asked for.
    pub(super) fn is_under_way(&self) -> bool {
        !matches!(self.stage, Stage::Counting | Stage::Waiting(_))
    }

    /// How long it may keep all other calls from starting. Each crash that comes later than this
    /// makes it four times as long, so that a slow killer is caught too.
    pub(super) fn solitude(&self, patience: Duration) -> Duration {
        patience
            .saturating_mul(4_u32.saturating_pow(self.crashes.saturating_sub(CRASHES_IN_COMPANY)))
    }

    pub(super) fn subject(&self) -> Subject {
        match self.company {
            Company::Alone => Subject::Alone(self.fingerprint),
            _ => Subject::InCompany(self.fingerprint),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Decompressing it, or the user's key function, can kill the process too.
    Unpack,
    Call,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Counting,
    /// For the company that its marks allow. A mark placed sooner could blame it for another.
    Waiting(Instant),
    Marking,
    Marked,
    Called(Instant),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Company {
    Many,
    Few,
    Alone,
}

impl Company {
    /// For a suspect that has been running at this many crashes.
    pub(super) fn after(crashes: u32) -> Self {
        match crashes {
            0 => Self::Many,
            1..CRASHES_IN_COMPANY => Self::Few,
            _ => Self::Alone,
        }
    }

    /// How many such suspects a worker calls at once.
    pub(super) fn size(self) -> usize {
        match self {
            Self::Many => Trial::MOST,
            Self::Few => 8,
            Self::Alone => 1,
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
