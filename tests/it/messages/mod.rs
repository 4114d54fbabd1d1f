//! What a message carries, and what the broker does about it.

mod addresses;
mod amqp10;
mod bodies;
mod foreign;
mod forwarding;
mod headers;
mod jms;
mod priorities;

use rabbit_listener::{Broker, Delivery, Destination, Message, Queue};

use crate::support::{Seen, builder, record};

/// Sends a message, and returns it as a listener gets it.
async fn round_trip(broker: &Broker, message: Message) -> Delivery {
    let seen = Seen::new();
    let container = builder(broker).queue(Queue::classic("q")).state(seen.clone());
    let container = container.handler(record::<Delivery>).start().await.unwrap();
    broker.publisher().send(Destination::queue("q"), message).await.unwrap();
    let delivery = seen.at_least(1).await.remove(0);
    container.stop().await;
    delivery
}
