//! Each account's steps run in order, even through a retry, while other accounts go on.
//!
//! Run it with `scripts/servers -- cargo run --example keyed_order`, or set `AMQP_URL`.

use std::sync::Arc;

use rabbit_listener::{Broker, Delivery, Failure, ListenerContainer, Message, Queue, State};
use tokio::sync::Semaphore;

fn account(delivery: &Delivery) -> Option<String> {
    delivery.headers().get_str("account").map(str::to_owned)
}

async fn apply(
    done: State<Arc<Semaphore>>,
    step: String,
    delivery: Delivery,
) -> Result<(), Failure> {
    let account = account(&delivery).ok_or_else(|| Failure::permanent("no account"))?;
    if account == "alice" && step == "deposit" && delivery.attempt() == 1 {
        println!("{account}: {step} failed");
        return Err(Failure::retry("the ledger is busy"));
    }
    println!("{account}: {step}");
    done.add_permits(1);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::connect(std::env::var("AMQP_URL").map_err(|_| "set AMQP_URL")?).await?;
    let done = Arc::new(Semaphore::new(0));
    let _container = ListenerContainer::builder(&broker)
        // With a single active consumer, the order also holds when this program runs twice.
        .queue(Queue::quorum("accounts").single_active_consumer())
        .order_by(account)
        .in_flight(16)
        .state(Arc::clone(&done))
        .handler(apply)
        .start()
        .await?;

    let publisher = broker.publisher().with_destination("accounts");
    for step in ["open", "deposit", "close"] {
        for account in ["alice", "bob"] {
            publisher.send(None, Message::text(step).with_header("account", account)).await?;
        }
    }

    done.acquire_many(6).await?.forget();
    broker.close().await; // It stops the container first.
    Ok(())
}
