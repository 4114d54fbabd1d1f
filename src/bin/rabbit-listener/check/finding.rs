//! What a check can find. The names are those of `--allow` and `--json`.

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Risk {
    DeliveryLimit,
    NoDeliveryLimit,
    DeadLetterRoute,
    MessageTtl,
    Expires,
    MaxLength,
    Overflow,
    Transient,
    DisconnectedTimeout,
    DelayedRetry,
    QueueLimit,
    Permissions,
}

/// What happens to the messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Harm {
    Lose,
    Reorder,
    Stall,
    /// A delayed retry comes too soon.
    Hurry,
}

pub(super) fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no variant is skipped").get_name().to_owned()
}

#[derive(Clone, Debug)]
pub(super) struct Finding {
    pub(super) queue: String,
    pub(super) risk: Risk,
    pub(super) harm: Harm,
    pub(super) cause: String,
    /// What the commands do or, if there are none, what else can be done.
    pub(super) cure: String,
    /// For a POSIX shell. Findings can share a command, and running it twice does no harm.
    pub(super) commands: Vec<String>,
}

impl Finding {
    pub(super) fn new(queue: &str, risk: Risk, harm: Harm, cause: String, cure: String) -> Self {
        Self { queue: queue.to_owned(), risk, harm, cause, cure, commands: Vec::new() }
    }
}
