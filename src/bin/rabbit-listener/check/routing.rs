//! Where a queue's dead letters go.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{
    policy::Policies,
    setup::{DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, Setup},
    snapshot::{Binding, Exchange, Snapshot},
};

const ALTERNATE: &str = "alternate-exchange";

pub(super) struct Routes<'a> {
    queues: HashSet<&'a str>,
    exchanges: HashMap<&'a str, &'a Exchange>,
    by_source: HashMap<&'a str, Vec<&'a Binding>>,
    by_queue: HashMap<&'a str, Vec<&'a Binding>>,
    policies: &'a Policies<'a>,
}

impl<'a> Routes<'a> {
    pub(super) fn new(snapshot: &'a Snapshot, policies: &'a Policies<'a>) -> Self {
        let (mut by_source, mut by_queue) = <(HashMap<_, Vec<_>>, HashMap<_, Vec<_>>)>::default();
        for binding in snapshot.bindings.iter().filter(|binding| !binding.source.is_empty()) {
            by_source.entry(&*binding.source).or_default().push(binding);
            if binding.destination_type == "queue" {
                by_queue.entry(&*binding.destination).or_default().push(binding);
            }
        }
        Self {
            queues: snapshot.queues.iter().map(|queue| &*queue.name).collect(),
            exchanges: snapshot.exchanges.iter().map(|it| (&*it.name, it)).collect(),
            by_source,
            by_queue,
            policies,
        }
    }

    pub(super) fn has_queue(&self, name: &str) -> bool {
        self.queues.contains(name)
    }

    pub(super) fn exchange(&self, name: &str) -> Option<&'a Exchange> {
        self.exchanges.get(name).copied()
    }

    /// The queues that its dead letters can reach, or `None` if it has no dead-letter exchange.
    /// The queue itself is left out, since the broker drops what comes round by itself.
    pub(super) fn dead_letter_queues(&self, setup: &Setup<'_>) -> Option<BTreeSet<&'a str>> {
        let (name, exchange) = (&*setup.queue.name, setup.argument_first(DEAD_LETTER_EXCHANGE)?);
        let keys = match setup.argument_first(DEAD_LETTER_KEY) {
            Some(key) => vec![Some(key.value)],
            None => self.keys_into(name),
        };
        let mut reached = BTreeSet::new();
        for key in keys {
            reached.extend(self.route(exchange.value, key, &mut HashSet::new()));
        }
        reached.remove(name);
        Some(reached)
    }

    /// The routing keys that a queue's messages can have. `None` stands for any.
    fn keys_into<'k>(&'k self, queue: &'k str) -> Vec<Option<&'k str>> {
        let bound = self.by_queue.get(queue).into_iter().flatten().map(|binding| {
            let kind = self.exchange(&binding.source).map(|exchange| &*exchange.kind);
            let key = &*binding.routing_key;
            (kind == Some("direct") || kind == Some("topic") && !key.contains(['*', '#']))
                .then_some(key)
        });
        bound.chain([Some(queue)]).collect()
    }

    fn route(&self, name: &str, key: Option<&str>, seen: &mut HashSet<&'a str>) -> Vec<&'a str> {
        if name.is_empty() {
            return key.and_then(|key| self.queues.get(key).copied()).into_iter().collect();
        }
        let Some(exchange) = self.exchange(name).filter(|it| seen.insert(&it.name)) else {
            return Vec::new();
        };
        let bindings = self.by_source.get(name).into_iter().flatten();
        let mut taken =
            bindings.filter(|it| takes(&exchange.kind, &it.routing_key, key)).peekable();
        if taken.peek().is_none() {
            let alternate = self.alternate(exchange);
            return alternate.map(|it| self.route(it, key, seen)).unwrap_or_default();
        }
        let follow = |binding: &&'a Binding| match &*binding.destination_type {
            "queue" => vec![&*binding.destination],
            _ => self.route(&binding.destination, key, seen),
        };
        taken.flat_map(follow).collect()
    }

    fn alternate(&self, exchange: &'a Exchange) -> Option<&'a str> {
        let by_policy =
            || self.policies.of_exchange(&exchange.name).ok()??.definition.get(ALTERNATE);
        exchange.arguments.get(ALTERNATE).or_else(by_policy)?.as_str()
    }
}

/// Whether a binding can take a message with this key. Other types go by more than the key.
fn takes(kind: &str, bound: &str, key: Option<&str>) -> bool {
    match (kind, key) {
        ("direct", Some(key)) => bound == key,
        ("topic", Some(key)) => topic_matches(bound, key),
        _ => true,
    }
}

fn topic_matches(pattern: &str, key: &str) -> bool {
    let words: Vec<_> = key.split('.').filter(|_| !key.is_empty()).collect();
    // How many words the pattern so far can have used.
    let mut used = BTreeSet::from([0]);
    for part in pattern.split('.').filter(|_| !pattern.is_empty()) {
        let fits = |&count: &usize| words.get(count).is_some_and(|&it| part == "*" || part == it);
        used = match (part, used.first()) {
            ("#", Some(&fewest)) => (fewest..=words.len()).collect(),
            _ => used.into_iter().filter(fits).map(|count| count + 1).collect(),
        };
    }
    used.contains(&words.len())
}

#[cfg(test)]
mod tests {
    use super::topic_matches;

    #[test]
    fn a_star_is_one_word_and_a_hash_any_number() {
        for (pattern, key) in [("#", ""), ("a.#", "a"), ("#.c", "a.b.c"), ("a.*.#.d", "a.b.d")] {
            assert!(topic_matches(pattern, key), "{pattern} {key}");
        }
        for (pattern, key) in [("*", ""), ("a.*", "a"), ("a", "a.b"), ("b.#", "a.b"), ("", "a")] {
            assert!(!topic_matches(pattern, key), "{pattern} {key}");
        }
    }
}
