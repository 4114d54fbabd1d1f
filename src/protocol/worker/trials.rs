//! Takes suspects through the steps that [`suspects`](crate::protocol::suspects) describes.

use std::time::Duration;

use smallvec::smallvec;
use tokio::time::Instant;

use super::{POLL, Worker};
use crate::{
    listener::AckMode,
    protocol::{
        Call, Forget, MarkRequest, Notice, Subject, Unsettled,
        suspects::{CRASHES_ALONE, Company, Stage, Trial},
    },
    util::after,
};

/// Calls that wait this long for a suspect to run alone count as stalled.
const HELD_UP: Duration = Duration::from_secs(3);
/// A suspect waits no longer than this for the other calls of the process to end.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

impl Worker {
    /// No crash brings back a message that is acked before its call, or one of a temporary queue.
    pub(super) fn leaves_marks(&self) -> bool {
        self.rules.ack_mode != AckMode::OnReceipt && !self.queue.is_temporary()
    }

    /// Holds a mark on the queue for as long as the worker holds suspects.
    pub(super) fn watch(&mut self, now: Instant) {
        let wanted = self.leaves_marks();
        let Some(session) = self.session.as_mut().filter(|open| wanted && !open.closing) else {
            return;
        };
        let next_id = || {
            self.ids += 1;
            self.ids
        };
        let oldest = session.acks.oldest().map(|(tag, _)| tag);
        let starved = session.watch.crashes() > 0
            && session.subscription.consumer().is_some()
            && !session.is_at_limit();
        self.out.mark(session.watch.poll(oldest, starved, next_id, now));
        session.watch.wake_at().inspect(|&time| _ = self.out.is_due(time, now));
    }

    pub(super) fn free_slots(&self) -> usize {
        self.slots.free() - self.trials.iter().filter(|trial| trial.suspect.is_some()).count()
    }

    pub(super) fn has_room_for_trial(&self) -> bool {
        self.trials.len() < Company::WIDEST
    }

    pub(super) fn begin_trial(&mut self, id: u64, suspect: Unsettled) {
        let subject = Subject::Message(suspect.fingerprint());
        let (stage, company) = (Stage::Counting, Company::Of(Company::WIDEST));
        self.trials.push(Trial { id, subject, stage, company, suspect: Some(suspect) });
        self.out.mark(MarkRequest::Count { id, subject });
    }

    pub(super) fn counted(&mut self, id: u64, marks: Option<u32>, now: Instant) {
        let Some(session) = &mut self.session else { return };
        let before = session.watch.crashes();
        if session.watch.counted(id, marks, now) {
            if let Some(crashes) = marks.filter(|&crashes| crashes > before) {
                self.out.report(Notice::Slowed(format!(
                    "a process has died while it held redelivered messages ({crashes} so far); \
                     they are called with care, to find one that may be crashing it"
                )));
            }
            return;
        }
        let Some(index) = self.trials.iter().position(|trial| trial.id == id) else { return };
        let trial = &mut self.trials[index];
        match (trial.stage, Company::after(marks.unwrap_or(0))) {
            (Stage::Counting, Some(company)) => {
                (trial.stage, trial.company) = (Stage::Waiting(now), company);
            }
            (Stage::Counting, None) => {
                let Some(killer) = self.trials.remove(index).suspect else { return };
                let text = format!(
                    "it is crashing its consumer: the process died {CRASHES_ALONE} times while \
                     nothing but this message was being handled"
                );
                self.set_aside(Unsettled { convicted: true, ..killer }, text, now);
            }
            _ => trial.stage = Stage::Marked,
        }
    }

    pub(super) fn advance_trials(&mut self, now: Instant) {
        let cleared = self.is_cleared();
        let mut index = 0;
        while let Some(&Trial { id, subject, stage, company, .. }) = self.trials.get(index) {
            index += 1;
            let suspect = match stage {
                // The killer has been found, here or by another worker. In company a mark would
                // prove nothing, so it gets none.
                Stage::Waiting(_) if cleared => {
                    if !self.join(now) {
                        self.out.wake(now + POLL);
                        continue;
                    }
                    index -= 1;
                    self.trials.remove(index).suspect
                }
                Stage::Waiting(since) if self.has_its_company(company, since, now) => {
                    self.trials[index - 1].stage = Stage::Marking;
                    self.out.mark(MarkRequest::Place { id, subject });
                    None
                }
                Stage::Marked => self.trials[index - 1].suspect.take(),
                _ => None,
            };
            if let Some(suspect) = suspect {
                self.start_call(Call { id, batch: smallvec![suspect] }, now);
            }
        }
    }

    fn is_cleared(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.watch.crashes() == 0)
    }

    fn has_its_company(&mut self, company: Company, since: Instant, now: Instant) -> bool {
        let peers = self.trials.iter().filter(|trial| trial.is_under_way());
        let peers = peers.filter(|trial| trial.company == company).count();
        let admitted = match company {
            Company::Of(most) if peers >= most => return false,
            Company::Of(_) => self.join(now),
            Company::Alone if peers > 0 => return false,
            Company::Alone => {
                let claimed = self.admission.claim();
                self.yield_isolation(now);
                claimed && (self.admission.is_alone() || now >= after(since, LONGEST_WAIT))
            }
        };
        if !admitted {
            self.out.wake(now + POLL);
        }
        admitted
    }

    /// Whether a call may start beside others, which it may not while a suspect is to run alone.
    pub(super) fn join(&mut self, now: Instant) -> bool {
        let joined = self.admission.join();
        let Some(session) = &mut self.session else { return joined };
        if joined {
            session.held_up = None;
        } else if let (since, stall @ None) = session.held_up.get_or_insert((now, None))
            && now >= *since + HELD_UP
        {
            let cause = "calls wait while a message that may be crashing the process runs alone";
            let continuing = self.stalls.keep(stall);
            self.out.report(Notice::Stalled { cause: cause.to_owned(), continuing });
        }
        joined
    }

    /// Tells the other workers of the process what they need no longer wait for. That includes a
    /// call that hangs.
    pub(super) fn yield_isolation(&mut self, now: Instant) {
        let cleared = self.is_cleared();
        let alone =
            |trial: &Trial| trial.company == Company::Alone && (trial.is_under_way() || !cleared);
        if !self.trials.iter().any(alone) {
            self.admission.release_claim();
        }
        let marking =
            self.trials.iter().any(|trial| trial.is_under_way() && trial.suspect.is_some());
        let hung = self.slots.all_overdue_at().is_some_and(|time| self.out.is_due(time, now));
        if !marking && (hung || self.slots.is_idle()) {
            self.admission.leave();
        }
        if let Some(session) = self.session.as_mut().filter(|open| open.held_up.is_some())
            && !self.admission.is_claimed()
        {
            session.held_up = None;
        }
    }

    /// A call has ended, so it did not kill the process. Only success clears its earlier marks,
    /// since a retry might still.
    pub(super) fn end_trial(&mut self, id: u64, succeeded: bool) {
        let Some(index) = self.trials.iter().position(|trial| trial.id == id) else { return };
        self.trials.remove(index);
        let forget = if succeeded { Forget::Yes } else { Forget::No };
        self.out.mark(MarkRequest::Retract { id, forget });
        if let Some(session) = self.session.as_mut().filter(|_| succeeded) {
            self.out.mark(session.watch.acquit(self.prefetch.most()));
        }
    }

    /// Retracts every mark, and leaves the suspects that have not been called in the schedule.
    pub(super) fn end_trials(&mut self, keep: impl Fn(&Trial) -> bool, now: Instant) {
        for trial in self.trials.extract_if(.., |trial| !keep(trial)) {
            if trial.is_under_way() {
                self.out.mark(MarkRequest::Retract { id: trial.id, forget: Forget::No });
            }
            if let Some(suspect) = trial.suspect {
                self.schedule.retry_at(suspect, after(now, Duration::MAX));
            }
        }
    }
}
