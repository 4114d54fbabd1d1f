//! A listener's return value answers a request.
//!
//! Run it with `scripts/servers -- cargo run --example request_reply`, or set `AMQP_URL`.

use std::time::Duration;

use rabbit_listener::{Broker, Json, ListenerContainer, Message, Queue};
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
struct Quote {
    quantity: u32,
    cents: u64,
}

async fn quote(Json(quantity): Json<u32>) -> Json<Quote> {
    Json(Quote { quantity, cents: 250 * u64::from(quantity) })
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::connect(std::env::var("AMQP_URL").map_err(|_| "set AMQP_URL")?).await?;
    let _container = ListenerContainer::builder(&broker)
        .queue(Queue::classic("quotes"))
        .in_flight(32)
        .handler(quote)
        .start()
        .await?;

    // The time to live keeps a request from being served after its caller has given up.
    let patience = Duration::from_secs(10);
    let client = broker.publisher().with_timeout(patience).with_ttl(patience);
    for quantity in [1, 10] {
        let reply = client.request("quotes", Message::json(&quantity)?).await?;
        let Quote { quantity, cents } = reply.to_json()?;
        println!("{quantity} for {cents} cents");
    }

    // This fails at once, not after the timeout.
    if let Err(error) = client.request("discounts", Message::json(&1)?).await {
        println!("no such service: {:?}", error.kind());
    }
    broker.close().await; // It stops the container first.
    Ok(())
}
