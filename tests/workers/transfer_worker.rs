//! Applies transfers through the inbox until its input ends. It prints a line in each call.

use std::{env, io};

use rabbit_listener::{
    Broker, BrokerSettings, Failure, Json, ListenerContainer, Queue,
    idempotency::{Inbox, sqlx},
};

async fn apply(
    tx: &mut sqlx::PgConnection,
    Json((from, to, cents)): Json<(i32, i32, i64)>,
) -> Result<(), Failure> {
    // Rows are locked in one order, since PostgreSQL takes a second to notice a deadlock.
    let mut changes = [(from, -cents), (to, cents)];
    changes.sort_unstable();
    for (account, change) in changes {
        let update = sqlx::query("UPDATE accounts SET cents = cents + $1 WHERE id = $2");
        update.bind(change).bind(account).execute(&mut *tx).await?;
    }
    println!("called");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut settings = BrokerSettings::from(env::var("AMQP_URL")?);
    settings.connect_timeout = harness::PATIENCE;
    let broker = Broker::connect(settings).await?;
    let inbox = Inbox::new("ledger", sqlx::PgPool::connect(&env::var("DATABASE_URL")?).await?);
    inbox.set_up().await?;
    let container = ListenerContainer::builder(&broker)
        .queue(Queue::quorum("transfers"))
        .in_flight(4)
        .handler(inbox.handler(apply))
        .start()
        .await?;
    let input_ends = tokio::task::spawn_blocking(|| io::stdin().lines().count());
    container.run_until(input_ends).await?;
    Ok(())
}
