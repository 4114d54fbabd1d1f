//! Stores readings in batches. One spoils its batch, and only that one is parked.
//!
//! Run it with `scripts/servers -- cargo run --example batches`, or set `AMQP_URL`.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use rabbit_listener::{Broker, Event, Failure, Json, ListenerContainer, Message, Queue, State};
use tokio::sync::Semaphore;

/// Like one SQL `INSERT`, it takes all of the rows or none, and cannot say which one is bad.
async fn store(stored: State<Arc<Semaphore>>, readings: Vec<Json<i32>>) -> Result<(), Failure> {
    if readings.iter().any(|Json(celsius)| *celsius < -273) {
        return Err(Failure::permanent("below absolute zero"));
    }
    println!("stored a batch of {}", readings.len());
    stored.add_permits(readings.len());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::connect(std::env::var("AMQP_URL").map_err(|_| "set AMQP_URL")?).await?;
    let mut events = broker.events();
    let stored = Arc::new(Semaphore::new(0));
    let container = ListenerContainer::builder(&broker)
        .queue(Queue::quorum("readings"))
        .batch(10, Duration::from_millis(500))
        .state(Arc::clone(&stored))
        .batch_handler(store)
        .start()
        .await?;

    let readings = (0..25).map(|number| if number == 22 { -300 } else { number });
    let messages =
        readings.map(|celsius| Message::json(&celsius)).collect::<Result<Vec<_>, _>>()?;
    for sent in broker.publisher().send_all("readings", messages).await {
        sent?;
    }

    stored.acquire_many(24).await?.forget();
    while events.next().await.is_some_and(|event| !matches!(event, Event::Parked { .. })) {}
    container.stop().await;
    println!("readings.dlq holds {}", broker.queue_info("readings.dlq").await?.messages);
    broker.close().await;
    Ok(())
}
