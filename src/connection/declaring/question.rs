//! One call about a queue, made so that its refusal harms nothing else.

use crate::{
    Error, ErrorKind,
    connection::Link,
    topology::{Properties, Refusal},
};

#[derive(Clone, Copy)]
pub(super) enum Question<'a> {
    Exists,
    Declare(&'a Properties),
    Type,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expect {
    Consent,
    Refusal,
}

impl Link {
    /// A refusal that is [unworded](Refusal::Unworded) ends the connection, so a call that risks
    /// one gets a connection of its own. So does a call that has met one, which may have been meant
    /// for another call.
    pub(super) async fn ask(
        &self,
        queue: &str,
        question: Question<'_>,
        expect: Expect,
    ) -> Result<(), Error> {
        // A link that is closed must open no spare one.
        self.connection().await?;
        if queue.is_ascii() || expect == Expect::Consent {
            match self.ask_on_new_channel(queue, question).await {
                Err(error)
                    if Refusal::parse(&error.to_string(), queue) == Some(Refusal::Unworded) => {}
                answer => return answer,
            }
        }
        let spare = Link::new(&self.connector, "declare");
        let answer = spare.ask_on_new_channel(queue, question).await;
        spare.close().await;
        answer
    }

    /// Fails in place of a question about `queue` that could end the connection if it is refused.
    pub(crate) async fn guard_question(&self, queue: &str) -> Result<(), Error> {
        if queue.is_ascii() {
            return Ok(());
        }
        self.ask(queue, Question::Exists, Expect::Refusal).await.map_err(|error| {
            let unworded = Refusal::parse(&error.to_string(), queue) == Some(Refusal::Unworded);
            if unworded { error.with_kind(ErrorKind::NotFound) } else { error }
        })
    }

    async fn ask_on_new_channel(&self, queue: &str, question: Question<'_>) -> Result<(), Error> {
        self.with_channel(async |channel| match question {
            Question::Exists => channel.inspect_queue(queue).await.map(drop),
            Question::Declare(properties) => channel.declare_queue(queue, properties).await,
            Question::Type => channel.ask_queue_type(queue).await,
        })
        .await
    }
}
