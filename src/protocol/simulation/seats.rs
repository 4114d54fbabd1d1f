//! The seats on the broker, and a replica's side of taking and keeping one, as `Seat` does it.
//! Nobody tells of a change here, so each is found as late as it can be.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use super::{
    Time,
    pools::Member,
    replica::RESTART,
    world::{Step, Verdict, World},
};

/// Names one stretch of a replica's work on one connection. What an earlier one began comes to
/// nothing.
pub(super) type Term = u64;

#[derive(Default)]
pub(super) struct Seats {
    pub(super) taken: BTreeMap<usize, Term>,
    terms: Term,
}

impl Seats {
    pub(super) fn vacate(&mut self, term: Term, seat: Option<usize>) {
        self.taken.retain(|&it, holder| *holder != term || seat.is_some_and(|seat| seat != it));
    }
}

#[derive(Debug)]
pub(super) enum SeatStep {
    Keep,
    /// The probes reach the broker, and then those that found a seat taken are known.
    Probe(Range<usize>),
    Heard(Range<usize>, Vec<usize>),
    /// The declaration reaches the broker, and then it is known whether the seat was free.
    Try(usize),
    Tried(usize, bool),
}

impl World {
    pub(super) fn member(&mut self, replica: usize) -> &mut Member {
        self.replicas[replica].member.as_mut().expect("a replica of a group")
    }

    /// Ends its term, so that it holds no seat and asks nothing more. Gives that term.
    fn end_term(&mut self, replica: usize) -> Option<Term> {
        let member = self.replicas[replica].member.as_mut()?;
        self.seats.terms += 1;
        member.seated = false;
        Some(std::mem::replace(&mut member.term, self.seats.terms))
    }

    pub(super) fn begin_term(&mut self, replica: usize) {
        self.end_term(replica);
        self.seat_step(replica, Duration::ZERO, SeatStep::Keep);
    }

    pub(super) fn leave_seat(&mut self, replica: usize) {
        if let Some(term) = self.end_term(replica) {
            self.within(self.scenario.latency * 2, Step::Vacate(term, None));
        }
    }

    /// Its connection has died, which the broker will notice at `dropped`.
    pub(super) fn lose_seat(&mut self, replica: usize, dropped: Time) {
        let Some(term) = self.end_term(replica) else { return };
        self.at(dropped, Step::Vacate(term, None));
        self.balance.unsettled_until(dropped.max(self.replicas[replica].offline_until));
        if self.replicas[replica].is_working() {
            self.begin_term(replica);
        }
    }

    /// After a `pause` and one crossing of the network.
    fn seat_step(&mut self, replica: usize, pause: Duration, step: SeatStep) {
        let (time, term) = (self.now + pause + self.latency(), self.member(replica).term);
        self.at(time, Step::Seat(replica, term, step));
    }

    pub(super) fn step_seat(&mut self, replica: usize, term: Term, step: SeatStep) -> Verdict {
        let offline = self.now < self.replicas[replica].offline_until;
        let member = self.replicas[replica].member.as_mut().expect("a replica of a group");
        if member.term != term {
            return Ok(());
        }
        let (seating, mut pause) = (&mut member.seating, Duration::ZERO);
        let next = match step {
            SeatStep::Keep if offline => {
                pause = RESTART;
                Some(SeatStep::Keep)
            }
            SeatStep::Keep => Some(SeatStep::Probe(0..seating.roll())),
            SeatStep::Probe(seats) => {
                let taken = self.seats.taken.range(seats.clone()).map(|(&seat, _)| seat).collect();
                Some(SeatStep::Heard(seats, taken))
            }
            SeatStep::Heard(seats, taken) => {
                seating.taken.retain(|seat| !seats.contains(seat));
                seating.taken.extend(taken);
                if seating.roll() > seats.end {
                    Some(SeatStep::Probe(seats.end..seating.roll()))
                } else if member.seated {
                    seating.better_seat().map(SeatStep::Try)
                } else {
                    seating.vacancies().next().map(SeatStep::Try)
                }
            }
            SeatStep::Try(seat) => {
                Some(SeatStep::Tried(seat, *self.seats.taken.entry(seat).or_insert(term) == term))
            }
            SeatStep::Tried(seat, false) => {
                seating.taken.insert(seat);
                seating.vacancies().next().filter(|_| !member.seated).map(SeatStep::Try)
            }
            SeatStep::Tried(seat, true) => {
                let former = seating.seat;
                seating.sit(seat);
                if std::mem::replace(&mut member.seated, true) {
                    seating.taken.remove(&former);
                    self.within(self.scenario.latency, Step::Vacate(term, Some(former)));
                }
                self.log(format_args!("replica {replica} takes seat {seat}"));
                None
            }
        };
        if next.is_none() {
            pause = self.member(replica).seating.next_roll_call();
            self.assign(replica)?;
        }
        self.seat_step(replica, pause, next.unwrap_or(SeatStep::Keep));
        Ok(())
    }
}
