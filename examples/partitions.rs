//! Replicas that come and go, and share twelve partitions with no coordinator.
//!
//! ```sh
//! scripts/servers -- cargo run --example partitions
//! ```

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rabbit_listener::{Broker, Delivery, Error, ListenerContainer, Message, Partitioned, State};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

const CUSTOMERS: usize = 100;

#[derive(Clone)]
struct Replica {
    name: char,
    handled: UnboundedSender<(char, u8)>,
}

async fn apply(State(replica): State<Replica>, delivery: Delivery) {
    let partition = delivery.queue().rsplit('.').next().and_then(|number| number.parse().ok());
    let _ = replica.handled.send((replica.name, partition.unwrap_or_default()));
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let url = std::env::var("AMQP_URL").unwrap_or("amqp://localhost".into());
    let (broker, accounts) = (Broker::connect(url).await?, Partitioned::new("accounts", 12));
    let (handled, mut reports) = unbounded_channel();
    let mut running = BTreeMap::<char, ListenerContainer>::new();

    // Each would be a process of its own. A name starts a replica, or stops the one that has it.
    for name in ['a', 'b', 'c', 'a'] {
        if let Some(container) = running.remove(&name) {
            println!("{name} stops");
            container.stop().await;
        } else {
            println!("{name} starts");
            let container = ListenerContainer::builder(&broker)
                .partitions(accounts.group("billing"))
                .in_flight(16)
                .state(Replica { name, handled: handled.clone() })
                .handler(apply);
            running.insert(name, container.start().await?);
        }

        tokio::time::sleep(Duration::from_secs(3)).await;
        let mut shares = BTreeMap::<char, BTreeSet<u8>>::new();
        for customer in 0..CUSTOMERS {
            let deposit = Message::text("deposit").with_key(format!("customer-{customer}"));
            broker.publisher().send(accounts.destination(), deposit).await?;
            if let Some((name, partition)) = reports.recv().await {
                shares.entry(name).or_default().insert(partition);
            }
        }
        shares.iter().for_each(|(name, partitions)| println!("  {name} handles {partitions:?}"));
    }
    broker.close().await;
    Ok(())
}
