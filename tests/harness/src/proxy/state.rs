//! What a proxy has been told to do, and what it has seen.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use tokio::sync::watch;

use super::{Direction, Frame};
use crate::eventually;

#[derive(Debug, Default)]
pub(super) struct State {
    pub(super) admission: Admission,
    pub(super) links: Vec<Link>,
    pub(super) rules: Vec<Rule>,
    pub(super) drop_confirms: bool,
    pub(super) unrecorded: bool,
    pub(super) frames: Vec<Frame>,
}

/// What happens to a new connection.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Admission {
    #[default]
    Forward,
    Refuse,
    Silence,
}

/// One client connection.
#[derive(Debug)]
pub(super) struct Link {
    pub(super) flow: watch::Sender<Flow>,
    /// Whether the client's socket is still open.
    pub(super) open: bool,
}

impl Link {
    /// A cut is final.
    pub(super) fn set(&mut self, flow: Flow) {
        if *self.flow.borrow() != Flow::Cut {
            self.flow.send_replace(flow);
        }
        self.open &= flow != Flow::Cut;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flow {
    Running,
    Stalled,
    Cut,
}

/// What to do with a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Forward,
    Discard,
    CutBefore,
    CutAfter,
    StallBefore,
}

/// An action to take once, at the next frame that matches.
#[derive(Debug)]
pub(super) struct Rule {
    pub(super) direction: Direction,
    pub(super) action: Action,
    pub(super) trigger: Trigger,
}

/// Tells whether a fault that waits for a method has happened.
#[derive(Clone, Debug)]
pub struct Trigger {
    method: String,
    fired: Arc<AtomicBool>,
}

impl Trigger {
    pub(super) fn new(method: &str) -> Self {
        Self { method: method.to_owned(), fired: Arc::default() }
    }

    /// Whether the method has come.
    pub fn has_fired(&self) -> bool {
        self.fired.load(Ordering::SeqCst)
    }

    /// Waits until the method has come.
    pub async fn fired(&self) {
        let what = format!("{} to reach the proxy", self.method);
        eventually(&what, || async { self.has_fired() }).await;
    }
}

impl State {
    /// Decides the fate of a method frame, and records it if it is to be forwarded.
    pub(super) fn judge(&mut self, frame: Frame) -> Action {
        let matches =
            |rule: &Rule| rule.direction == frame.direction && rule.trigger.method == frame.method;
        let is_confirm = frame.direction == Direction::ToClient
            && matches!(frame.method, "basic.ack" | "basic.nack");
        let action = match self.rules.iter().position(matches) {
            Some(index) => {
                let rule = self.rules.remove(index);
                rule.trigger.fired.store(true, Ordering::SeqCst);
                rule.action
            }
            None if is_confirm && self.drop_confirms => Action::Discard,
            None => Action::Forward,
        };
        if action == Action::StallBefore {
            self.links[frame.connection].set(Flow::Stalled);
        }
        if matches!(action, Action::Forward | Action::CutAfter) && !self.unrecorded {
            self.frames.push(frame);
        }
        action
    }
}
