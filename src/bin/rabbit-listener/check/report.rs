//! Prints what a check has found.

use std::{
    collections::HashMap,
    io::{self, Write},
};

use serde_json::{Value, json};

use super::{
    audit::Outcome,
    finding::{Finding, name},
    snapshot::Snapshot,
};
use crate::output::{counted, inert, inert_json};

pub(super) fn print(
    out: &mut impl Write,
    snapshot: &Snapshot,
    outcome: &Outcome,
    json: bool,
) -> io::Result<()> {
    if json {
        return writeln!(out, "{}", inert_json(&object(snapshot, outcome)));
    }
    let mut line = |text: String| writeln!(out, "{}", inert(&text));
    for findings in by_commands(&outcome.findings) {
        for Finding { queue, risk, harm, cause, cure, .. } in &findings {
            line(format!("{queue:?} can {} messages: {}", name(*harm), name(*risk)))?;
            line(format!("  Cause: {cause}"))?;
            line(format!("  Cure: {cure}"))?;
        }
        findings[0].commands.iter().try_for_each(|command| line(format!("    {command}")))?;
        line(String::new())?;
    }
    outcome.unchecked.iter().try_for_each(|what| line(format!("Could not check {what}.")))?;
    let risks = match (outcome.findings.len(), outcome.unchecked.len()) {
        (0, 0) => "no risk".to_owned(),
        (0, _) => "incomplete".to_owned(),
        (count, _) => counted(count as u64, "risk"),
    };
    let (queues, Snapshot { vhost, version, .. }) = (counted(outcome.queues, "queue"), snapshot);
    line(format!("Checked {queues} in virtual host {vhost:?} on RabbitMQ {version}: {risks}."))
}

/// Findings that have the same commands come together, so that those are printed once.
fn by_commands(findings: &[Finding]) -> Vec<Vec<&Finding>> {
    let (mut groups, mut places) = (Vec::<Vec<_>>::new(), HashMap::new());
    for finding in findings {
        let mut place = groups.len();
        if !finding.commands.is_empty() {
            place = *places.entry(&finding.commands).or_insert(place);
        }
        match groups.get_mut(place) {
            Some(group) => group.push(finding),
            None => groups.push(vec![finding]),
        }
    }
    groups
}

fn object(snapshot: &Snapshot, outcome: &Outcome) -> Value {
    let risk = |Finding { queue, risk, harm, cause, cure, commands }: &Finding| {
        json!({
            "queue": queue, "risk": name(*risk), "harm": name(*harm),
            "cause": cause, "cure": cure, "commands": commands,
        })
    };
    json!({
        "vhost": snapshot.vhost,
        "version": snapshot.version.to_string(),
        "queues": outcome.queues,
        "risks": outcome.findings.iter().map(risk).collect::<Vec<_>>(),
        "unchecked": outcome.unchecked,
    })
}
