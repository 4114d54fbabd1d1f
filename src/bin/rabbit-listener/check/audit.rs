//! From a snapshot to the findings and their cures.

use super::{
    cure::{self, Plan},
    finding::{Finding, Harm, Risk},
    permissions,
    policy::Policies,
    routing::Routes,
    rules,
    setup::Setup,
    shell,
    snapshot::{Queue, Snapshot},
    subjects::{Directory, Role, Subjects},
};
use crate::output::{counted, inert_json};

const MAX_QUEUES: &str = "max-queues";

#[derive(Debug, Default)]
pub(super) struct Request {
    /// Without one, the whole virtual host.
    pub(super) queue: Option<String>,
    pub(super) park_in: Option<String>,
    pub(super) allowed: Vec<Risk>,
}

#[derive(Debug, Default)]
pub(super) struct Outcome {
    /// How many existing queues were examined.
    pub(super) queues: u64,
    pub(super) findings: Vec<Finding>,
    /// What could not be checked, and why.
    pub(super) unchecked: Vec<String>,
}

pub(super) fn audit(snapshot: &Snapshot, request: &Request) -> Result<Outcome, String> {
    let Snapshot { vhost, version, .. } = snapshot;
    let policies = Policies::new(&snapshot.policies, *version);
    let operator = Policies::new(&snapshot.operator_policies, *version);
    let (directory, routes) = (Directory::new(snapshot), Routes::new(snapshot, &policies));
    let resolver = Resolver { snapshot, policies: &policies, operator: &operator };
    let mut subjects = match &request.queue {
        Some(name) => directory
            .named(name, request.park_in.as_deref())
            .map_err(|why| format!("cannot check the virtual host {vhost:?}: {why}"))?,
        None => directory.all(),
    };
    add_dead_letter_queues(&mut subjects, &directory, &routes, &resolver);

    let wanted = |risk| !request.allowed.contains(&risk);
    let mut outcome = Outcome::default();
    // First, since another cure may declare a queue.
    outcome.findings.extend(queue_limit(snapshot, &subjects).filter(|_| wanted(Risk::QueueLimit)));

    let (mut plans, mut found) = (Vec::new(), Vec::new());
    for (name, subject) in &subjects {
        let setup = match resolver.setup(&subject.queue) {
            Ok(setup) => setup,
            Err(why) => {
                outcome.unchecked.push(format!("the queue {name:?}: {why}"));
                continue;
            }
        };
        outcome.queues += u64::from(!subject.planned);
        let mut plan = Plan::new(subject, setup.clone());
        for (mut finding, changes) in rules::examine(&setup, &subject.role, &routes) {
            if wanted(finding.risk) {
                if subject.planned {
                    finding.cause.insert_str(0, "A container makes it at first need. ");
                }
                found.push((finding, !changes.is_empty()));
                changes.into_iter().for_each(|change| plan.apply(change, vhost));
            }
        }
        plans.push(plan);
    }
    let commands = cure::commands(&plans, snapshot, &directory);
    for (mut finding, curable) in found {
        match commands.get(&*finding.queue).filter(|_| curable) {
            Some(Some(commands)) => finding.commands.clone_from(commands),
            Some(None) => {
                finding.cure += " No shell can be given these names; use the management UI."
            }
            None => {}
        }
        outcome.findings.push(finding);
    }

    if wanted(Risk::Permissions) {
        let access = snapshot.access.as_ref().map_err(String::clone);
        let all = request.queue.is_none();
        match access.and_then(|it| permissions::examine(it, vhost, &subjects, &directory, all)) {
            Ok(findings) => outcome.findings.extend(findings),
            Err(why) => {
                outcome.unchecked.push(format!("permissions: {why}, or pass --allow permissions"))
            }
        }
    }
    Ok(outcome)
}

struct Resolver<'a> {
    snapshot: &'a Snapshot,
    policies: &'a Policies<'a>,
    operator: &'a Policies<'a>,
}

impl<'a> Resolver<'a> {
    fn setup(&self, queue: &'a Queue) -> Result<Setup<'a>, String> {
        let Queue { name, kind, policy, operator_policy, .. } = queue;
        Ok(Setup {
            queue,
            version: self.snapshot.version,
            policy: self.policies.of_queue(name, *kind, policy.as_deref())?.into(),
            operator: self.operator.of_queue(name, *kind, operator_policy.as_deref())?.into(),
        })
    }
}

/// A dead letter is only as safe as the queues that it goes through.
fn add_dead_letter_queues(
    subjects: &mut Subjects,
    directory: &Directory<'_>,
    routes: &Routes<'_>,
    resolver: &Resolver<'_>,
) {
    let mut pending: Vec<_> = subjects.keys().cloned().collect();
    while let Some(name) = pending.pop() {
        let setup = resolver.setup(&subjects[&name].queue).ok();
        for target in setup.and_then(|it| routes.dead_letter_queues(&it)).unwrap_or_default() {
            if !subjects.contains_key(target)
                && let Some(subject) = directory.dead_letters(target)
            {
                subjects.insert(target.to_owned(), subject);
                pending.push(target.to_owned());
            }
        }
    }
}

fn queue_limit(snapshot: &Snapshot, subjects: &Subjects) -> Option<Finding> {
    let limit = snapshot.limits.get(MAX_QUEUES)?.as_u64()?;
    let missing: Vec<_> =
        subjects.values().filter(|it| it.planned && it.role == Role::Parking).collect();
    let (existing, first) = (snapshot.queues.len() as u64, &missing.first()?.queue.name);
    let needed = existing + missing.len() as u64;
    if needed <= limit {
        return None;
    }
    let cause = format!(
        "The virtual host has {MAX_QUEUES} {limit} and holds {existing}, with {} yet to be made. A \
         message that cannot be parked stalls its queue.",
        counted(missing.len() as u64, "parking queue")
    );
    let cure = "Raise the limit to at least this. Marks and delay queues count too.".to_owned();
    let mut limits = snapshot.limits.clone();
    limits.insert(MAX_QUEUES.to_owned(), needed.into());
    let (options, limits) = ([("vhost", &*snapshot.vhost)], inert_json(&limits.into()));
    let commands = Vec::from_iter(shell::rabbitmqctl("set_vhost_limits", &options, &[&limits]));
    Some(Finding { commands, ..Finding::new(first, Risk::QueueLimit, Harm::Stall, cause, cure) })
}
