//! A listener whose messages say how it fails: `abort` kills the process, and `fail` is retried.
//!
//! It prints `<body> <attempt>` before each call. `SETTINGS` holds its container's settings as
//! TOML.

use std::env;

use rabbit_listener::{Broker, BrokerSettings, Delivery, Failure, ListenerContainer};

async fn handle(delivery: Delivery) -> Result<(), Failure> {
    let body = delivery.to_text()?;
    println!("{body} {}", delivery.attempt());
    match &*body {
        "abort" => std::process::abort(),
        "fail" => Err(Failure::retry("as asked")),
        _ => Ok(()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut settings = BrokerSettings::from(env::var("AMQP_URL")?);
    settings.connect_timeout = settings.timeout;
    let broker = Broker::connect(settings).await?;
    let container = ListenerContainer::builder(&broker)
        .settings(toml::from_str(&env::var("SETTINGS")?)?)
        .handler(handle)
        .start()
        .await?;
    // The end of its input means that its test is gone.
    container.run_until(tokio::task::spawn_blocking(|| std::io::stdin().lines().count())).await?;
    Ok(())
}
