//! One replica of a service that consumes the partitions.

use std::time::Duration;

use rabbit_listener::{Broker, ListenerContainer, Partitioned, Queue};

use super::{Post, control::ready_until_stopped, listener::Listener};
use crate::{
    Options,
    partitions::{self, COUNT, EXCHANGE, GROUP, PARTITIONED},
    traffic::Label,
};

/// Quick, and yet long enough for most moves to meet a running call.
const CALL: Duration = Duration::from_millis(25);
/// Enough for one replica to carry all the traffic.
const IN_FLIGHT: usize = 64;

pub fn accounts() -> Partitioned {
    Partitioned::new(EXCHANGE, COUNT as u16)
}

pub async fn run(broker: &Broker, post: &Post, options: Options) {
    let listener = Listener::new(post, &[PARTITIONED]);
    listener.slow_down(CALL);
    let builder = ListenerContainer::builder(broker).in_flight(IN_FLIGHT).listener(listener);
    let builder = if options.competing {
        // Each replica still keeps the order, so the audit has to find the fault between them.
        partitions::queues()
            .fold(builder, |builder, name| builder.queue(Queue::quorum(name)))
            .order_by(|delivery| Label::of(delivery.body()).map(|it| partitions::key(it.number)))
    } else {
        builder.partitions(accounts().group(GROUP))
    };
    let container = builder.start().await.expect("start the container");
    container.run_until(ready_until_stopped()).await.expect("stop the container");
}
