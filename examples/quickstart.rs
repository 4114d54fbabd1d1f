//! Sends three orders and consumes them. One fails and is parked. Then it stops cleanly.
//!
//! Run it with `scripts/servers -- cargo run --example quickstart`, or set `AMQP_URL`.

use futures::StreamExt;
use rabbit_listener::{Broker, Event, Failure, Json, ListenerContainer, Message, Queue};
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
struct Order {
    id: u32,
    quantity: u32,
}

async fn ship(Json(order): Json<Order>) -> Result<(), Failure> {
    if order.quantity == 0 {
        return Err(Failure::permanent(format!("order {} is empty", order.id)));
    }
    println!("shipped order {}", order.id);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::connect(std::env::var("AMQP_URL").map_err(|_| "set AMQP_URL")?).await?;
    let mut events = broker.events();
    let container = ListenerContainer::builder(&broker)
        .queue(Queue::quorum("orders"))
        .handler(ship)
        .start()
        .await?;

    let publisher = broker.publisher().with_destination("orders");
    for (id, quantity) in [(1, 5), (2, 1), (3, 0)] {
        publisher.send(None, Message::json(&Order { id, quantity })?).await?;
    }

    // A service would call `container.run_until(shutdown_signal())` here.
    while let Some(event) = events.next().await {
        if let Event::Parked { error, .. } = event {
            println!("parked in orders.dlq: {error}");
            break;
        }
    }
    let report = container.stop().await;
    println!("stopped cleanly: {}", report.is_clean());
    println!("orders.dlq holds {}", broker.queue_info("orders.dlq").await?.messages);
    broker.close().await;
    Ok(())
}
