//! Sends numbered messages at a steady rate, and journals the answer to each.

use std::{cell::RefCell, collections::VecDeque, iter::repeat_n, time::Duration};

use futures::{FutureExt, future::join_all};
use rabbit_listener::{Broker, Destination, Message, Publisher, shutdown_signal};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Post,
    control::{Instruction, Instructions, Notice},
    sending::Plan,
};
use crate::{
    Options,
    journal::{Journal, Outcome, Series, now},
    traffic::{self, Fate, Label},
};

/// The most that one key sends at once, when it has fallen behind.
const BATCH: usize = 32;
/// The same, for messages that the run has asked for, which may be large.
const SMALL_BATCH: usize = 4;

/// Runs until it has had SIGTERM and has sent the least number of messages.
pub async fn run(broker: &Broker, post: &Post, options: Options, instructions: Instructions) {
    let Plan { first, rate, routes } =
        if options.partitions { Plan::of_partitions(options) } else { Plan::of_queues(options) };
    let (publisher, stop, start) = (broker.publisher(), shutdown_signal().shared(), Instant::now());
    let due = |number: u64| start + Duration::from_secs_f64((number - first) as f64 / rate);
    let asked_for = vec![RefCell::new(VecDeque::<Fate>::new()); routes.len()];

    let send_key = async |key: u64| {
        let (route, fates) = (&routes[key as usize], &asked_for[key as usize]);
        let journal = post.journal(Series::sends(traffic::queue(first + key)));
        let mut numbers = (first..).filter(|&number| traffic::key(number) == key).peekable();
        while let Some(&next) = numbers.peek() {
            if stop.clone().now_or_never().is_some() && next - first >= options.messages {
                return;
            }
            sleep_until(due(next)).await;
            let size = if fates.borrow().is_empty() { BATCH } else { SMALL_BATCH };
            let batch = std::iter::from_fn(|| numbers.next_if(|&n| due(n) <= Instant::now()));
            let batch = batch.take(size).map(|number| {
                let fate = fates.borrow_mut().pop_front();
                let label = Label { number, fate: fate.unwrap_or(Fate::of(number, options.seed)) };
                (label, route.message(label))
            });
            send(&publisher, &route.destination, batch.collect(), &journal).await;
        }
    };
    let obey = instructions.obey(async |instruction| match instruction {
        Instruction::Send { key, fate, count } => {
            asked_for[key as usize].borrow_mut().extend(repeat_n(fate, count));
        }
        other => unreachable!("{other:?} is for a replica"),
    });
    Notice::Ready.give();
    tokio::select! {
        _ = join_all((0..routes.len() as u64).map(send_key)) => {}
        never = obey => match never {},
    }
}

/// Sends what failed again, as an application would, until all is confirmed.
async fn send(
    publisher: &Publisher,
    destination: &Destination,
    mut batch: Vec<(Label, Message)>,
    journal: &Journal,
) {
    while !batch.is_empty() {
        let (labels, messages): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
        let began = now();
        let results = publisher.send_all(destination.clone(), messages).await;
        for (label, result) in labels.into_iter().zip(results) {
            journal.note(
                label,
                began,
                if result.is_ok() { Outcome::Done } else { Outcome::Failed },
            );
            batch.extend(result.err().map(|error| (label, error.into_message())));
        }
        if !batch.is_empty() {
            sleep(Duration::from_millis(100)).await;
        }
    }
}
