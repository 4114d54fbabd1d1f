//! Finds out what the user may do, without doing it.

use super::question::{Expect, Question};
use crate::{
    Error, ErrorKind,
    connection::Link,
    topology::{Binding, Guess, Queue},
};

impl Link {
    /// Fails with the broker's refusal if `queue` is missing and the user may not declare it.
    pub(crate) async fn may_have(&self, queue: &Queue) -> Result<(), Error> {
        let (name, probe) = (queue.name(), Guess::new(queue, None).probe());
        match self.ask(name, Question::Declare(&probe), Expect::Refusal).await {
            Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => {
                let found = self.ask(name, Question::Exists, Expect::Refusal).await;
                let missing = found.is_err_and(|error| error.kind() == ErrorKind::NotFound);
                if missing { Err(refusal) } else { Ok(()) }
            }
            _ => Ok(()),
        }
    }

    /// Whether the user may write to what is named `target`, given that it may read `source`. It
    /// removes a binding that nobody has. Most brokers go by names alone, whatever they name.
    pub(crate) async fn may_write(&self, target: &str, source: &str) -> bool {
        let binding = Binding::queue(target, source).key(crate::message::unique_id());
        let removed = self.with_channel(async |channel| channel.bind(&binding, false).await).await;
        !removed.is_err_and(|error| error.kind() == ErrorKind::AccessRefused)
    }
}
