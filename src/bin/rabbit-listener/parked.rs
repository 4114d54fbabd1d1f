//! `rabbit-listener parked`.

use std::{
    io::{self, IsTerminal, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::TryStreamExt;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use rabbit_listener::{Broker, Bytes, parked::Parked};
use serde_json::json;

use crate::{
    Stop,
    args::{Action, Selection},
    confirm, correct, output, say,
};

/// How far the command has come. It outlives a scan that fails or is interrupted.
#[derive(Clone)]
pub(crate) struct Tally {
    bar: ProgressBar,
    matched: Arc<AtomicU64>,
}

impl Default for Tally {
    fn default() -> Self {
        let style =
            ProgressStyle::with_template("{bar:30} {human_pos}/{human_len} read, {eta} left")
                .expect("the template is valid");
        Self { bar: ProgressBar::new(0).with_style(style), matched: Arc::default() }
    }
}

impl Tally {
    fn watch(&self, parked: Parked) -> Parked {
        let Self { bar, matched } = self.clone();
        bar.reset();
        parked.on_progress(move |progress| {
            matched.store(progress.matched, Relaxed);
            bar.set_length(progress.total);
            bar.set_position(progress.scanned);
        })
    }

    /// Says what was done, also if the command stopped half way through its changes.
    pub(crate) fn finish(self, action: &Action, outcome: Result<(), Stop>) -> Result<(), Stop> {
        self.bar.finish_and_clear();
        let count = self.matched.load(Relaxed);
        let (Selection { queue, json, .. }, verb) = match action {
            Action::List(selection) => (selection, "Found"),
            Action::Replay { selection, dry_run: true, .. } => (selection, "Would replay"),
            Action::Purge { selection, dry_run: true, .. } => (selection, "Would delete"),
            Action::Replay { selection, .. } => (selection, "Replayed"),
            Action::Purge { selection, .. } => (selection, "Deleted"),
        };
        let sentence = format!("{verb} {} of {queue:?}.", messages(count));
        if is_listing(action) {
            return outcome.inspect(|()| say(&sentence));
        }
        if outcome.is_err() && count == 0 {
            return outcome;
        }
        let summary = if *json {
            json!({ "queue": queue, verb.to_lowercase(): count }).to_string()
        } else {
            sentence
        };
        outcome.and(writeln!(io::stdout(), "{summary}").map_err(Stop::from))
    }

    fn print(&self, text: &str) -> io::Result<()> {
        self.bar.suspend(|| writeln!(io::stdout(), "{text}"))
    }
}

fn is_listing(action: &Action) -> bool {
    matches!(
        action,
        Action::List(_)
            | Action::Replay { dry_run: true, .. }
            | Action::Purge { dry_run: true, .. }
    )
}

/// Refuses what needs an answer that nobody can give.
pub(crate) fn check(action: &Action) -> Result<(), Stop> {
    match action {
        Action::Purge { dry_run: false, yes: false, .. } => confirm::needs_terminal("purge"),
        _ => Ok(()),
    }
}

pub(crate) async fn run(
    broker: &Broker,
    action: &Action,
    body: Option<Bytes>,
    tally: &Tally,
) -> Result<(), Stop> {
    let (Action::List(selection)
    | Action::Replay { selection, .. }
    | Action::Purge { selection, .. }) = action;
    let mut parked = selection.on(broker);
    // A pager or `head` may be writing to the same terminal.
    if is_listing(action) && !io::stdout().is_terminal() {
        tally.bar.set_draw_target(ProgressDrawTarget::hidden());
    }
    if let Some(body) = body {
        let seen = correct::sole(&parked).await?;
        let corrected = correct::replacing(tally.watch(parked), seen, body);
        if is_listing(action) {
            return correct::preview(&corrected, selection.json, |text| tally.print(text)).await;
        }
        corrected.replay().await?;
        return Ok(());
    }
    if is_listing(action) {
        let parked = tally.watch(parked);
        return output::list(parked.list(), selection.json, |text| tally.print(text)).await;
    }
    if let Action::Purge { yes, .. } = action {
        if !yes {
            // What is parked while the question waits was not agreed to.
            let agreed = agreed_count(parked.clone(), &selection.queue, &tally.bar).await?;
            parked = parked.at_most(agreed);
        }
        tally.watch(parked).purge().await?;
    } else {
        tally.watch(parked).replay().await?;
    }
    Ok(())
}

/// Counts the selection, and returns that number if the user agrees to delete it.
async fn agreed_count(parked: Parked, queue: &str, bar: &ProgressBar) -> Result<u64, Stop> {
    let counting = Tally { bar: bar.clone(), matched: Arc::default() };
    let count = counting.watch(parked).list().try_fold(0, async |count, _| Ok(count + 1)).await?;
    bar.finish_and_clear();
    if count == 0 {
        return Ok(0);
    }
    confirm::deletion(&format!("{} of {queue:?}", messages(count))).await.map(|()| count)
}

fn messages(count: u64) -> String {
    output::counted(count, "parked message")
}
