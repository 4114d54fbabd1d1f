//! Consumes both queues, fails as each message's fate says, and journals every call.

use std::{collections::HashMap, panic, time::Duration};

use rabbit_listener::{
    AckMode, Broker, Delivery, Failure, ListenerContainer, MessageListener, Queue, async_trait,
    shutdown_signal,
};

use super::{Post, READY};
use crate::{
    Options,
    journal::{Attempt, Journal, Outcome, Series, now},
    traffic::{self, Fate, ORDERED, QUEUES, SHARED},
};

/// Ends the name of the connection that consumes.
pub const CONTAINER: &str = "numbers";
/// What a worker prints as it begins a slow call.
pub const SLOW_CALL: &str = "slow call";

pub async fn run(broker: &Broker, post: &Post, options: Options) {
    let journals = QUEUES.map(|queue| (queue, post.journal(Series::calls(queue)))).into();
    let container = ListenerContainer::builder(broker)
        .name(CONTAINER)
        .queue(Queue::quorum(ORDERED).single_active_consumer())
        .queue(Queue::quorum(SHARED))
        .in_flight(16)
        .order_by(|delivery| {
            traffic::number(delivery.body())
                .map(traffic::key)
                .filter(|_| delivery.queue() == ORDERED)
        })
        .ack_mode(if options.ack_on_receipt { AckMode::OnReceipt } else { AckMode::default() })
        .listener(Listener { seed: options.seed, journals })
        .start()
        .await
        .expect("start the container");
    println!("{READY}");
    container.run_until(shutdown_signal()).await.expect("stop the container");
}

struct Listener {
    seed: u64,
    journals: HashMap<&'static str, Journal>,
}

#[async_trait]
impl MessageListener for Listener {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        let Some(number) = traffic::number(delivery.body()) else { return Ok(()) };
        let (began, fate, first) = (now(), Fate::of(number, self.seed), delivery.attempt() == 1);
        // Calls of uneven length would overtake one another if nothing kept them in order.
        let mut millis = number % 3;
        if fate == Fate::SucceedsSlowly {
            println!("{SLOW_CALL}");
            millis = 150;
        }
        tokio::time::sleep(Duration::from_millis(millis)).await;

        let (outcome, result) = match (fate, first) {
            (Fate::FailsOnce, true) => (Outcome::Failed, Err(Failure::retry("as planned"))),
            (Fate::FailsPermanently, _) => (Outcome::Failed, Err(Failure::permanent("as planned"))),
            (Fate::PanicsOnce, true) | (Fate::AlwaysPanics, _) => (Outcome::Panicked, Ok(())),
            _ => (Outcome::Done, Ok(())),
        };
        let returns = delivery.headers().get_int("x-delivery-count").unwrap_or(0);
        self.journals[delivery.queue()].write(&Attempt {
            number,
            began,
            ended: now(),
            outcome,
            returns,
        });
        if outcome == Outcome::Panicked {
            // Unlike `panic!`, this prints nothing, so that a real panic stands out.
            panic::resume_unwind(Box::new("as planned"));
        }
        result
    }
}
