//! Builds the contestants, runs them against private servers, and writes up the results.

mod arrivals;
mod broker;
mod catalog;
mod chart;
mod distance;
mod markdown;
mod options;
mod outbox;
mod peer;
mod process;
mod results;
mod rounds;
mod scenario;
mod store;
mod trial;

use std::fs;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use options::Options;
use results::Outcome;
use scenario::{Entry, Scenario};

fn main() -> Result<()> {
    let options = Options::parse();
    let mut scenarios = options.select()?;
    if options.list {
        for scenario in &scenarios {
            let contestants: Vec<_> = scenario.entries.iter().map(Entry::name).collect();
            println!("{:20}{}", scenario.name, contestants.join(" "));
        }
        return Ok(());
    }
    scenarios.retain(|scenario| !scenario.entries.is_empty());
    ensure!(!scenarios.is_empty(), "these scenarios have no contestant");
    build(&scenarios)?;
    measure(&scenarios, &options)
}

fn build(scenarios: &[Scenario]) -> Result<()> {
    let mut built = Vec::new();
    for Entry { peer, .. } in scenarios.iter().flat_map(|scenario| &scenario.entries) {
        if !built.contains(peer) {
            peer.program
                .build()
                .with_context(|| format!("cannot build {}; --peers can leave it out", peer.name))?;
            built.push(*peer);
        }
    }
    Ok(())
}

/// One thread, which also serves as the scripted peer, leaves the other cores to the contestant.
#[tokio::main(flavor = "current_thread")]
async fn measure(scenarios: &[Scenario], options: &Options) -> Result<()> {
    println!("{}", markdown::LEGEND);
    let mut outcomes = Vec::new();
    for scenario in scenarios {
        let outcome = rounds::play(scenario, options.rounds.into(), !options.quick).await;
        println!("{}", markdown::table(&outcome));
        outcomes.push(outcome);
    }
    save(&outcomes, options)?;
    let rows = outcomes.iter().flat_map(|outcome| &outcome.rows);
    let failed = rows.filter(|row| row.failure.is_some()).count();
    ensure!(failed == 0, "{failed} of the contestants failed");
    Ok(())
}

fn save(outcomes: &[Outcome], options: &Options) -> Result<()> {
    let folder = options.out.clone().unwrap_or_else(|| peer::target().join("results"));
    fs::create_dir_all(&folder)?;
    let json = serde_json::json!({
        "cores": std::thread::available_parallelism()?,
        "rounds": options.rounds,
        "quick": options.quick,
        "scenarios": outcomes,
    });
    fs::write(folder.join("results.json"), format!("{json:#}\n"))?;
    let tables: Vec<_> = outcomes.iter().map(markdown::table).collect();
    fs::write(folder.join("results.md"), format!("{}\n{}", markdown::LEGEND, tables.join("\n")))?;
    svg::save(folder.join("chart.svg"), &chart::draw(outcomes))?;
    eprintln!("results.json, results.md and chart.svg are in {}", folder.display());
    Ok(())
}
