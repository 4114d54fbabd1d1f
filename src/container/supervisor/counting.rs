//! Asks the broker how many messages wait, for health and metrics.

use std::{collections::VecDeque, sync::Arc};

use tokio::time::{Instant, sleep};

use super::{LOOK_EVERY, Supervisor};
use crate::{
    Error, ErrorKind, connection::Link, consumer::CountedQueue, protocol::Answer, util::lock,
};

/// A channel's questions share one timeout.
const PER_CHANNEL: usize = 50;

impl Supervisor {
    /// It never ends. The workers, on `consuming`, report whatever makes it fail.
    pub(super) async fn keep_counts(&self, consuming: &Link) {
        // A broker at its limit of channels closes the connection that asks for one more.
        let link = &self.container.broker.0.admin;
        loop {
            sleep(LOOK_EVERY).await;
            let mut due = self.due_counts();
            // In an outage the workers do the dialling.
            if consuming.is_connected() || lock(&self.plan).paused {
                while !due.is_empty() && count_some(link, &mut due).await.is_ok() {}
            }
            due.iter().for_each(|queue| queue.count().answered(Answer::Failed));
        }
    }

    fn due_counts(&self) -> VecDeque<Arc<CountedQueue>> {
        let (plan, now) = (lock(&self.plan), Instant::now());
        let pools = plan.run.iter().filter(|run| !run.stopping).flat_map(|run| &run.pools);
        let mut queues = VecDeque::new();
        for (number, pool) in pools.enumerate() {
            // A temporary queue answers only its own connection.
            if !pool.context.queue.is_temporary() {
                queues.push_back(Arc::clone(&pool.context.backlog));
            }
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

/// Takes queues from the front and counts them on one channel. It fails if it gets no channel, which
/// says nothing about any queue.
async fn count_some(link: &Link, due: &mut VecDeque<Arc<CountedQueue>>) -> Result<(), Error> {
    let mut asked = None;
    let counted = link.with_channel(async |channel| {
        for _ in 0..PER_CHANNEL {
            let Some(queue) = due.pop_front() else { break };
            let queue = asked.insert(queue);
            if !queue.count().exists() {
                link.guard_question(&queue.name).await?;
            }
            let (ready, _) = channel.inspect_queue(&queue.name).await?;
            queue.count().answered(Answer::Ready(ready));
        }
        Ok(())
    });
    let Err(error) = counted.await else { return Ok(()) };
    asked.map(|queue| queue.count().answered(answer(&error))).ok_or(error)
}

fn answer(error: &Error) -> Answer {
    let says = |text| error.to_string().contains(text);
    match error.kind() {
        // A queue that has crashed, or whose node is down, is not found either.
        ErrorKind::NotFound if says("NOT_FOUND") && !says("NOT_FOUND - no queue") => Answer::Failed,
        ErrorKind::NotFound => Answer::Missing,
        ErrorKind::AccessRefused | ErrorKind::InUse | ErrorKind::InvalidInput => Answer::Forbidden,
        _ => Answer::Failed,
    }
}
