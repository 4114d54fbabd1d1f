//! A service that greets until it is signalled. It greets "latecomer" only during its stop.

use std::{io, pin::pin, process, thread, time::Duration};

use futures::FutureExt;
use rabbit_listener::{
    Broker, Delivery, Destination, Failure, ListenerContainer, Message, MessageListener, Queue,
    async_trait, shutdown_signal,
};

struct Greeter;

#[async_trait]
impl MessageListener for Greeter {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        match std::str::from_utf8(delivery.body())? {
            "" => return Err(Failure::permanent("no name")),
            "latecomer" => {
                println!("waiting for the stop");
                delivery.cancelled().await;
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            _ => {}
        }
        println!("hello, {}", delivery.to_text()?);
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Its input ends if the test is killed.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1);
    });
    // The first poll installs the handlers, which must precede any output that a test acts on.
    let mut signal = pin!(shutdown_signal());
    signal.as_mut().now_or_never();

    let broker = Broker::connect(std::env::var("AMQP_URL")?).await?;
    let builder = ListenerContainer::builder(&broker).prefetch(250).listener(Greeter);
    let container =
        builder.queue(Queue::quorum("greetings")).queue("legacy-greetings").start().await?;
    broker.publisher().send(Destination::queue("greetings"), Message::text("world")).await?;
    container.run_until(signal).await?;
    Ok(())
}
