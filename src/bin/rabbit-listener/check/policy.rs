//! Which policy applies to a name. The broker cannot be asked about a queue that a container has
//! yet to make, and 3.13 does not say for every other.

use super::{
    pattern::Pattern,
    snapshot::{Policy, QueueType, Version},
};

const STREAM_KEYS: &[&str] = &["max-age", "stream-max-segment-size-bytes", "initial-cluster-size"];
const QUORUM_KEYS: &[&str] = &[
    "delivery-limit",
    "dead-letter-strategy",
    "max-in-memory-length",
    "max-in-memory-bytes",
    "target-group-size",
];
const CLASSIC_KEYS: &[&str] = &["max-priority", "queue-mode", "queue-master-locator"];

/// The policies of a virtual host, or its operator policies, highest first.
pub(super) struct Policies<'a> {
    ranked: Vec<(&'a Policy, Pattern)>,
    version: Version,
}

impl<'a> Policies<'a> {
    pub(super) fn new(policies: &'a [Policy], version: Version) -> Self {
        let mut ranked: Vec<_> =
            policies.iter().map(|policy| (policy, Pattern::new(&policy.pattern))).collect();
        ranked.sort_by_key(|(policy, _)| std::cmp::Reverse(policy.priority));
        Self { ranked, version }
    }

    /// `reported` is the broker's own answer, if it gave one. The error says why nobody can tell.
    pub(super) fn of_queue(
        &self,
        name: &str,
        kind: QueueType,
        reported: Option<&str>,
    ) -> Result<Option<&'a Policy>, String> {
        if let Some((policy, _)) = self.ranked.iter().find(|(it, _)| Some(&*it.name) == reported) {
            return Ok(Some(policy));
        }
        self.highest(name, |policy| {
            ["all", "queues", kind.apply_to()].contains(&&*policy.apply_to)
                && policy.definition.keys().all(|key| self.supports(kind, key))
        })
    }

    pub(super) fn of_exchange(&self, name: &str) -> Result<Option<&'a Policy>, String> {
        self.highest(name, |policy| ["all", "exchanges"].contains(&&*policy.apply_to))
    }

    /// The broker passes over a whole policy for one key that is not for the queue's type.
    fn supports(&self, kind: QueueType, key: &str) -> bool {
        !STREAM_KEYS.contains(&key)
            && match kind {
                QueueType::Quorum => !CLASSIC_KEYS.contains(&key) && !key.starts_with("ha-"),
                _ if key == "queue-leader-locator" => self.version >= Version(4, 0),
                _ => !QUORUM_KEYS.contains(&key),
            }
    }

    fn highest(
        &self,
        name: &str,
        applies: impl Fn(&Policy) -> bool,
    ) -> Result<Option<&'a Policy>, String> {
        let mut winner: Option<&Policy> = None;
        for (policy, pattern) in self.ranked.iter().filter(|(policy, _)| applies(policy)) {
            if winner.is_some_and(|winner| winner.priority > policy.priority) {
                break;
            }
            let unreadable =
                || format!("only the broker can read the pattern of policy {:?}", policy.name);
            if !pattern.matches(name).ok_or_else(unreadable)? {
                continue;
            }
            if let Some(rival) = winner.replace(policy) {
                return Err(format!(
                    "the policies {:?} and {:?} have the same priority, so the broker may apply \
                     either; give one a higher priority",
                    rival.name, policy.name
                ));
            }
        }
        Ok(winner)
    }
}
