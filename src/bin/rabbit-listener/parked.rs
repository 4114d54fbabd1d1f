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
use rabbit_listener::{Broker, parked::Parked};
use serde_json::json;
use tokio::sync::oneshot;

use crate::{
    Stop,
    args::{Action, Selection},
    output, say,
};

/// A long listing is printed as several tables, so that it is never all in memory.
const TABLE_ROWS: usize = 1000;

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
            Action::Replay { selection, dry_run: true } => (selection, "Would replay"),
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
    let asks = matches!(action, Action::Purge { dry_run: false, yes: false, .. });
    if asks && !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return Err(Stop::Usage("there is no terminal to confirm the purge on; pass --yes".into()));
    }
    Ok(())
}

pub(crate) async fn run(broker: &Broker, action: &Action, tally: &Tally) -> Result<(), Stop> {
    let (Action::List(selection)
    | Action::Replay { selection, .. }
    | Action::Purge { selection, .. }) = action;
    let mut parked = selection.on(broker);
    if is_listing(action) {
        // A pager or `head` may be writing to the same terminal.
        if !io::stdout().is_terminal() {
            tally.bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        return list(&tally.watch(parked), selection.json, tally).await;
    }
    if let Action::Purge { yes, .. } = action {
        if !yes {
            // What is parked while the question waits was not agreed to.
            let agreed = confirm(parked.clone(), &selection.queue, &tally.bar).await?;
            parked = parked.at_most(agreed);
        }
        tally.watch(parked).purge().await?;
    } else {
        tally.watch(parked).replay().await?;
    }
    Ok(())
}

async fn list(parked: &Parked, json: bool, tally: &Tally) -> Result<(), Stop> {
    let (mut listing, mut rows) = (parked.list(), Vec::new());
    loop {
        let next = listing.try_next().await;
        match &next {
            Ok(Some(message)) if json => tally.print(&output::json_line(message))?,
            Ok(Some(message)) => rows.push(output::row(message)),
            _ => {}
        }
        let ended = !matches!(next, Ok(Some(_)));
        if rows.len() == TABLE_ROWS || (ended && !rows.is_empty()) {
            tally.print(&output::table(rows.drain(..)))?;
        }
        if next?.is_none() {
            return Ok(());
        }
    }
}

/// Counts the selection, and returns that number if the user agrees to delete it.
async fn confirm(parked: Parked, queue: &str, bar: &ProgressBar) -> Result<u64, Stop> {
    let counting = Tally { bar: bar.clone(), matched: Arc::default() };
    let count = counting.watch(parked).list().try_fold(0, async |count, _| Ok(count + 1)).await?;
    bar.finish_and_clear();
    if count == 0 {
        return Ok(0);
    }
    write!(io::stderr(), "Delete {} of {queue:?} for good? [y/N] ", messages(count))?;
    // The runtime would wait for a blocking task, and so Ctrl-C for a line of input.
    let (sender, answer) = oneshot::channel();
    std::thread::spawn(move || sender.send(io::stdin().lines().next().and_then(Result::ok)));
    match answer.await.ok().flatten().unwrap_or_default().trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(count),
        _ => Err(Stop::Failed("not confirmed, so nothing was deleted".into())),
    }
}

fn messages(count: u64) -> String {
    format!("{count} parked message{}", if count == 1 { "" } else { "s" })
}
