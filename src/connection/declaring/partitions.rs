//! Declaring a consumer group, and finding out how many partitions a destination has.

use futures::{StreamExt, TryStreamExt, stream};

use super::question::{Expect, Question};
use crate::{
    Error, ErrorKind,
    connection::Link,
    error::ensure,
    topology::{Current, Guess, Partitioned, Partitions, Refusal},
};

impl Link {
    pub(super) async fn declare_partitions(&self, partitions: &Partitions) -> Result<(), Error> {
        self.prepare_partitions(partitions).await?;
        let queues = partitions.queues.iter().map(|queue| async move {
            self.establish(queue, None).await?.check_partition(queue.name())
        });
        stream::iter(queues.collect::<Vec<_>>()).buffered(16).try_collect().await
    }

    /// All that comes before the group's own queues.
    pub(crate) async fn prepare_partitions(&self, partitions: &Partitions) -> Result<(), Error> {
        partitions.check()?;
        let (major, minor) =
            self.with_channel(async |channel| Ok(channel.broker_version())).await?;
        ensure!(
            major >= 4,
            InvalidSettings,
            "partitions need RabbitMQ 4.0 or later, since an older quorum queue with no delivery \
             limit reorders what a move returns; this is {major}.{minor}"
        );
        let Some(source) = &partitions.source else { return Ok(()) };
        let (exchange, queue) = (source.exchange(), source.count_queue());
        if let Err(error) = self.declare_bound(&queue, None).await {
            return Err(disagreement(source, &error).unwrap_or(error));
        }
        self.with_channel(async |channel| channel.declare_exchange(&exchange).await).await
    }

    /// The error to give, if the broker has another count and lets this user find that out.
    pub(crate) async fn compare_count(&self, source: &Partitioned) -> Option<Error> {
        let queue = source.count_queue();
        let probe = Guess::new(&queue, None).probe();
        let asked = self.ask(queue.name(), Question::Declare(&probe), Expect::Refusal).await;
        disagreement(source, &asked.err()?)
    }
}

fn disagreement(source: &Partitioned, refusal: &Error) -> Option<Error> {
    let (queue, exchange) = (source.count_queue(), source.exchange());
    match Refusal::parse(&refusal.to_string(), queue.name())? {
        Refusal::Inequivalent { argument, current: Current::Value(theirs) }
            if argument == "x-max-length" =>
        {
            let (name, theirs, ours) = (exchange.name(), theirs.as_i64()?, source.count());
            let text = format!(
                "{name:?} has {theirs} partitions on the broker, but {ours} here; every sender and \
                 receiver must give the same count"
            );
            Some(Error::new(ErrorKind::Mismatch, text))
        }
        _ => None,
    }
}
