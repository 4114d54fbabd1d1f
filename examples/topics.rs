//! Two subscribers to topics: a durable one that routes by key, and a temporary one that sees all.
//!
//! Run it with `scripts/servers -- cargo run --example topics`, or set `AMQP_URL`.

use rabbit_listener::{
    Broker, ContainerGroup, Delivery, Destination, ListenerContainer, Message, Queue, Router, State,
};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

type Report = State<UnboundedSender<String>>;

async fn charge(report: Report, order: String) {
    let _ = report.send(format!("billing: charge {order}"));
}

async fn refund(report: Report, order: String) {
    let _ = report.send(format!("billing: refund {order}"));
}

async fn audit(report: Report, delivery: Delivery) {
    let _ = report.send(format!("audit: {}", delivery.routing_key()));
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::connect(std::env::var("AMQP_URL").map_err(|_| "set AMQP_URL")?).await?;
    let (report, mut lines) = unbounded_channel();
    let billing = Router::by_routing_key()
        .route("orders.*.created", charge)
        .route("orders.*.cancelled", refund);
    let group = ContainerGroup::start([
        // This queue collects messages while the program is down.
        ListenerContainer::builder(&broker)
            .queue(Queue::quorum("billing").subscribe("orders.#"))
            .state(report.clone())
            .handler(billing),
        // This one goes when the program does.
        ListenerContainer::builder(&broker)
            .queue(Queue::temporary().subscribe("#"))
            .state(report)
            .handler(audit),
    ])
    .await?;

    let news =
        [("orders.eu.created", "A-1"), ("users.registered", "zoe"), ("orders.eu.cancelled", "A-1")];
    for (topic, text) in news {
        broker.publisher().send(Destination::topic(topic), Message::text(text)).await?;
    }

    // Billing gets two of them, and the audit all three.
    for _ in 0..5 {
        println!("{}", lines.recv().await.ok_or("the listeners are gone")?);
    }
    group.stop().await;
    broker.close().await;
    Ok(())
}
