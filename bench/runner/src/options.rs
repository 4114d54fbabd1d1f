//! The command line, and the scenarios that it selects.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::catalog;
use crate::peer::{Peer, Program};
use crate::scenario::{Entry, Scenario};

/// Runs the contestants interleaved, and prints medians, spreads and ratios.
#[derive(Debug, Parser)]
#[command(name = "bench/run", bin_name = "bench/run")]
pub struct Options {
    /// Scenarios, or the groups `comparisons`, `wide` and `outbox`
    #[arg(default_value = "comparisons")]
    scenarios: Vec<String>,
    /// How often each contestant runs
    #[arg(long, default_value_t = 5, default_value_if("quick", "true", "1"), value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,
    /// Only these peers (`spring`) or variants (`spring/direct`)
    #[arg(long, value_delimiter = ',')]
    peers: Vec<String>,
    /// Another build of `ours`, such as a release's, to run beside each of its variants
    #[arg(long)]
    baseline: Option<PathBuf>,
    /// Multiplies the number of messages
    #[arg(long, default_value_t = 1.0, default_value_if("quick", "true", "0.1"))]
    scale: f64,
    /// Only checks that everything runs: one round, a tenth of the messages and no warm-up
    #[arg(long)]
    pub quick: bool,
    /// Lists the selected scenarios and their contestants
    #[arg(long)]
    pub list: bool,
    /// The folder for results.json, results.md and chart.svg [default: bench/target/results]
    #[arg(long)]
    pub out: Option<PathBuf>,
}

impl Options {
    pub fn select(&self) -> Result<Vec<Scenario>> {
        let groups = [
            ("comparisons", catalog::comparisons()),
            ("wide", catalog::wide()),
            ("outbox", catalog::outbox()),
        ];
        let mut selected = Vec::new();
        for name in &self.scenarios {
            let before = selected.len();
            for (group, scenarios) in &groups {
                selected.extend(
                    scenarios.iter().filter(|it| name == group || name == it.name).cloned(),
                );
            }
            ensure!(
                selected.len() > before,
                "no scenario {name}; `--list comparisons wide outbox` shows them"
            );
        }
        for name in &self.peers {
            let mut entries = selected.iter().flat_map(|scenario| &scenario.entries);
            ensure!(
                entries.any(|entry| entry.is_named(name)),
                "{name} is in none of these scenarios"
            );
        }
        for Scenario { entries, job, .. } in &mut selected {
            entries.retain(|entry| {
                self.peers.is_empty() || self.peers.iter().any(|name| entry.is_named(name))
            });
            if let Some(path) = &self.baseline {
                let peer = Peer {
                    name: "baseline",
                    program: Program::Built(Box::leak(path.as_path().into())),
                };
                let ours = entries.iter().filter(|entry| entry.peer.name == "ours");
                entries.extend(ours.map(|entry| Entry { peer, ..*entry }).collect::<Vec<_>>());
            }
            entries.iter_mut().for_each(|entry| entry.scale(self.scale, job.work));
        }
        Ok(selected)
    }
}
