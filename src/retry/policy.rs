//! Decides what follows a failure. It does no I/O.

use std::time::Duration;

use serde::Deserialize;

use super::{Left, queues};
use crate::{
    Error,
    error::ensure,
    lenient::{self, Setting},
    listener::Action,
    message::{Destination, MAX_TTL},
    topology::Queue,
};

/// For an error that says why parking cannot work.
pub(crate) const OTHER_PLACES: &str = "set `retry.then` to `Exhausted::ParkIn` another queue, or to \
    `Exhausted::Reject` if the queue has a dead-letter exchange";

const REQUEUE_PAUSE: Duration = Duration::from_millis(500);
/// Where no order is kept, a message that is asked to wait longer than this does so on the broker.
const LONGEST_HOLD: Duration = Duration::from_secs(60);
/// A shorter wait is not worth a queue.
const SHORTEST_DELAY: Duration = Duration::from_secs(1);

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
    /// A policy that parks a message at its first failure, even in an outage, unless a
    /// [`CircuitBreaker`](super::CircuitBreaker) is set.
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
        let Some(place) = self.parking_place(queue) else { return Ok(()) };
        ensure!(
            !place.queue_name().is_some_and(|place| place.starts_with("amq.")),
            InvalidSettings,
            "the messages of {name:?} cannot be parked, since the broker lets no client create a \
             queue whose name starts with \"amq.\"; {OTHER_PLACES}"
        );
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
        if !matches!(
            action,
            Action::Repeat | Action::Unavailable | Action::Throttled(_) | Action::Undeliverable
        ) {
            progress.attempts = progress.attempts.saturating_add(1);
        }
        match action {
            // No listener has judged it, so it is not ours to discard.
            Action::Undeliverable if self.then == Exhausted::Discard => situation.park(),
            // It would only come round again, uncalled.
            Action::Undeliverable if self.then == Exhausted::Reject && situation.circled => {
                situation.park()
            }
            Action::Permanent | Action::Undeliverable => self.last_action(situation),
            Action::Reject => situation.reject(),
            _ if situation.acked => self.last_action(situation),
            Action::SkipInProcess => {
                progress.retries = u32::MAX;
                self.retry(progress, situation)
            }
            Action::Repeat => Decision::Retry(Duration::ZERO),
            Action::Unavailable => Decision::Hold,
            Action::Throttled(_) => Decision::Throttle,
            Action::Retry => self.retry(progress, situation),
            Action::RetryAfter(wait) => self.retry_after(wait, progress, situation),
            Action::Requeue if situation.requeues_left <= progress.retries => {
                self.last_action(situation)
            }
            Action::Requeue if situation.keyed || situation.fragment => {
                progress.retries += 1;
                Decision::Retry(REQUEUE_PAUSE)
            }
            Action::Requeue => Decision::Requeue(REQUEUE_PAUSE),
        }
    }

    fn retry(&self, progress: &mut Progress, situation: &Situation<'_>) -> Decision {
        if (progress.delays == 0 || self.delayed.is_empty())
            && let Some(&wait) = self.in_process.get(progress.used())
        {
            progress.retries += 1;
            return Decision::Retry(wait);
        }
        let Some(&wait) = self.delayed.get(progress.delays as usize) else {
            return self.last_action(situation);
        };
        progress.delays += 1;
        Decision::Delay(wait)
    }

    /// Whether a retry is left for a failure that names its own wait. Such a retry is a delayed
    /// one, if the policy has any.
    pub(crate) fn grants_asked_retry(&self, progress: Progress) -> bool {
        match self.delayed.len() {
            0 => progress.used() < self.in_process.len(),
            steps => (progress.delays as usize) < steps,
        }
    }

    fn retry_after(
        &self,
        asked: Duration,
        progress: &mut Progress,
        situation: &Situation<'_>,
    ) -> Decision {
        if !self.grants_asked_retry(*progress) {
            return self.last_action(situation);
        }
        if self.delayed.is_empty()
            && (asked <= LONGEST_HOLD || situation.ordered || situation.queue.is_temporary())
        {
            progress.retries += 1;
            return Decision::Retry(asked);
        }
        progress.delays += 1;
        let near = |&step: &Duration| step >= asked && step - asked <= asked / 4;
        match self.delayed.iter().copied().filter(near).min() {
            Some(step) => Decision::Delay(step),
            None if asked < SHORTEST_DELAY => Decision::Retry(asked),
            None => Decision::Delay(queues::round_up(asked)),
        }
    }

    /// What is left for a message that has failed this many `calls` in this process.
    pub(crate) fn left(&self, calls: usize, progress: Progress) -> Left {
        if progress.delays == 0 && calls <= self.in_process.len() {
            Left::Calls
        } else if (progress.delays as usize) < self.delayed.len() {
            Left::Delay
        } else {
            Left::LastAction
        }
    }

    pub(crate) fn has_retries(&self) -> bool {
        !(self.in_process.is_empty() && self.delayed.is_empty())
    }

    /// Where the policy parks the messages of `queue`, if it does.
    pub(crate) fn parking_place(&self, queue: &Queue) -> Option<Destination> {
        match self.last_action(&Situation::of(queue)) {
            Decision::Park(place) => Some(place),
            _ => None,
        }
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

impl Progress {
    fn used(self) -> usize {
        self.retries.saturating_add(self.delays) as usize
    }
}

/// What, besides the failure, limits the choice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Situation<'a> {
    pub(crate) queue: &'a Queue,
    pub(crate) requeues_left: u32,
    /// Going back to the queue would break key order.
    pub(crate) keyed: bool,
    /// Calls follow the queue's order, in all or for each key.
    pub(crate) ordered: bool,
    /// It shares its delivery with other messages, so the broker cannot take back just this one.
    pub(crate) fragment: bool,
    /// It was acked on receipt, and must not be called again.
    pub(crate) acked: bool,
    /// This queue has dead-lettered it before.
    pub(crate) circled: bool,
}

impl<'a> Situation<'a> {
    fn of(queue: &'a Queue) -> Self {
        let (keyed, ordered, fragment, acked, circled) = Default::default();
        Self { queue, requeues_left: 0, keyed, ordered, fragment, acked, circled }
    }

    fn park(&self) -> Decision {
        let owner = self.queue.group.as_deref().unwrap_or(self.queue.name());
        Decision::Park(Destination::queue(queues::parking_queue_name(owner)))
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
    /// Call again as soon as the queue's calls go on.
    Throttle,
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
        fn an_asked_wait_is_never_cut_short_and_never_much_longer(
            steps in waits(),
            asked in (0..37_u32, 0.0..1.0).prop_map(|(bits, part)| Duration::from_millis(1 << bits).mul_f64(part)),
            ordered: bool,
        ) {
            let (queue, policy) = (Queue::from("q"), RetryPolicy::default().delayed(steps.clone()));
            let situation = Situation { ordered, ..Situation::of(&queue) };
            let wait = match policy.decide(Action::RetryAfter(asked), &mut Progress::default(), &situation) {
                Decision::Retry(wait) => wait,
                Decision::Delay(wait) if !(ordered && steps.is_empty()) => wait,
                other => panic!("{other:?}"),
            };
            prop_assert!(asked <= wait && wait <= asked + asked / 4 + Duration::from_secs(1));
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
