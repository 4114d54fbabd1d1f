//! A worker's decisions, as one state machine with no I/O and no clock.
//!
//! [`Worker`] takes deliveries and [`Event`]s, and gives [`Action`]s. The container, the `testing`
//! module and the simulation each carry those out in their own way.

mod acks;
mod admission;
mod buffer;
mod count;
mod delivery_limit;
mod gate;
mod messages;
mod partition;
mod prefetch;
mod returned;
mod rules;
mod schedule;
mod seating;
mod shared_slots;
#[cfg(test)]
mod simulation;
mod slots;
mod stalls;
mod subscription;
mod suspects;
mod unsettled;
mod worker;

pub(crate) use self::{
    acks::Settlement,
    admission::{Admission, Isolation},
    count::{Answer, Count},
    delivery_limit::DEFAULT_LIMIT,
    gate::Gate,
    messages::{
        Action, Call, Census, ChannelFacts, Disposed, Disposition, Event, Forget, MarkRequest,
        Marks, Notice, Reply, Request, Subject,
    },
    partition::{Partition, Role},
    rules::{KeyFn, Rules},
    schedule::Key,
    seating::{Claims, Seating},
    shared_slots::{Bell, Share, SharedSlots},
    slots::{LongCall, UsualCall},
    stalls::{Stall, Stalls},
    unsettled::Unsettled,
    worker::{Worker, Workload},
};
