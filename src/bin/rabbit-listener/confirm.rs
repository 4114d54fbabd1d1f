//! Asks before anything is deleted.

use std::io::{self, IsTerminal, Write};

use tokio::sync::oneshot;

use crate::Stop;

/// Refuses an `action` that needs an answer which nobody can give.
pub(crate) fn needs_terminal(action: &str) -> Result<(), Stop> {
    if io::stdin().is_terminal() && io::stderr().is_terminal() {
        return Ok(());
    }
    Err(Stop::Usage(format!("there is no terminal to confirm the {action} on; pass --yes")))
}

/// Fails unless the user agrees to delete `what`.
pub(crate) async fn deletion(what: &str) -> Result<(), Stop> {
    write!(io::stderr(), "Delete {what} for good? [y/N] ")?;
    // The runtime would wait for a blocking task, and so Ctrl-C for a line of input.
    let (sender, answer) = oneshot::channel();
    std::thread::spawn(move || sender.send(io::stdin().lines().next().and_then(Result::ok)));
    match answer.await.ok().flatten().unwrap_or_default().trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Stop::Failed("not confirmed, so nothing was deleted".into())),
    }
}
