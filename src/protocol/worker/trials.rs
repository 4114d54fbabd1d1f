//! Takes suspects through the steps that [`suspects`](crate::protocol::suspects) describes.

use std::time::Duration;

use tokio::time::Instant;

use super::{POLL, Worker};
use crate::{
    listener::AckMode,
    protocol::{
        Call, Forget, MarkRequest, Marks, Notice, Subject, Unsettled,
        prefetch::USUAL_LIMIT,
        suspects::{CRASHES_ALONE, CRASHES_IN_COMPANY, Care, Company, Purpose, Stage, Trial},
    },
    util::after,
};

/// Calls that wait this long for a suspect to run alone count as stalled.
const HELD_UP: Duration = Duration::from_secs(3);
/// A suspect that has waited this long for the other calls of the process runs beside them.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// If a queue has one call at a time, only messages whose acks died with the process come back
/// ahead of a killer. Acks leave before each suspect's call, so those are few.
const ACKS_LOST: usize = 8;

impl Worker {
    /// No crash brings back a message that is acked before its call, or one of a temporary queue.
    fn leaves_marks(&self) -> bool {
        self.rules.ack_mode != AckMode::OnReceipt && !self.queue.is_temporary()
    }

    /// Holds a mark on the queue for as long as the worker holds suspects.
    pub(super) fn watch(&mut self, now: Instant) {
        self.close_cases(now);
        let wanted = self.leaves_marks();
        let Some(session) = self.session.as_mut().filter(|open| wanted && !open.closing) else {
            return;
        };
        let oldest = session.acks.oldest().map(|(tag, _)| tag);
        let starved = session.watch.crashes() > 0
            && session.subscription.consumer().is_some()
            && !session.is_at_limit();
        self.out.mark(session.watch.poll(oldest, starved, &mut self.ids, now));
        session.watch.wake_at().inspect(|&time| _ = self.out.is_due(time, now));
    }

    /// How a delivery is to be called, once that is known.
    pub(super) fn care(&self, next: &Unsettled) -> Option<Care> {
        match (&self.session, next.receipt) {
            (Some(session), Some(receipt)) if next.is_suspect() && self.leaves_marks() => {
                session.watch.care(receipt.tag, next.returns)
            }
            _ => Some(Care::None),
        }
    }

    pub(super) fn free_slots(&self) -> usize {
        self.slots.free() - self.trials.iter().filter(|trial| trial.suspect.is_some()).count()
    }

    pub(super) fn begin_trial(&mut self, suspect: Unsettled, purpose: Purpose) {
        let (id, fingerprint) = (self.ids.next(), suspect.fingerprint());
        let (stage, company, suspect) = (Stage::Counting, Company::Many, Some(suspect));
        self.trials.push(Trial { id, fingerprint, purpose, stage, company, crashes: 0, suspect });
        self.out.mark(MarkRequest::Count { id, subject: Subject::InCompany(fingerprint) });
    }

    pub(super) fn counted(&mut self, id: u64, marks: Marks, now: Instant) {
        let Some(session) = &mut self.session else { return };
        let (before, left) = (session.watch.crashes(), marks.left());
        if session.watch.counted(id, marks, now) && left > before {
            self.out.report(Notice::Slowed(format!(
                "a process has died while it held redelivered messages ({left} so far); they are \
                 called with care, to find one that may be crashing it"
            )));
        }
        let Some(index) = self.trials.iter().position(|trial| trial.id == id) else { return };
        let trial = &mut self.trials[index];
        match trial.stage {
            Stage::Counting => {
                let failed_alone =
                    trial.suspect.as_ref().is_some_and(|suspect| suspect.failed_alone);
                trial.company = if failed_alone { Company::Few } else { Company::after(left) };
                (trial.stage, trial.crashes) = (Stage::Waiting(now), left);
            }
            Stage::Marking if trial.company == Company::Alone && left >= CRASHES_ALONE => {
                let trial = self.trials.remove(index);
                self.convict(trial, now);
            }
            Stage::Marking => trial.stage = Stage::Marked,
            _ => {}
        }
    }

    fn convict(&mut self, Trial { id, purpose, suspect, .. }: Trial, now: Instant) {
        self.out.mark(MarkRequest::Retract { id, forget: Forget::No });
        let Some(mut killer) = suspect else { return };
        if purpose == Purpose::Unpack {
            killer.restore();
        }
        let text = format!(
            "it is crashing its consumer: the process died {CRASHES_ALONE} times while nothing but \
             this message was being handled"
        );
        self.set_aside(Unsettled { convicted: true, ..killer }, text, now);
    }

    pub(super) fn advance_trials(&mut self, now: Instant) {
        let mut index = 0;
        while let Some(&Trial { id, purpose, stage, .. }) = self.trials.get(index) {
            if let Stage::Waiting(since) = stage
                && self.has_its_company(index, since, now)
            {
                self.trials[index].stage = Stage::Marking;
                self.out.mark(MarkRequest::Place { id, subject: self.trials[index].subject() });
            } else if let Some(suspect) =
                self.trials[index].suspect.take_if(|_| stage == Stage::Marked)
            {
                if purpose == Purpose::Call {
                    self.trials[index].stage = Stage::Called(now);
                    self.start_call(Call { id, batch: vec![suspect] }, now);
                } else {
                    self.unpack(suspect, now);
                    self.trials.remove(index);
                    self.out.mark(MarkRequest::Retract { id, forget: Forget::No });
                    continue;
                }
            }
            index += 1;
        }
    }

    fn has_its_company(&mut self, index: usize, since: Instant, now: Instant) -> bool {
        // Once the queue's marks are gone, the killer has been found, here or by another worker.
        match self.session.as_ref().and_then(|session| session.watch.latest_count()) {
            None => return false,
            Some(0) => self.trials[index].company = Company::Many,
            Some(_) if now >= since + LONGEST_WAIT => self.trials[index].company = Company::Few,
            Some(_) => {}
        }
        let company = self.trials[index].company;
        let peers =
            self.trials.iter().filter(|trial| trial.is_under_way() && trial.company == company);
        if peers.count() >= company.size() {
            return false;
        }
        let claimed = company == Company::Alone && self.admission.claim();
        self.yield_isolation(now);
        let admitted = match company {
            Company::Alone if claimed && self.admission.is_alone() => true,
            Company::Alone => {
                self.note_held_up(now);
                false
            }
            _ => self.join(now),
        };
        if !admitted {
            self.out.wake(now + POLL);
        }
        admitted
    }

    /// Whether a call may start beside others, which it may not while a suspect is to run alone.
    pub(super) fn join(&mut self, now: Instant) -> bool {
        let joined = self.admission.join();
        if joined {
            self.held_up = None;
        } else {
            self.note_held_up(now);
        }
        joined
    }

    fn note_held_up(&mut self, now: Instant) {
        if let (since, stall @ None) = self.held_up.get_or_insert((now, None))
            && now >= *since + HELD_UP
        {
            let cause = "calls wait so that a message that may be crashing the process runs alone";
            let continuing = self.stalls.keep(stall);
            self.out.report(Notice::Stalled { cause: cause.to_owned(), continuing });
        }
    }

    /// Tells the other workers of the process what they need no longer wait for. That includes
    /// calls that hang, alone or not.
    pub(super) fn yield_isolation(&mut self, now: Instant) {
        for trial in self.trials.iter_mut().filter(|trial| trial.company == Company::Alone) {
            if let Stage::Called(start) = trial.stage
                && self.out.is_due(after(start, trial.solitude(self.slots.patience())), now)
            {
                // With company, a crash proves less.
                self.out.mark(MarkRequest::Retract { id: trial.id, forget: Forget::No });
                trial.company = Company::Few;
                self.out.mark(MarkRequest::Place { id: trial.id, subject: trial.subject() });
                self.admission.release_claim();
            }
        }
        if !self.trials.iter().any(|trial| trial.company == Company::Alone) {
            self.admission.release_claim();
        }
        let marking =
            self.trials.iter().any(|trial| trial.is_under_way() && trial.suspect.is_some());
        let hung = self.slots.all_overdue_at().is_some_and(|time| self.out.is_due(time, now));
        if !marking && (hung || self.slots.is_idle()) {
            self.admission.leave();
        }
        self.held_up.take_if(|_| !self.admission.is_claimed());
    }

    /// A call has ended, so it did not kill the process. Only success clears its earlier marks,
    /// since a retry might still.
    pub(super) fn end_trial(&mut self, id: u64, suspect: &mut Unsettled) {
        let Some(index) = self.trials.iter().position(|trial| trial.id == id) else { return };
        let Trial { fingerprint, company, crashes, .. } = self.trials.remove(index);
        let (alone, succeeded) = (company == Company::Alone, suspect.outcome.is_ok());
        let forget = if succeeded { Forget::Yes } else { Forget::No };
        self.out.mark(MarkRequest::Retract { id, forget });
        // It may have needed one of the calls that it kept from starting, so it gets another with
        // company. That ends if it crashes there, or its second call could kill for ever.
        suspect.failed_alone = alone && !succeeded && crashes <= CRASHES_IN_COMPANY;
        if let Err(fault) = &mut suspect.outcome {
            if suspect.failed_alone && fault.action.is_retryable() {
                fault.action = crate::listener::Action::Repeat;
            }
            return;
        }
        if alone {
            self.out.mark(MarkRequest::Erase(Subject::InCompany(fingerprint)));
        }
        for twin in self.trials.iter_mut().filter(|twin| twin.fingerprint == fingerprint) {
            twin.company = if twin.is_under_way() { twin.company } else { Company::Many };
        }
        if let Some(session) = &mut self.session {
            let serial = self.rules.in_flight == 1 && session.facts.single_active == Some(true);
            let depth = if serial {
                self.rules.call_size() + ACKS_LOST
            } else {
                self.prefetch.most().max(USUAL_LIMIT).into()
            };
            self.out.mark(session.watch.acquit(depth));
        }
    }

    /// Once a killer's ack has left, the others need no more care. Until then it could come back,
    /// and its marks must convict it again.
    fn close_cases(&mut self, now: Instant) {
        let Some(session) = &mut self.session else { return };
        if session.parked_killers.is_empty() || session.subscription.is_withholding() {
            return;
        }
        session.flush(&mut self.out, now);
        for fingerprint in session.parked_killers.drain(..) {
            for subject in [Subject::InCompany(fingerprint), Subject::Alone(fingerprint)] {
                self.out.mark(MarkRequest::Erase(subject));
            }
        }
        self.out.mark(session.watch.retract(Forget::Yes));
    }

    /// Retracts the marks of the trials that are not kept, and leaves their suspects to the close.
    pub(super) fn end_trials(&mut self, keep: impl Fn(&Trial) -> bool, now: Instant) {
        let ended: Vec<_> = self.trials.extract_if(.., |trial| !keep(trial)).collect();
        for trial in ended {
            if trial.is_under_way() {
                self.out.mark(MarkRequest::Retract { id: trial.id, forget: Forget::No });
            }
            trial.suspect.into_iter().for_each(|suspect| self.keep_until_closed(suspect, now));
        }
    }
}
