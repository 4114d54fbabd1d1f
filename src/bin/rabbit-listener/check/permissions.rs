//! What the service's user must be allowed, to consume a queue and to deal with its failures.

use std::collections::BTreeSet;

use rabbit_listener::cli_support as library;

use super::{
    finding::{Finding, Harm, Risk},
    pattern::{self, Pattern, any_of, literal},
    shell,
    snapshot::Access,
    subjects::{Directory, Role, Subject, Subjects, delay_pattern},
};

/// In the order of `set_permissions`.
const RIGHTS: [&str; 3] = ["configure", "write", "read"];
const CONFIGURE: usize = 0;
const WRITE: usize = 1;
const READ: usize = 2;
/// The name by which permissions know the exchange that routes to any queue.
const DEFAULT_EXCHANGE: &str = "amq.default";

struct Need {
    rights: &'static [usize],
    /// The names to try. The first is shown.
    names: Vec<String>,
    /// What to grant, which matches them all.
    pattern: String,
    /// What follows without it.
    otherwise: &'static str,
}

/// With `readable_only`, a queue that the user may not read is taken for another service's.
pub(super) fn examine(
    access: &Access,
    vhost: &str,
    subjects: &Subjects,
    directory: &Directory<'_>,
    readable_only: bool,
) -> Result<Vec<Finding>, String> {
    let granted = [&*access.configure, &access.write, &access.read];
    let patterns = granted.map(|text| Pattern::new(if text.is_empty() { "^$" } else { text }));
    let may = |right: usize, name: &str| {
        let unreadable = || format!("only the broker can read the {} pattern", RIGHTS[right]);
        patterns[right].matches(name).ok_or_else(unreadable)
    };
    let (mut findings, mut grants) = (Vec::new(), <[BTreeSet<String>; 3]>::default());
    for subject in subjects.values() {
        let queue = &subject.queue.name;
        if readable_only && !may(READ, queue)? {
            continue;
        }
        for need in needs(subject, subjects, directory) {
            let mut missing = Vec::new();
            for &right in need.rights {
                let allowed: Result<Vec<_>, _> =
                    need.names.iter().map(|it| may(right, it)).collect();
                if let Some(index) = allowed?.iter().position(|allowed| !allowed) {
                    missing.push((RIGHTS[right], &need.names[index]));
                    grants[right].insert(need.pattern.clone());
                }
            }
            let Some((_, name)) = missing.first() else { continue };
            let rights: Vec<_> = missing.iter().map(|(right, _)| *right).collect();
            let (user, rights, otherwise) = (&access.user, rights.join(" or "), need.otherwise);
            let cause = format!("The user {user:?} may not {rights} {name:?}, so {otherwise}.");
            let cure = "Add what is missing to the user's permissions.".to_owned();
            findings.push(Finding::new(queue, Risk::Permissions, Harm::Stall, cause, cure));
        }
    }
    let [configure, write, read] =
        [CONFIGURE, WRITE, READ].map(|it| widen(granted[it], &grants[it]));
    let fits = [&configure, &write, &read].iter().all(|it| it.len() <= pattern::LONGEST);
    let arguments = [&*access.user, &configure, &write, &read];
    let command = shell::rabbitmqctl("set_permissions", &[("vhost", vhost)], &arguments);
    for finding in &mut findings {
        finding.commands.extend(command.clone().filter(|_| fits));
        if !fits {
            finding.cure += " A pattern with all the names would be too long, so grant a prefix.";
        }
    }
    Ok(findings)
}

fn widen(granted: &str, additions: &BTreeSet<String>) -> String {
    let additions: Vec<_> = additions.iter().map(String::as_str).collect();
    match granted {
        _ if additions.is_empty() => granted.to_owned(),
        "" | "^$" => any_of(&additions),
        // In front, where no flag of the old pattern reaches.
        _ => format!("{}|{granted}", any_of(&additions)),
    }
}

fn needs(subject: &Subject, subjects: &Subjects, directory: &Directory<'_>) -> Vec<Need> {
    let Role::Consumed { parking, group } = &subject.role else { return Vec::new() };
    let queue = &*subject.queue.name;
    // One pattern for a whole group keeps the command short.
    let like = |name: &str| match (group, name.strip_prefix(queue)) {
        (Some(group), Some(rest)) => literal(&queue[..=group.len()]) + "[0-9]+" + &literal(rest),
        _ => literal(name),
    };
    let one = |rights, name: &str, otherwise| Need {
        rights,
        names: vec![name.to_owned()],
        pattern: like(name),
        otherwise,
    };
    let marks = library::mark_queue(queue).name().to_owned();
    let fingerprint = "0123456789abcdef".repeat(2);
    let mut needs = vec![
        one(&[READ], queue, "it cannot consume"),
        one(&[WRITE], DEFAULT_EXCHANGE, "no failed message can be parked or delayed"),
        Need {
            rights: &[CONFIGURE, READ],
            pattern: like(&marks) + "([.].+)?",
            names: vec![
                marks.clone(),
                format!("{marks}.{fingerprint}"),
                format!("{marks}.{fingerprint}.alone"),
            ],
            otherwise: "a message that crashes the process cannot be told from its neighbours",
        },
    ];
    if subjects.get(parking).is_some_and(|parking| parking.planned) {
        needs.push(one(&[CONFIGURE], parking, "the parking queue cannot be made"));
    }
    // Without these rights, a wait that has no queue yet is spent in the worker.
    needs.push(Need {
        rights: &[CONFIGURE, READ],
        names: directory.delay_queues(queue).map(|delay| delay.name.clone()).collect(),
        pattern: delay_pattern(queue),
        otherwise: "a container with delayed retries cannot start",
    });
    needs.extend(group.as_deref().map(library::first_seat_name).map(|seat| Need {
        rights: &[CONFIGURE, READ],
        pattern: literal(seat.trim_end_matches('0')) + "[0-9]+",
        names: vec![seat],
        otherwise: "no replica can join the group",
    }));
    needs
}
