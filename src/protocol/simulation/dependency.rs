//! What the listener calls, how that goes wrong, and the limits that must hold meanwhile.

use std::{collections::VecDeque, ops::Range, time::Duration};

use fastrand::Rng;

use super::{
    Time,
    audit::check,
    scenario::{Behaviour, Listener, Message, Scenario, pick},
    world::{Verdict, World},
};
use crate::listener::Action;

const SECOND: Duration = Duration::from_secs(1);
const PROMPTLY: Duration = Duration::from_secs(5);
const BAD_RUN: usize = 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Trouble {
    #[default]
    None,
    /// Every call fails, and does not say why.
    Down(Range<Time>),
    /// Every call fails, and says that the dependency is down.
    Unavailable(Range<Time>),
    /// Every call is told how long to wait.
    Ban(Range<Time>),
    /// These messages always fail, and do not say why.
    Bad(Range<usize>),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Dependency {
    pub(super) trouble: Trouble,
    /// The calls a second that each process is limited to.
    pub(super) rate: Option<u32>,
    /// Calls are quick, a backlog waits and nothing else goes wrong, so the limits on time apply.
    pub(super) calm: bool,
}

/// What one process has done to the dependency.
#[derive(Debug, Default)]
pub(super) struct Usage {
    starts: VecDeque<Time>,
    throttled_until: Time,
    parked: usize,
}

/// When things first happened, in any process.
#[derive(Debug, Default)]
pub(super) struct Firsts {
    failure: Option<Time>,
    success_after: Option<Time>,
}

impl Scenario {
    pub(super) fn choose_dependency(&mut self, random: &mut Rng) {
        self.dependency.rate = (random.u8(..10) == 0).then(|| pick(random, &[1, 20, 500]));
        let kind = random.u8(..16);
        if kind > 3 {
            return;
        }
        if random.bool() {
            (self.dependency.calm, self.dependency.rate) = (true, None);
            self.faults.clear();
            self.replicas = self.replicas.min(3);
            let takes = Duration::from_millis(pick(random, &[0, 1, 20, 200, 1000]));
            let (sent, behaviour) = (Time::ZERO, Behaviour::Healthy);
            let message = Message { sent, takes, behaviour, large: false, inherited: false };
            self.messages = vec![message; pick(random, &[60, 60, 300])];
        }
        let from = if self.dependency.calm { Time::ZERO } else { SECOND.mul_f32(random.f32()) };
        let longest = if self.dependency.calm && random.u8(..4) == 0 { 600 } else { 60 };
        let time = from..from + SECOND * pick(random, &[1, 10, longest]);
        let first = random.usize(..self.messages.len().div_ceil(2));
        self.dependency.trouble = match kind {
            0 | 1 => Trouble::Down(time),
            2 => Trouble::Ban(time),
            _ => Trouble::Bad(first..first + BAD_RUN),
        };
    }

    /// Whether messages that have not failed can serve as probes.
    fn has_probes(&self) -> bool {
        let room = self.prefetch.is_none_or(|prefetch| usize::from(prefetch) > BAD_RUN);
        room && match self.listener {
            Listener::Concurrent(_) => true,
            Listener::Keyed(_) => false,
            _ => self.workers > 1 && !self.queue.single_active,
        }
    }
}

impl World {
    pub(super) fn use_dependency(&mut self, replica: usize, marked: bool) -> Verdict {
        let Usage { starts, throttled_until, .. } = &mut self.replicas[replica].usage;
        // The call of a suspect is let through before its mark is placed.
        check!(self.now >= *throttled_until || marked, "a call started during a throttle");
        if let Some(rate) = self.scenario.dependency.rate.filter(|_| !marked) {
            starts.push_back(self.now);
            let earlier = (starts.len() > rate as usize).then(|| starts.pop_front()).flatten();
            check!(earlier.is_none_or(|it| self.now - it >= SECOND), "the rate was exceeded");
        }
        Ok(())
    }

    /// How a call fails that ends now, if the dependency makes it.
    pub(super) fn ask_dependency(&mut self, replica: usize, message: usize) -> Option<Action> {
        let (now, firsts) = (self.now, &mut self.audit.firsts);
        let (action, after) = match &self.scenario.dependency.trouble {
            Trouble::None => return None,
            Trouble::Down(time) => (time.contains(&now).then_some(Action::Retry), now >= time.end),
            Trouble::Unavailable(time) => {
                (time.contains(&now).then_some(Action::Unavailable), false)
            }
            Trouble::Ban(time) if time.contains(&now) => {
                self.replicas[replica].usage.throttled_until = time.end;
                (Some(Action::Throttled(time.end - now)), false)
            }
            Trouble::Ban(time) => (None, now >= time.end),
            Trouble::Bad(run) => {
                (run.contains(&message).then_some(Action::Retry), message >= run.end)
            }
        };
        if action.is_some() {
            firsts.failure.get_or_insert(now);
        } else if after {
            firsts.success_after.get_or_insert(now);
        }
        action
    }

    /// Whether the dependency is why a message that has failed may be parked.
    pub(super) fn excuses_parking(
        &mut self,
        replica: usize,
        message: usize,
    ) -> Result<bool, String> {
        let time = match &self.scenario.dependency.trouble {
            Trouble::Bad(run) => return Ok(run.contains(&message)),
            Trouble::Down(time)
                if self.scenario.messages[message].behaviour != Behaviour::Hopeless =>
            {
                time
            }
            _ => return Ok(false),
        };
        let parked = &mut self.replicas[replica].usage.parked;
        *parked += 1;
        let most = if self.now - time.start.min(self.now) <= 60 * SECOND { 10 } else { 40 };
        check!(*parked <= most, "the outage has parked {parked} messages");
        Ok(true)
    }

    pub(super) fn check_dependency(&mut self) -> Verdict {
        let Dependency { trouble, calm, .. } = &self.scenario.dependency;
        if let Trouble::Down(time) | Trouble::Ban(time) = trouble {
            self.audit.progressed = self.audit.progressed.max(time.end.min(self.now));
        }
        let Firsts { failure, success_after } = self.audit.firsts;
        let Some(failure) = failure.filter(|_| *calm) else { return Ok(()) };
        let due = match trouble {
            Trouble::Down(time) | Trouble::Ban(time) => time.end + PROMPTLY,
            _ if !self.scenario.has_probes() => failure + 90 * SECOND,
            // A worker with one slot may hold the whole run, and must call each once.
            _ if self.scenario.workers > 1 => {
                failure + PROMPTLY + PROMPTLY.max(self.scenario.messages[0].takes * BAD_RUN as u32)
            }
            _ => failure + 10 * SECOND,
        };
        check!(success_after.unwrap_or(self.now) <= due, "the healthy messages are held up");

        let reported = self.replicas.iter().any(|it| it.gate.has_outage(self.instant()));
        let expected = match trouble {
            Trouble::Down(time) => {
                (failure + PROMPTLY..time.end).contains(&self.now).then_some(true)
            }
            Trouble::Ban(_) => Some(false),
            _ => None,
        };
        check!(expected.is_none_or(|it| it == reported), "health is wrong about an outage");
        Ok(())
    }
}
