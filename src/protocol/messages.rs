//! What passes between a worker's state machine and whoever drives it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use smallvec::SmallVec;

use super::{Settlement, Unsettled};
use crate::{
    amqp::Spilled,
    listener::{Delivery, Fault, Source},
    message::{Destination, Message},
    topology::QueueFacts,
};

/// Something has happened.
#[derive(Debug)]
pub(crate) enum Event {
    /// Answers [`Action::Open`].
    Opened(ChannelFacts),
    /// The channel is gone, or could not be opened. Its request and its load get no answer.
    Lost { timed_out: bool },
    /// Answers [`Action::Request`]. Every delivery that the broker sent before has been handed in.
    Replied(Reply),
    /// Answers [`Action::Load`].
    Loaded(Bytes),
    /// A listener has returned while its ack handle is still out.
    SlotFreed,
    /// Answers [`Action::Call`], with each outcome filled in.
    CallEnded { call: Call, took: Duration, frees_slot: bool },
    /// Answers [`Action::Dispose`].
    Disposed(Box<Unsettled>, Disposed),
    /// Answers a request to count or place a mark.
    Counted { id: u64, marks: Marks },
    /// Finish what has begun, and end.
    Stop { finish_buffered: bool },
}

/// Something to be done.
#[derive(Debug)]
pub(crate) enum Action {
    /// Open a channel and declare the queue. After a loss, pause first.
    Open,
    /// Ask the broker, on the channel. There is one request at a time.
    Request(Request),
    /// Write these frames: a tag, its settlement, and whether that covers all lower tags too.
    Settle(SmallVec<[(u64, Settlement, bool); 4]>),
    /// Read a body back from disk.
    Load(Spilled),
    Call(Call),
    Dispose(Box<Unsettled>, Disposition),
    Mark(MarkRequest),
    Report(Notice),
}

#[derive(Debug)]
pub(crate) struct ChannelFacts {
    pub(crate) source: Arc<Source>,
    pub(crate) queue: QueueFacts,
    /// The broker's major and minor version.
    pub(crate) version: (u32, u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    Consume {
        consumer: u32,
        prefetch: u16,
    },
    Cancel {
        consumer: u32,
    },
    Census,
    /// `linger` gives the broker time to pass a burst of acks on to the queue.
    Close {
        linger: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Reply {
    Done,
    /// `None` if the broker would not or could not say.
    Census(Option<Census>),
}

/// A queue at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Census {
    pub(crate) ready: u32,
    pub(crate) consumers: u32,
    pub(crate) single_active: Option<bool>,
}

/// One call of the listener.
#[derive(Debug)]
pub(crate) struct Call {
    pub(crate) id: u64,
    pub(crate) batch: Vec<Unsettled>,
}

/// What must be sent, or waited for, before a delivery is settled. It holds no slot.
#[derive(Debug)]
pub(crate) enum Disposition {
    Reply(Destination, Box<Message>),
    Park {
        place: Destination,
        error: String,
    },
    Delay {
        wait: Duration,
        error: String,
        /// The policy has no such step, so its queue may be one that the user cannot have.
        asked: bool,
    },
    /// Send a copy with no count to the back of its own queue.
    Renew,
    Requeue {
        pause: Duration,
    },
}

#[derive(Debug)]
pub(crate) enum Disposed {
    Settle(Settlement),
    /// The reply cannot be sent.
    Failed(Fault),
    /// The broker refuses the delay, so the worker is to hold the delivery for this long.
    Hold(Duration),
    /// The worker is stopping, and closing its channel will return the delivery.
    Interrupted,
}

/// A mark is left on the broker only if this process dies while it holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MarkRequest {
    /// Count the marks that have been left.
    Count { id: u64, subject: Subject },
    /// Count them, and hold one more under this id unless it is held already.
    Place { id: u64, subject: Subject },
    /// Let go of the mark without leaving it.
    Retract { id: u64, forget: Forget },
    /// Remove the marks that have been left.
    Erase(Subject),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Marks {
    Left(u32),
    /// The broker did not answer.
    Unknown,
    /// The user lacks a permission that marks need.
    Refused,
}

impl Marks {
    pub(super) fn left(self) -> u32 {
        if let Self::Left(marks) = self { marks } else { 0 }
    }
}

/// Whether a retraction also removes the marks that dead processes have left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Forget {
    No,
    /// If there are no more than this, and no other worker holds one and so perhaps the killer.
    UpTo(u32),
    Yes,
}

impl Forget {
    /// Whether a queue that has `left` marks, and no other holder, is to be deleted.
    pub(crate) fn covers(self, left: u32) -> bool {
        match self {
            Self::No => left == 0,
            Self::UpTo(most) => left <= most,
            Self::Yes => true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Queue,
    /// The message with this fingerprint, while other calls may be running too.
    InCompany(u128),
    /// The same, while no other call runs in the process.
    Alone(u128),
}

/// For the log and for health.
#[derive(Debug)]
pub(crate) enum Notice {
    /// The broker has confirmed the channel's first consumer.
    Subscribed,
    /// The broker has confirmed the close, and so has the acks.
    Closed,
    /// Work has stopped. `continuing` says that it already had.
    Stalled { cause: String, continuing: bool },
    /// Work goes on, but more slowly than the settings ask.
    Slowed(String),
    /// No call starts for a while, because of a failure.
    Waiting { what: &'static str, wait: Duration, error: String },
    /// A call has failed, and an outage may be the cause.
    Failing(String),
    /// A message has failed and is gone, with no copy kept.
    Dropped { delivery: Delivery, attempts: u32, error: String, settlement: Settlement },
}
