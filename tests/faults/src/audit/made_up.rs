//! The parts of made-up journals, for the tests of the checks.

use std::ops::Range;

use super::Evidence;
use crate::{
    fleet,
    journal::{Attempt, Outcome, ProcessId, Time},
    partitions,
    record::{Change, Life, Record},
    traffic::{Fate, Label},
    walk::Event,
};

/// Processes 0 and 1, of replicas 0 and 1.
pub(super) fn two_replicas() -> Evidence {
    let life = |index| Life { member: fleet::replica(index), signal: None, status: None };
    let record = Record { replicas: 2, lives: vec![life(0), life(1)], ..Record::default() };
    Evidence { record, ..Evidence::default() }
}

/// A success of process 0.
pub(super) fn attempt(number: u64, span: Range<Time>) -> Attempt {
    let label = Label { number, fate: Fate::Succeeds };
    Attempt { label, began: span.start, ended: span.end, outcome: Outcome::Done, process: Some(0) }
}

/// Successes of process 0, one after another.
pub(super) fn in_turn(numbers: &[u64]) -> Vec<Attempt> {
    (0..).zip(numbers).map(|(turn, &number)| attempt(number, 2 * turn..2 * turn + 1)).collect()
}

/// A short success in a partition.
pub(super) fn call_in(partition: usize, process: ProcessId, time: Time) -> Attempt {
    let number = (partitions::FIRST..).find(|&number| partitions::of(number) == partition);
    Attempt { process: Some(process), ..attempt(number.expect("a partition"), time..time + 1) }
}

/// It ends process 0, and leaves process 1.
pub(super) fn change(event: Event, span: Range<Time>) -> Change {
    Change { event, span, ended: vec![0], live: vec![1] }
}

/// A killer's call in process 0.
pub(super) fn crash(number: u64, time: Time) -> Attempt {
    let label = Label { number, fate: Fate::Kills };
    Attempt { label, outcome: Outcome::Crashed, ..attempt(number, time..time) }
}
