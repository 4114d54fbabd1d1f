//! One replica of a service that consumes every queue.

use futures::future::{join_all, try_join_all};
use rabbit_listener::{AckMode, Broker, ListenerContainer, Queue};

use super::{
    Post,
    control::{Instruction, Instructions, ready_until_stopped},
    listener::Listener,
};
use crate::{
    Options,
    traffic::{self, Label, ORDERED, QUEUES, QUIET_SERIAL, QUIET_SHARED, SERIAL, SHARED},
};

/// Is in the name of each connection that consumes.
pub const CONTAINER: &str = "numbers";

pub async fn run(broker: &Broker, post: &Post, options: Options, instructions: Instructions) {
    let listener = Listener::new(post, &QUEUES);
    let builder = |name: &str| {
        ListenerContainer::builder(broker)
            .name(format!("{CONTAINER}-{name}"))
            .ack_mode(if options.ack_on_receipt { AckMode::OnReceipt } else { AckMode::default() })
            .listener(listener.clone())
    };
    let single_active = |name| Queue::quorum(name).single_active_consumer();
    let (shared, keyed, defaults) = tokio::try_join!(
        builder("shared").queue(Queue::quorum(SHARED)).in_flight(16).start(),
        builder("keyed")
            .queue(single_active(ORDERED))
            .in_flight(16)
            .order_by(|delivery| Label::of(delivery.body()).map(|label| traffic::key(label.number)))
            .start(),
        builder("defaults")
            .queue(single_active(SERIAL))
            .queue(single_active(QUIET_SERIAL))
            .queue(Queue::quorum(QUIET_SHARED))
            .start(),
    )
    .expect("start the containers");
    let containers = [&shared, &keyed, &defaults];

    let obey = instructions.obey(async |instruction| match instruction {
        Instruction::Pause => drop(join_all(containers.map(ListenerContainer::pause)).await),
        Instruction::Resume => drop(join_all(containers.map(ListenerContainer::resume)).await),
        Instruction::Scale(consumers) => shared.set_consumers(consumers).expect("scale"),
        Instruction::SlowDown(least) => listener.slow_down(least),
        Instruction::Send { .. } => unreachable!("{instruction:?} is for the publisher"),
    });
    let stop = ready_until_stopped();
    tokio::select! {
        stopped = try_join_all(containers.map(|container| container.run_until(stop.clone()))) => {
            stopped.expect("stop the containers");
        }
        never = obey => match never {},
    }
}
