//! Consumes `work`, and prints the size of each body that reaches the listener.
//!
//! Its arguments are the broker's URL, the way to listen (`single`, `keyed` or `batch`), and
//! perhaps a limit on decompression.

use std::time::Duration;

use rabbit_listener::{Broker, BrokerSettings, Bytes, ListenerContainer};

async fn print_size(body: Bytes) {
    println!("{}", body.len());
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let mut settings = BrokerSettings::from(&arguments[1]);
    settings.connect_timeout = harness::PATIENCE;
    let broker = Broker::connect(settings).await?;

    let mut builder = ListenerContainer::builder(&broker).queue("work").prefetch(250);
    if let Some(limit) = arguments.get(3) {
        builder = builder.max_decompressed_size(limit.parse()?);
    }
    let builder = match arguments[2].as_str() {
        "keyed" => builder.in_flight(8).order_by(|_| Some(())).handler(async |body| {
            tokio::time::sleep(Duration::from_millis(10)).await;
            print_size(body).await;
        }),
        "batch" => {
            builder.batch(100, Duration::from_secs(5)).batch_handler(async |bodies: Vec<_>| {
                for body in bodies {
                    print_size(body).await;
                }
            })
        }
        _ => builder.handler(print_size),
    };
    let container = builder.start().await?;
    // The input ends with the test process.
    container.run_until(tokio::task::spawn_blocking(|| std::io::stdin().lines().count())).await?;
    Ok(())
}
