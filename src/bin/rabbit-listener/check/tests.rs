//! Any virtual host, cured by its printed commands, checks clean and is otherwise as it was.

use std::{collections::BTreeSet, process::Command, time::Duration};

use proptest::{
    collection::vec,
    prelude::*,
    sample::{select, subsequence},
    test_runner::{Config, RngSeed},
};
use rabbit_listener::cli_support as library;
use serde_json::{Value, from_value, json};

use super::{
    audit::{Request, audit},
    finding::Risk,
    pattern::{self, Pattern, any_of, literal},
    policy::Policies,
    shell,
    snapshot::{Access, Policy, Queue, QueueType, Snapshot, Table, Version},
};
use crate::output::is_plain;

const NAMES: [&str; 5] = ["a", "a.dlq", "a.delay.5s", "a'b (c)", "b"];

fn settings(prefix: &'static str, operator: bool) -> impl Strategy<Value = Table> {
    let mut all = vec![
        ("delivery-limit", json!(3)),
        ("delivery-limit", json!(-1)),
        ("message-ttl", json!(10)),
        ("expires", json!(10)),
        ("max-length", json!(1)),
        ("max-length-bytes", json!(1)),
        ("overflow", json!("drop-head")),
        ("overflow", json!("reject-publish")),
        ("delayed-retry-type", json!("all")),
        ("delayed-retry-min", json!(5)),
        ("queue-version", json!(2)),
    ];
    if !operator {
        all.extend(["", "nowhere", "amq.direct"].map(|it| ("dead-letter-exchange", json!(it))));
        all.push(("federation-upstream", json!("far")));
    }
    let prefixed = move |(key, value)| (format!("{prefix}{key}"), value);
    subsequence(all, 0..5).prop_map(move |chosen| chosen.into_iter().map(prefixed).collect())
}

fn policies(operator: bool) -> impl Strategy<Value = Vec<Policy>> {
    let patterns = select(&[".*", "^a", "^a$", "dlq$", "^(?!a$)", r"\.delay\."][..]);
    let kinds = select(&["all", "queues", "quorum_queues", "classic_queues"][..]);
    let policy = |(index, (pattern, apply_to, definition)): (usize, (&str, &str, Table))| Policy {
        name: format!("keep-{}", NAMES[index]),
        pattern: pattern.into(),
        apply_to: apply_to.into(),
        priority: index as i64,
        definition,
    };
    let each = (patterns, kinds, settings("", operator).prop_filter("empty", |it| !it.is_empty()));
    vec(each, 0..3).prop_map(move |all| all.into_iter().enumerate().map(policy).collect())
}

fn queue(name: &str, quorum: bool, arguments: Table) -> Queue {
    let planned = Queue::planned(&library::delay_queue("a", Duration::from_secs(5)));
    if name == planned.name {
        return planned;
    }
    let kind = if quorum { QueueType::Quorum } else { QueueType::Classic };
    Queue { name: name.into(), kind, arguments, ..planned }
}

fn host(version: Version, queues: Vec<Queue>) -> Snapshot {
    let exchange = |name| json!({ "name": name, "type": "direct", "arguments": {} });
    let [configure, write, read] = [".*"; 3].map(String::from);
    Snapshot {
        vhost: "/".into(),
        version,
        queues,
        exchanges: from_value(json!([exchange(""), exchange("amq.direct")])).unwrap(),
        bindings: Vec::new(),
        policies: Vec::new(),
        operator_policies: Vec::new(),
        limits: Table::new(),
        access: Ok(Access { user: "app".into(), configure, write, read }),
    }
}

prop_compose! {
    fn hosts()(
        version in select(&[Version(3, 13), Version(4, 2), Version(4, 3)][..]),
        shapes in vec((any::<bool>(), any::<bool>(), settings("x-", false)), NAMES.len()),
        (policies, operator_policies) in (policies(false), policies(true)),
        rights in vec(select(&["", ".*", "^a$", "(?i)^A"][..]), 3),
    ) -> Snapshot {
        let queues = NAMES.iter().zip(shapes).filter(|(name, (exists, ..))| *exists || **name == "a");
        let queues = queues.map(|(name, (_, quorum, arguments))| queue(name, quorum, arguments));
        let [configure, write, read] = [0, 1, 2].map(|index| rights[index].to_owned());
        let access = Ok(Access { user: "app".into(), configure, write, read });
        Snapshot { policies, operator_policies, access, ..host(version, queues.collect()) }
    }
}

/// Does to the snapshot what the command does to a broker.
fn run(host: &mut Snapshot, command: &str) {
    let words = shlex::split(command).unwrap();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let value = |option: &str| option.split_once('=').unwrap().1.to_owned();
    match words[1..] {
        ["%s", definitions, ..] => {
            let mut definitions: Value = serde_json::from_str(definitions).unwrap();
            let mut take = |section| from_value::<Vec<Value>>(definitions[section].take());
            for mut queue in take("queues").unwrap_or_default() {
                queue["type"] = queue["arguments"]["x-queue-type"].clone();
                host.queues.retain(|it| it.name != queue["name"]);
                host.queues.push(from_value(queue).unwrap());
            }
            host.exchanges.extend(take("exchanges").into_iter().flatten().flat_map(from_value));
            host.bindings.extend(take("bindings").into_iter().flatten().flat_map(from_value));
        }
        ["set_permissions", _, user, configure, write, read] => {
            let [user, configure, write, read] = [user, configure, write, read].map(String::from);
            host.access = Ok(Access { user, configure, write, read });
        }
        [action, _, priority, apply_to, name, pattern, definition] => {
            let definition: Table = serde_json::from_str(definition).unwrap();
            assert!(!definition.is_empty() && pattern.len() <= pattern::LONGEST, "{command}");
            let operator = action == "set_operator_policy";
            let all = if operator { &mut host.operator_policies } else { &mut host.policies };
            all.retain(|policy| policy.name != name);
            let (priority, apply_to) = (value(priority).parse().unwrap(), value(apply_to));
            let (name, pattern) = (name.into(), pattern.into());
            all.push(Policy { name, pattern, apply_to, priority, definition });
        }
        _ => panic!("an unknown command: {command}"),
    }
}

fn definitions(host: &Snapshot, queue: &Queue) -> [Table; 2] {
    [&host.policies, &host.operator_policies].map(|policies| {
        let policy = Policies::new(policies, host.version).of_queue(&queue.name, queue.kind, None);
        policy.unwrap().map(|policy| policy.definition.clone()).unwrap_or_default()
    })
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(5672),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn the_cures_end_their_risks_in_any_order_and_touch_nothing_else(
        before in hosts(),
        (whole, backwards) in any::<(bool, bool)>(),
    ) {
        let request = Request { queue: (!whole).then(|| "a".into()), ..Request::default() };
        let mut findings = audit(&before, &request).unwrap().findings;
        if backwards {
            findings.reverse();
        }
        let mut after = before.clone();
        findings.iter().flat_map(|it| &it.commands).for_each(|command| run(&mut after, command));

        let left = audit(&after, &request).unwrap();
        prop_assert!(left.unchecked.is_empty(), "{:?}", left.unchecked);
        for finding in left.findings {
            let known = findings.iter().any(|it| {
                (&it.queue, it.risk) == (&finding.queue, finding.risk) && it.commands.is_empty()
            });
            prop_assert!(known && finding.commands.is_empty(), "{:?}", finding);
        }
        for queue in &before.queues {
            let (old, new) = (definitions(&before, queue), definitions(&after, queue));
            if !findings.iter().any(|it| it.queue == queue.name && it.risk != Risk::Permissions) {
                prop_assert_eq!(&old, &new, "{}", queue.name);
            }
            for key in ["queue-version", "federation-upstream"] {
                let of = |layers: &[Table; 2]| layers.clone().map(|it| it.get(key).cloned());
                prop_assert_eq!(of(&old), of(&new));
            }
        }
    }

    #[test]
    fn a_literal_is_inert_and_matches_only_its_text(name in "(\\PC|[\\\\.\u{1b}\u{202e}\t]){1,6}") {
        let text = any_of(&[&literal(&name)]);
        prop_assert!(text.chars().all(is_plain));
        let pattern = Pattern::new(&text);
        prop_assert_eq!(pattern.matches(&name), Some(true));
        for other in [format!("{name}x"), format!("x{name}"), name.replace('.', "x") + "y"] {
            prop_assert_eq!(pattern.matches(&other), Some(false));
        }
    }
}

#[test]
fn a_shell_gets_each_word_as_it_is() {
    let words =
        ["a b", "'\"", "$(x)`y`", "{a,b}", "!!", "~", "*", "\\n%s", "-\u{1b}[2J\n1%s", "é", ""];
    let command = shell::rabbitmqctl("x", &[], &words).unwrap();
    assert!(command.chars().all(is_plain), "{command}");
    let script = format!("rabbitmqctl() {{ printf '%s\\0' \"$@\"; }}; {command}");
    let output = Command::new("sh").args(["-c", &script]).output().unwrap();
    let output = String::from_utf8(output.stdout).unwrap();
    assert_eq!(
        output.split_terminator('\0').collect::<Vec<_>>(),
        [&["x", "--"][..], &words].concat()
    );
    assert_eq!(shell::rabbitmqctl("x", &[], &["a\n"]), None);
}

#[test]
fn thousands_of_queues_share_a_few_policies() {
    let queues = (0..2000).map(|number| queue(&format!("orders-{number}"), true, Table::new()));
    let mut host = host(Version(4, 2), queues.collect());
    let findings = audit(&host, &Request::default()).unwrap().findings;
    let commands: BTreeSet<_> = findings.iter().flat_map(|finding| &finding.commands).collect();

    assert!(findings.len() == 2000 && commands.len() < 30, "{} commands", commands.len());
    commands.into_iter().for_each(|command| run(&mut host, command));
    assert!(audit(&host, &Request::default()).unwrap().findings.is_empty());
}

#[test]
fn a_policy_that_may_or_may_not_apply_is_never_taken_for_clean() {
    for (other, why) in [("dlq$", "the same priority"), ("(*UTF8)dlq$", "only the broker")] {
        let mut host = host(Version(4, 2), vec![queue("a", false, Table::new())]);
        let policy = |pattern| {
            json!({
                "name": pattern, "pattern": pattern, "apply-to": "quorum_queues", "priority": 0,
                "definition": { "queue-version": 2 },
            })
        };
        host.policies = from_value(json!([policy("^a.dlq"), policy(other)])).unwrap();
        let unchecked = audit(&host, &Request::default()).unwrap().unchecked;
        assert!(
            unchecked.iter().any(|it| it.contains("a.dlq") && it.contains(why)),
            "{unchecked:?}"
        );
    }
}
