use rabbit_listener::{
    Broker, Delivery, Destination, Failure, ListenerContainer, Message, MessageListener, Queue,
    async_trait, shutdown_signal,
};

struct Greeter;

#[async_trait]
impl MessageListener for Greeter {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        let name = std::str::from_utf8(delivery.body())?; // `?` gives a retryable failure
        if name.is_empty() {
            return Err(Failure::permanent("no name"));
        }
        println!("hello, {name}");
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::connect("amqp://guest:guest@127.0.0.1:5672").await?;

    let container = ListenerContainer::builder(&broker)
        .queue(Queue::quorum("greetings")) // declared, and again after every reconnect
        .queue("legacy-greetings") // a bare name is consumed, never declared
        .prefetch(250)
        .listener(Greeter)
        .start() // resolves once the broker has confirmed every consumer
        .await?;

    let publisher = broker.publisher(); // cheap to clone, Send + Sync
    publisher.send(Destination::queue("greetings"), Message::text("world")).await?;

    container.run_until(shutdown_signal()).await?; // SIGINT or SIGTERM, then a graceful stop
    Ok(())
}
