//! Sends numbered messages at a steady rate, and journals the answer to each.

use std::time::Duration;

use futures::{FutureExt, future::join_all};
use rabbit_listener::{Broker, Destination, Message, Publisher, shutdown_signal};
use tokio::time::{Instant, sleep, sleep_until};

use super::{Post, READY};
use crate::{
    Options,
    journal::{Journal, Outcome, Series, now},
    schedule,
    traffic::{self, KEYS},
};

/// The most that one key sends at once, when it has fallen behind.
const BATCH: usize = 32;
/// Any slower, and a pause between two messages could pass for an outage.
const LEAST_RATE: f64 = 100.0;

/// Runs until it has had SIGTERM and has sent the least number of messages.
pub async fn run(broker: &Broker, post: &Post, options: Options) {
    let planned = schedule::length(&schedule::plan(options));
    let rate = (options.messages as f64 / planned.as_secs_f64()).max(LEAST_RATE);
    let (publisher, stop, start) = (broker.publisher(), shutdown_signal().shared(), Instant::now());
    let due = |number: u64| start + Duration::from_secs_f64(number as f64 / rate);
    let journals = traffic::QUEUES.map(|queue| (queue, post.journal(Series::sends(queue))));

    let send_key = async |key: u64| {
        let queue = traffic::queue(key);
        let (_, journal) = journals.iter().find(|(name, _)| *name == queue).expect("a journal");
        let mut numbers = (key..).step_by(KEYS as usize).peekable();
        while let Some(&next) = numbers.peek() {
            if stop.clone().now_or_never().is_some() && next >= options.messages {
                return;
            }
            sleep_until(due(next)).await;
            let batch = std::iter::from_fn(|| numbers.next_if(|&n| due(n) <= Instant::now()));
            let batch = batch.take(BATCH).map(|number| (number, traffic::message(number)));
            send(&publisher, queue, batch.collect(), journal).await;
        }
    };
    println!("{READY}");
    join_all((0..KEYS).map(send_key)).await;
}

/// Sends what failed again, as an application would, until all is confirmed.
async fn send(
    publisher: &Publisher,
    queue: &str,
    mut batch: Vec<(u64, Message)>,
    journal: &Journal,
) {
    while !batch.is_empty() {
        let (numbers, messages): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
        let began = now();
        let results = publisher.send_all(Destination::queue(queue), messages).await;
        for (number, result) in numbers.into_iter().zip(results) {
            journal.note(
                number,
                began,
                if result.is_ok() { Outcome::Done } else { Outcome::Failed },
            );
            batch.extend(result.err().map(|error| (number, error.into_message())));
        }
        if !batch.is_empty() {
            sleep(Duration::from_millis(100)).await;
        }
    }
}
