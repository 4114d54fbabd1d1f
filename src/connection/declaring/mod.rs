//! Declaring topology, and finding out what a queue is. Each refusal is an error in the broker's
//! log, so there are few.

mod partitions;
mod permissions;
mod question;
#[cfg(test)]
mod tests;

use futures::FutureExt;

use self::question::{Expect, Question};
use super::Link;
use crate::{
    Error, ErrorKind,
    amqp::Channel,
    topology::{Binding, Declaration, Guess, Queue, QueueFacts, Refusal, STREAM_OFFSET},
};

/// More than a queue has arguments. Only one that is replaced again and again could use them up.
const MOST_ATTEMPTS: usize = 32;

impl Link {
    pub(crate) async fn declare(&self, declaration: &Declaration) -> Result<(), Error> {
        match declaration {
            Declaration::Exchange(exchange) => {
                self.with_channel(async |channel| channel.declare_exchange(exchange).await).await
            }
            Declaration::Queue(queue) => self.declare_bound(queue, None).await.map(drop),
            Declaration::Binding(binding) => self.bind(std::slice::from_ref(binding)).await,
            Declaration::Partitions(partitions) => {
                self.declare_partitions(partitions).boxed().await
            }
        }
    }

    /// Makes a queue ready to be consumed: declares it unless it is a bare name, and binds it.
    /// `known` is what an earlier call returned, and saves the refusals that it took.
    pub(crate) async fn establish(
        &self,
        queue: &Queue,
        known: Option<QueueFacts>,
    ) -> Result<QueueFacts, Error> {
        if let Some(facts) = self.declare_bound(queue, known).await? {
            return Ok(facts);
        }
        let name = queue.name();
        let facts = async {
            self.expect_queue(name).await?;
            match known {
                Some(known) => Ok(known),
                None => self.discover(&Queue::quorum(name).plain()).await,
            }
        };
        facts.await.map_err(|error| error.context(format_args!("cannot consume queue {name:?}")))
    }

    /// The facts of a queue, which is neither created nor changed. They cost no refusal if it was
    /// declared as `likely`. A stream is an error.
    pub(crate) async fn discover(&self, likely: &Queue) -> Result<QueueFacts, Error> {
        let (name, mut guess) = (likely.name(), Guess::new(likely, None));
        for _ in 0..MOST_ATTEMPTS {
            let probe = guess.probe();
            let Err(error) = self.ask(name, Question::Declare(&probe), Expect::Refusal).await
            else {
                return Ok(guess.facts());
            };
            let corrected = match Refusal::parse(&error.to_string(), name) {
                Some(Refusal::Inequivalent { argument, current }) => {
                    guess.correct(&argument, current) && guess.is_classic_or_quorum()
                }
                // If it is missing, the broker will now say so in its own words.
                Some(Refusal::Invalid { .. } | Refusal::Unworded) => false,
                None if matches!(error.kind(), ErrorKind::AccessRefused | ErrorKind::InUse) => {
                    false
                }
                None => return Err(error),
            };
            if !corrected {
                break;
            }
        }
        self.discover_type(name).await
    }

    /// Needs only the permission to read.
    async fn discover_type(&self, name: &str) -> Result<QueueFacts, Error> {
        let quorum = match self.ask(name, Question::Type, Expect::Refusal).await {
            Ok(()) => None,
            Err(error) => match Refusal::parse(&error.to_string(), name) {
                Some(Refusal::Invalid { argument, quorum }) if argument == STREAM_OFFSET => quorum,
                Some(Refusal::Unworded) => None,
                _ => return Err(error),
            },
        };
        Ok(QueueFacts::assumed(quorum.unwrap_or(true)))
    }

    async fn expect_queue(&self, name: &str) -> Result<(), Error> {
        match self.ask(name, Question::Exists, Expect::Consent).await {
            // Some brokers let a user consume a queue that the same user may not inspect.
            Err(error) if error.kind() != ErrorKind::AccessRefused => Err(error),
            _ => Ok(()),
        }
    }

    /// Declares a queue's bindings and, if it is ours to declare, the queue, which gives its facts.
    async fn declare_bound(
        &self,
        queue: &Queue,
        known: Option<QueueFacts>,
    ) -> Result<Option<QueueFacts>, Error> {
        queue.check()?;
        let mut facts = None;
        if queue.is_declared() {
            facts = Some(self.declare_queue(queue, known).await.map_err(|error| {
                error.context(format_args!("cannot declare queue {:?}", queue.name()))
            })?);
        }
        self.bind(&queue.bindings).await?;
        Ok(facts)
    }

    /// The broker reports one difference at a time. So a tolerated one is echoed, to see the next.
    async fn declare_queue(
        &self,
        queue: &Queue,
        known: Option<QueueFacts>,
    ) -> Result<QueueFacts, Error> {
        let (name, mut guess) = (queue.name(), Guess::new(queue, known));
        if queue.is_temporary() {
            // It would end with a spare connection, and no one else can have declared it.
            let properties = guess.declaration();
            let declare = async |channel: &Channel| channel.declare_queue(name, &properties).await;
            return match self.with_channel(declare).await {
                Err(error) if error.to_string().contains("access to queue '") => {
                    Err(error
                        .context("choose how its name starts with Queue::temporary_with_prefix"))
                }
                declared => declared.map(|()| guess.facts()),
            };
        }
        let may_differ = known.is_none() && queue.has_additions();
        let mut expect = if may_differ { Expect::Refusal } else { Expect::Consent };
        for _ in 0..MOST_ATTEMPTS {
            let properties = guess.declaration();
            let Err(error) = self.ask(name, Question::Declare(&properties), expect).await else {
                return Ok(guess.facts());
            };
            expect = Expect::Refusal;
            match Refusal::parse(&error.to_string(), name) {
                Some(Refusal::Inequivalent { argument, current }) if guess.tolerates(&argument) => {
                    if !guess.correct(&argument, current) {
                        // The value cannot be read, and so nothing behind it can be compared.
                        return Ok(guess.facts());
                    }
                }
                Some(Refusal::Invalid { argument, .. }) if guess.shows_missing(&argument) => {
                    guess = Guess::new(queue, None);
                }
                Some(Refusal::Unworded) => {
                    if !guess.correct_blindly() {
                        return Err(error.context("it may exist with other arguments"));
                    }
                }
                _ => return Err(error),
            }
        }
        Err(Error::new(ErrorKind::Mismatch, "someone else keeps replacing it"))
    }

    async fn bind(&self, bindings: &[Binding]) -> Result<(), Error> {
        for binding in bindings {
            self.with_channel(async |channel| channel.bind(binding, true).await).await?;
        }
        Ok(())
    }
}
