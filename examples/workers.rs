//! A burst of slow jobs makes the pool of workers grow.
//!
//! Run it with `scripts/servers -- cargo run --example workers`, or set `AMQP_URL`.

use std::time::Duration;

use futures::StreamExt;
use rabbit_listener::{Broker, Event, ListenerContainer, Message, Queue, State};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

const JOBS: usize = 300;

async fn render(State(finished): State<UnboundedSender<String>>, photo: String) {
    tokio::time::sleep(Duration::from_millis(100)).await;
    let _ = finished.send(photo);
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::connect(std::env::var("AMQP_URL").map_err(|_| "set AMQP_URL")?).await?;
    let mut events = broker.events();
    let (finished, mut thumbnails) = unbounded_channel();
    let _container = ListenerContainer::builder(&broker)
        .queue(Queue::quorum("photos"))
        .consumers(1..=8) // Workers, each with a channel.
        .in_flight(2) // Calls at once in each worker.
        .state(finished)
        .handler(render)
        .start()
        .await?;

    let photos = (0..JOBS).map(|number| Message::text(format!("{number}.jpg")));
    for sent in broker.publisher().send_all("photos", photos).await {
        sent?;
    }

    let mut rendered = 0;
    while rendered < JOBS {
        tokio::select! {
            Some(_) = thumbnails.recv() => rendered += 1,
            Some(event) = events.next() => {
                if let Event::Scaled { from, to, .. } = event {
                    println!("workers: {from} -> {to}");
                }
            }
        }
    }
    println!("rendered {rendered} thumbnails");
    broker.close().await; // It stops the container first.
    Ok(())
}
