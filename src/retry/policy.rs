//! Decides what follows a failure. It does no I/O.

use std::time::Duration;

use serde::Deserialize;

use super::queues;
use crate::{
    Error,
    error::ensure,
    lenient::{self, Setting},
    listener::Action,
    message::{Destination, MAX_TTL},
    topology::Queue,
};

const REQUEUE_PAUSE: Duration = Duration::from_millis(500);
/// The longest that a failure can ask a worker to hold its delivery for.
const MAX_ASKED_WAIT: Duration = Duration::from_secs(60);

/// What follows a listener's failure: retries in process, then retries delayed on the broker, then
/// a last action.
///
/// The default is three retries after about 0.1, 0.4 and 1.6 s, and then parking.
///
/// ```
/// # use rabbit_listener::RetryPolicy;
/// # use std::time::Duration;
/// let policy = RetryPolicy::default().delayed([5, 60, 600].map(Duration::from_secs));
/// ```
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct RetryPolicy {
    #[serde(deserialize_with = "lenient::list")]
    in_process: Vec<Duration>,
    #[serde(deserialize_with = "lenient::list")]
    pub(crate) delayed: Vec<Duration>,
    #[serde(deserialize_with = "lenient::one")]
    then: Exhausted,
}

/// What happens to a message whose retries have run out, or whose failure is permanent.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Exhausted {
    /// Keeps a copy in `<queue>.dlq`, which is declared when it is first needed. A temporary
    /// queue's messages are rejected instead.
    #[default]
    Park,
    /// Keeps a copy somewhere else. A missing queue is declared, but an exchange must route the
    /// copy.
    ParkIn(Destination),
    /// Leaves the message to the queue's own dead-lettering. **A queue without a dead-letter
    /// exchange deletes it.**
    Reject,
    /// Logs the failure and acks. **The message is gone.**
    Discard,
}

impl Setting for Exhausted {
    const EXPECTED: &'static str =
        r#""park", "park:<queue>", "park:<exchange>/<key>", "reject" or "discard""#;

    fn parse(text: &str) -> Option<Self> {
        let (word, place) =
            text.split_once(':').map_or((text, None), |(word, place)| (word, Some(place.trim())));
        match (word.trim().to_ascii_lowercase().as_str(), place) {
            ("park", None) => Some(Self::Park),
            ("park", Some(place)) => Destination::parse(place).map(Self::ParkIn),
            ("reject", None) => Some(Self::Reject),
            ("discard", None) => Some(Self::Discard),
            _ => None,
        }
    }
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self::no_retries().in_process([100, 400, 1600].map(Duration::from_millis))
    }
}

impl RetryPolicy {
    /// A policy that parks a message at its first failure.
    pub fn no_retries() -> Self {
        Self { in_process: Vec::new(), delayed: Vec::new(), then: Exhausted::Park }
    }

    /// Sets the waits before the retries in process. The worker holds the delivery meanwhile, and
    /// with one call in flight the queue waits too, so keep them short.
    pub fn in_process(self, waits: impl IntoIterator<Item = Duration>) -> Self {
        Self { in_process: waits.into_iter().collect(), ..self }
    }

    /// Sets the waits before the retries that follow, one call each. The message waits in a quorum
    /// queue, `<queue>.delay.<wait>`, while the others go on, so it loses its place in the order.
    pub fn delayed(self, waits: impl IntoIterator<Item = Duration>) -> Self {
        Self { delayed: waits.into_iter().collect(), ..self }
    }

    /// Sets what happens when the retries have run out.
    pub fn then(self, then: Exhausted) -> Self {
        Self { then, ..self }
    }

    /// Refuses a policy that cannot work for `queue`.
    pub(crate) fn check(&self, queue: &Queue) -> Result<(), Error> {
        let name = queue.name();
        ensure!(
            self.delayed.is_empty() || !queue.is_temporary(),
            InvalidSettings,
            "`retry.delayed` would leave durable queues behind a temporary one"
        );
        for &delay in &self.delayed {
            ensure!(
                !delay.is_zero() && delay <= MAX_TTL,
                InvalidSettings,
                "`retry.delayed` takes waits from 1 ms to ten years"
            );
            Destination::queue(queues::delay_queue_name(name, delay))
                .check()
                .map_err(|error| error.context("for delayed retries"))?;
        }
        let Decision::Park(place) = self.last_action(&Situation::of(queue)) else { return Ok(()) };
        ensure!(
            place.queue_name() != Some(name),
            InvalidSettings,
            "`retry.then` parks the messages of {name:?} in that same queue"
        );
        ensure!(
            place.queue_name() != Some(""),
            InvalidSettings,
            "`retry.then` names no queue to park in"
        );
        place.check().map_err(|error| error.context("for parking"))
    }

    /// Counts the failure in `progress`, and says what to do.
    pub(crate) fn decide(
        &self,
        action: Action,
        progress: &mut Progress,
        situation: &Situation<'_>,
    ) -> Decision {
        if !matches!(action, Action::Repeat | Action::Unavailable | Action::Undeliverable) {
            progress.attempts = progress.attempts.saturating_add(1);
        }
        match action {
            // No listener has judged it, so it is not ours to discard.
            Action::Undeliverable if self.then == Exhausted::Discard => situation.park(),
            Action::Permanent | Action::Undeliverable => self.last_action(situation),
            Action::Reject => situation.reject(),
            _ if situation.acked => self.last_action(situation),
            Action::SkipInProcess => {
                progress.retries = u32::MAX;
                self.retry(progress, None, situation)
            }
            Action::Repeat => Decision::Retry(Duration::ZERO),
            Action::Unavailable | Action::Throttled(_) => Decision::Hold,
            Action::Retry => self.retry(progress, None, situation),
            Action::RetryAfter(wait) => self.retry(progress, Some(wait), situation),
            Action::Requeue if situation.requeues_left <= progress.retries => {
                self.last_action(situation)
            }
            Action::Requeue if situation.keep_place || situation.fragment => {
                progress.retries += 1;
                Decision::Retry(REQUEUE_PAUSE)
            }
            Action::Requeue => Decision::Requeue(REQUEUE_PAUSE),
        }
    }

    fn retry(
        &self,
        progress: &mut Progress,
        asked: Option<Duration>,
        situation: &Situation<'_>,
    ) -> Decision {
        let in_process = progress.delays == 0 && (asked.is_none() || self.delayed.is_empty());
        if in_process && let Some(&wait) = self.in_process.get(progress.retries as usize) {
            progress.retries += 1;
            return Decision::Retry(wait.max(asked.unwrap_or_default().min(MAX_ASKED_WAIT)));
        }
        let Some(&scheduled) = self.delayed.get(progress.delays as usize) else {
            return self.last_action(situation);
        };
        progress.delays += 1;
        let steps = self.delayed.iter().copied();
        let rounded_up = |asked| steps.clone().filter(|&step| step >= asked).min().or(steps.max());
        Decision::Delay(asked.and_then(rounded_up).unwrap_or(scheduled))
    }

    fn last_action(&self, situation: &Situation<'_>) -> Decision {
        match &self.then {
            Exhausted::Park if situation.queue.is_temporary() => situation.reject(),
            Exhausted::Park => situation.park(),
            Exhausted::ParkIn(place) => {
                Decision::Park(Destination { mandatory: true, ..place.clone() })
            }
            Exhausted::Reject => situation.reject(),
            Exhausted::Discard => Decision::Discard,
        }
    }
}

/// How far a message has come through the policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    /// Failed calls. This travels with the message.
    pub(crate) attempts: u32,
    /// Delayed retries. This travels with the message.
    pub(crate) delays: u32,
    /// Retries in this process.
    pub(crate) retries: u32,
}

/// What, besides the failure, limits the choice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Situation<'a> {
    pub(crate) queue: &'a Queue,
    pub(crate) requeues_left: u32,
    /// Going back to the queue would break key order.
    pub(crate) keep_place: bool,
    /// It shares its delivery with other messages, so the broker cannot take back just this one.
    pub(crate) fragment: bool,
    /// It was acked on receipt, and must not be called again.
    pub(crate) acked: bool,
}

impl<'a> Situation<'a> {
    fn of(queue: &'a Queue) -> Self {
        Self { queue, requeues_left: 0, keep_place: false, fragment: false, acked: false }
    }

    fn park(&self) -> Decision {
        Decision::Park(Destination::queue(queues::parking_queue_name(self.queue.name())))
    }

    fn reject(&self) -> Decision {
        match (self.fragment || self.acked, self.queue.is_temporary()) {
            (false, _) => Decision::Reject,
            (true, false) => self.park(),
            (true, true) => Decision::Discard,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Decision {
    /// Call again after this wait.
    Retry(Duration),
    /// Call again with backoff.
    Hold,
    /// Send a copy through the delay queue with this wait.
    Delay(Duration),
    Park(Destination),
    /// Return it to the queue after this wait.
    Requeue(Duration),
    Reject,
    Discard,
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn waits() -> impl Strategy<Value = Vec<Duration>> {
        vec((1..1000_u64).prop_map(Duration::from_secs), 0..5)
    }

    fn retryable() -> impl Strategy<Value = Action> {
        prop_oneof![
            Just(Action::Retry),
            (0..2000_u64).prop_map(|s| Action::RetryAfter(Duration::from_secs(s)))
        ]
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn any_run_of_failures_ends_parked_whatever_counts_the_message_brought(
            in_process in waits(),
            delayed in waits(),
            actions in vec(retryable(), 9),
            attempts: u32,
            delays in prop_oneof![0..3_u32, any::<u32>()],
        ) {
            let (queue, calls) = (Queue::quorum("q"), 1 + in_process.len() + delayed.len());
            let policy = RetryPolicy::no_retries().in_process(in_process).delayed(delayed);
            let mut progress = Progress { attempts, delays, retries: 0 };
            let mut decisions = actions[..calls]
                .iter()
                .map(|&action| policy.decide(action, &mut progress, &Situation::of(&queue)));
            prop_assert!(
                decisions.any(|decision| decision == Decision::Park(Destination::queue("q.dlq")))
            );
        }

        #[test]
        fn an_asked_delay_rounds_up_to_a_step(
            mut steps in waits(),
            asked in (0..1100_u64).prop_map(Duration::from_secs),
        ) {
            prop_assume!(!steps.is_empty());
            let policy = RetryPolicy::default().delayed(steps.clone());
            let decision = policy.decide(
                Action::RetryAfter(asked),
                &mut Progress::default(),
                &Situation::of(&"q".into()),
            );
            steps.sort();
            let expected = steps.iter().find(|&&step| step >= asked).or(steps.last());
            prop_assert_eq!(decision, Decision::Delay(*expected.unwrap()));
        }
    }

    #[test]
    fn the_defaults_are_three_retries() {
        let (queue, mut progress) = (Queue::from("q"), Progress::default());
        let decisions = [(); 4].map(|()| {
            RetryPolicy::default().decide(Action::Retry, &mut progress, &Situation::of(&queue))
        });
        assert_eq!(
            decisions[..3],
            [100, 400, 1600].map(|ms| Decision::Retry(Duration::from_millis(ms)))
        );
        assert_eq!(
            (&decisions[3], progress.attempts),
            (&Decision::Park(Destination::queue("q.dlq")), 4)
        );
    }
}
