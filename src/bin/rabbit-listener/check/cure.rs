//! Turns changes into commands.
//!
//! Only one policy applies to a queue, and other queues may share it. So a cure is a copy of that
//! policy with the changes, at a higher priority, for exactly the queues that need it. All of a
//! queue's changes go into one copy, so that no command undoes another.

use std::collections::{BTreeMap, HashMap, HashSet};

use rabbit_listener::cli_support as library;
use serde_json::{Value, json};

use super::{
    pattern::{self, any_of, literal},
    setup::{OVERFLOW, Setup, Source},
    shell,
    snapshot::{Policy, Queue, QueueType, Snapshot},
    subjects::{Directory, Role, Subject, delay_pattern},
};
use crate::output::inert_json;

/// How much of a queue's name goes into that of its policy.
const NAME_LENGTH: usize = 100;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Change {
    /// In the policy.
    Set(&'static str, Value),
    /// From the operator policy.
    Lift(&'static str),
    /// From both.
    Remove(&'static str),
    DeclareParking(String),
    DeclareExchange(String),
    Bind {
        exchange: String,
        key: String,
        queue: String,
    },
}

/// A queue as it is to be.
pub(super) struct Plan<'a> {
    subject: &'a Subject,
    setup: Setup<'a>,
    /// What to declare, in the form of RabbitMQ's definitions.
    definitions: BTreeMap<&'static str, Vec<Value>>,
}

impl<'a> Plan<'a> {
    pub(super) fn new(subject: &'a Subject, setup: Setup<'a>) -> Self {
        Self { subject, setup, definitions: BTreeMap::new() }
    }

    pub(super) fn apply(&mut self, change: Change, vhost: &str) {
        let (policy, operator) =
            (&mut self.setup.policy.definition, &mut self.setup.operator.definition);
        let (section, mut entry) = match change {
            Change::Set(key, value) => return drop(policy.insert(key.to_owned(), value)),
            Change::Lift(key) => return drop(operator.remove(key)),
            Change::Remove(key) => return drop((policy.remove(key), operator.remove(key))),
            Change::DeclareParking(name) => {
                let Queue { arguments, .. } = Queue::planned(&library::parking_queue(&name));
                let queue = json!({
                    "name": name, "durable": true, "auto_delete": false, "arguments": arguments,
                });
                ("queues", queue)
            }
            Change::DeclareExchange(name) => {
                let exchange = json!({
                    "name": name, "type": "direct", "durable": true, "auto_delete": false,
                    "arguments": {},
                });
                ("exchanges", exchange)
            }
            Change::Bind { exchange, key, queue } => {
                let binding = json!({
                    "source": exchange, "routing_key": key, "destination": queue,
                    "destination_type": "queue", "arguments": {},
                });
                ("bindings", binding)
            }
        };
        entry["vhost"] = vhost.into();
        let entries = self.definitions.entry(section).or_default();
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }

    /// The policy that applies now and the definition to put in its place, if those differ.
    fn edit(&self, source: Source) -> Option<(Option<&'a Policy>, String)> {
        let layer =
            if source == Source::Policy { &self.setup.policy } else { &self.setup.operator };
        let mut definition = layer.definition.clone();
        if layer.base.map_or(definition.is_empty(), |base| base.definition == definition) {
            return None;
        }
        // The broker takes no empty policy. This one says what holds anyway.
        if definition.is_empty() {
            definition.insert(OVERFLOW.to_owned(), self.setup.overflow().value.into());
        }
        Some((layer.base, inert_json(&definition.into())))
    }
}

/// The commands for each queue, by its name. `None` where a shell cannot be given them.
pub(super) fn commands<'a>(
    plans: &[Plan<'a>],
    snapshot: &Snapshot,
    directory: &Directory<'_>,
) -> HashMap<&'a str, Option<Vec<String>>> {
    let mut commands = HashMap::<_, Vec<_>>::new();
    // First, so that a dead letter has its queue before a policy sends it there.
    for plan in plans.iter().filter(|plan| !plan.definitions.is_empty()) {
        let import = shell::import(&json!(plan.definitions));
        commands.entry(&*plan.subject.queue.name).or_default().push(import);
    }
    for (source, action, existing) in [
        (Source::Policy, "set_policy", &snapshot.policies),
        (Source::Operator, "set_operator_policy", &snapshot.operator_policies),
    ] {
        let mut names: HashSet<_> = existing.iter().map(|policy| policy.name.clone()).collect();
        for Group { base, kind, definition, members } in groups(plans, source) {
            for (pattern, queues) in patterns(&members, directory) {
                let name = policy_name(base, kind, &pattern, queues[0], &mut names);
                let priority = base.map_or(0, |base| base.priority.saturating_add(1)).to_string();
                let options = [
                    ("vhost", &*snapshot.vhost),
                    ("priority", &priority),
                    ("apply-to", kind.apply_to()),
                ];
                let command = shell::rabbitmqctl(action, &options, &[&name, &pattern, &definition]);
                for queue in queues {
                    commands.entry(queue).or_default().push(command.clone());
                }
            }
        }
    }
    commands.into_iter().map(|(queue, commands)| (queue, commands.into_iter().collect())).collect()
}

/// Queues that can share a new policy.
struct Group<'a> {
    base: Option<&'a Policy>,
    kind: QueueType,
    definition: String,
    members: Vec<&'a Subject>,
}

fn groups<'a>(plans: &[Plan<'a>], source: Source) -> impl Iterator<Item = Group<'a>> {
    let mut groups = BTreeMap::new();
    for plan in plans {
        let Some((base, definition)) = plan.edit(source) else { continue };
        let kind = plan.subject.queue.kind;
        let key = (base.map(|base| &base.name), kind, definition.clone());
        let group = groups.entry(key).or_insert(Group { base, kind, definition, members: vec![] });
        group.members.push(plan.subject);
    }
    groups.into_values()
}

/// Patterns that the broker takes, and the queues of each.
fn patterns<'a>(members: &[&'a Subject], directory: &Directory<'_>) -> Vec<(String, Vec<&'a str>)> {
    let names: HashSet<_> = members.iter().map(|member| &*member.queue.name).collect();
    let mut alternatives = BTreeMap::<_, Vec<_>>::new();
    for Subject { queue, role, .. } in members {
        let alternative = match role {
            // Unless one of them is to be left as it is, this covers the waits that are yet to come.
            Role::Delay { owner }
                if directory.delay_queues(owner).all(|delay| names.contains(&*delay.name)) =>
            {
                delay_pattern(owner)
            }
            _ => literal(&queue.name),
        };
        alternatives.entry(alternative).or_default().push(&*queue.name);
    }
    let mut patterns: Vec<(Vec<&str>, Vec<&str>)> = Vec::new();
    for (alternative, queues) in &alternatives {
        match patterns.last_mut() {
            Some((parts, covered))
                if any_of(&[&parts.join("|"), alternative]).len() <= pattern::LONGEST =>
            {
                parts.push(alternative);
                covered.extend(queues);
            }
            _ => patterns.push((vec![alternative], queues.clone())),
        }
    }
    patterns.into_iter().map(|(parts, queues)| (any_of(&parts), queues)).collect()
}

/// A policy that is for just these queues is replaced. No other one is.
fn policy_name(
    base: Option<&Policy>,
    kind: QueueType,
    pattern: &str,
    queue: &str,
    taken: &mut HashSet<String>,
) -> String {
    if let Some(base) = base
        && base.pattern.replace(r"\.", "[.]") == pattern
        && base.apply_to == kind.apply_to()
    {
        return base.name.clone();
    }
    let plain = |it: char| if it.is_ascii_alphanumeric() || it == '.' { it } else { '-' };
    let stem: String = queue.chars().take(NAME_LENGTH).map(plain).collect();
    let numbered = (2..).map(|number| format!("keep-{stem}-{number}"));
    let mut names = [format!("keep-{stem}")].into_iter().chain(numbered);
    names.find(|name| taken.insert(name.clone())).expect("the numbers do not end")
}
