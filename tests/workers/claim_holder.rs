//! Claims the message `m` in Redis, and holds it until its input ends.

use std::{env, io, time::Duration};

use rabbit_listener::{
    Message,
    idempotency::{Idempotent, RedisStore, redis},
    testing::{self, TestContainer},
};

/// It blocks its thread on purpose: the claim must be renewed all the same.
async fn hold() {
    println!("holding");
    io::stdin().lines().count();
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let connection = redis::Client::open(env::var("REDIS_URL")?)?.get_connection_manager().await?;
    let lease = Duration::from_millis(env::var("LEASE_MS")?.parse()?);
    let once = Idempotent::new("c", RedisStore::new(connection).with_lease(lease));
    let container = TestContainer::new(testing::builder().middleware(once).handler(hold))?;
    tokio::spawn(async move { container.deliver(Message::text("").with_id("m")).await }).await?;
    Ok(())
}
