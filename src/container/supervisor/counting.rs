//! Asks the broker how many messages wait, for health and metrics.

use std::{collections::VecDeque, sync::Arc};

use tokio::time::{Instant, sleep};

use super::{LOOK_EVERY, Supervisor};
use crate::{
    Error, ErrorKind, connection::Link, consumer::CountedQueue, protocol::Answer, util::lock,
};

impl Supervisor {
    /// It never ends. The workers report whatever makes it fail.
    pub(super) async fn keep_counts(&self, link: &Link) {
        loop {
            sleep(LOOK_EVERY).await;
            let mut due = self.due_counts();
            while let Err(error) = count_each(link, &mut due).await {
                let answer = answer(&error);
                // A fault that is not the queue's own would meet the others too.
                let answered = if answer == Answer::Failed { due.len() } else { 1 };
                due.drain(..answered).for_each(|queue| queue.count().answered(answer));
            }
        }
    }

    fn due_counts(&self) -> VecDeque<Arc<CountedQueue>> {
        let (plan, now) = (lock(&self.plan), Instant::now());
        let pools = plan.run.iter().filter(|run| !run.stopping).flat_map(|run| &run.pools);
        let mut queues = VecDeque::new();
        for (number, pool) in pools.enumerate() {
            queues.push_back(Arc::clone(&pool.context.backlog));
            // Partitions have their parking queue together.
            if number == 0 || self.partitions.is_none() {
                queues.extend(pool.context.common.copies.queues());
            }
        }
        let all = queues.len();
        queues.retain(|queue| queue.count().asks(all, now));
        queues
    }
}

/// Counts on one channel. An error is about the queue that is left at the front.
async fn count_each(link: &Link, due: &mut VecDeque<Arc<CountedQueue>>) -> Result<(), Error> {
    if due.is_empty() {
        return Ok(());
    }
    link.with_channel(async |channel| {
        while let Some(queue) = due.front() {
            if !queue.count().exists() {
                link.guard_question(&queue.name).await?;
            }
            let (ready, _) = channel.inspect_queue(&queue.name).await?;
            queue.count().answered(Answer::Ready(ready));
            due.pop_front();
        }
        Ok(())
    })
    .await
}

fn answer(error: &Error) -> Answer {
    match error.kind() {
        ErrorKind::NotFound => Answer::Missing,
        ErrorKind::AccessRefused | ErrorKind::InUse | ErrorKind::InvalidInput => Answer::Forbidden,
        _ => Answer::Failed,
    }
}
