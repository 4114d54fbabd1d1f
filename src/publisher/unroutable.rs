//! Says why a send to a partition has reached no queue.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::{
    Error, ErrorKind,
    connection::Link,
    message::{Destination, Partitioning},
    topology::Partitioned,
};

/// Each question is an error in the broker's log, so its answer serves for this long.
const BELIEVED: Duration = Duration::from_secs(3);

pub(crate) struct PartitionCounts {
    link: Arc<Link>,
    answers: Mutex<Vec<(Partitioned, Instant, Option<Error>)>>,
}

impl PartitionCounts {
    pub(super) fn new(link: &Arc<Link>) -> Self {
        Self { link: Arc::clone(link), answers: Mutex::default() }
    }

    /// Gives `error` back, unless a wrong count of partitions is its cause.
    pub(crate) async fn explain(&self, destination: &Destination, error: Error) -> Error {
        let count = Partitioning::count_in(destination.routing_key());
        let Some(count) = count.filter(|_| error.kind() == ErrorKind::Unroutable) else {
            return error;
        };
        let source = Partitioned::new(destination.exchange_name(), count);
        match timeout(BELIEVED, Box::pin(self.compare(source))).await {
            Ok(Some(cause)) => cause
                .context(format_args!("sending to {destination} failed"))
                .with_kind(ErrorKind::Unroutable),
            _ => error,
        }
    }

    async fn compare(&self, source: Partitioned) -> Option<Error> {
        let mut answers = self.answers.lock().await;
        answers.retain(|(_, at, _)| at.elapsed() < BELIEVED);
        if let Some((.., answer)) = answers.iter().find(|(known, ..)| *known == source) {
            return answer.clone();
        }
        let answer = self.link.compare_count(&source).await;
        answers.push((source, Instant::now(), answer.clone()));
        answer
    }
}
