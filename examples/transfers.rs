//! Sends 100 transfers, a fifth of them twice, and applies each exactly once through the inbox.
//!
//! Run it with
//! `scripts/servers rabbitmq postgres -- cargo run --features postgres --example transfers`, or set
//! `AMQP_URL` and `DATABASE_URL`. Kill it and run it again: the balances come out the same.

use std::env;

use rabbit_listener::{
    Broker, Failure, Json, ListenerContainer, Message, Queue,
    idempotency::{Inbox, sqlx},
};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};

#[derive(Deserialize, Serialize)]
struct Transfer {
    from: String,
    to: String,
    cents: i64,
}

/// Both updates commit together with the message's id, or not at all.
async fn apply(tx: &mut PgConnection, Json(transfer): Json<Transfer>) -> Result<(), Failure> {
    for (name, change) in [(transfer.from, -transfer.cents), (transfer.to, transfer.cents)] {
        let update = sqlx::query("UPDATE example_accounts SET cents = cents + $1 WHERE name = $2");
        update.bind(change).bind(name).execute(&mut *tx).await?;
    }
    Ok(())
}

const ACCOUNTS: &str = "
    CREATE TABLE IF NOT EXISTS example_accounts (name TEXT PRIMARY KEY, cents BIGINT NOT NULL);
    INSERT INTO example_accounts VALUES ('alice', 10000), ('bob', 0) ON CONFLICT DO NOTHING";

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::connect(env::var("AMQP_URL").map_err(|_| "set AMQP_URL")?).await?;
    let pool = PgPool::connect(&env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL")?).await?;
    sqlx::raw_sql(ACCOUNTS).execute(&pool).await?;

    let inbox = Inbox::new("ledger", pool.clone());
    inbox.set_up().await?;
    let container = ListenerContainer::builder(&broker)
        .queue(Queue::quorum("transfers"))
        .finish_buffered(true)
        .handler(inbox.handler(apply))
        .start()
        .await?;

    let publisher = broker.publisher().with_destination("transfers");
    let numbers: Vec<_> = (1..=100).chain((5..=100).step_by(5)).collect();
    for &number in &numbers {
        let transfer = Transfer { from: "alice".into(), to: "bob".into(), cents: number };
        let message = Message::json(&transfer)?.with_id(format!("transfer-{number}"));
        publisher.send(None, message).await?;
    }
    println!("sent 100 transfers in {} messages", numbers.len());

    // A service would call `container.run_until(shutdown_signal())` here.
    while broker.queue_info("transfers").await?.messages > 0 {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    container.stop().await;
    let balances = sqlx::query_as("SELECT name, cents FROM example_accounts ORDER BY name");
    let balances: Vec<(String, i64)> = balances.fetch_all(&pool).await?;
    for (name, cents) in balances {
        println!("{name} has {cents}");
    }
    broker.close().await;
    Ok(())
}
