//! Confirmed sends.

mod alarm;
mod health;
mod outages;
mod outcomes;
mod refusals;

use harness::{Proxy, Rabbit, eventually};
use rabbit_listener::{Broker, Destination, ErrorKind, Message, Publisher, SendError};
use tokio::task::JoinHandle;

use crate::support::connect;

type Sent = Result<String, SendError>;

pub(crate) fn failure(result: &Sent) -> Option<ErrorKind> {
    result.as_ref().err().map(SendError::kind)
}

/// Empties a queue, and returns the message ids in order.
pub(crate) async fn stored_ids(rabbit: &Rabbit, queue: &str) -> Vec<String> {
    let stored = rabbit.drain(queue).await;
    stored.iter().map(|one| one.properties.message_id().as_ref().unwrap().to_string()).collect()
}

/// A publisher to the classic queue `q`, behind a proxy, whose channel is open and has been used.
struct Scene {
    rabbit: Rabbit,
    proxy: Proxy,
    broker: Broker,
    publisher: Publisher,
}

impl Scene {
    async fn new() -> Self {
        Self::on(Rabbit::shared().await).await
    }

    async fn on(rabbit: Rabbit) -> Self {
        rabbit.declare_classic("q").await;
        let proxy = rabbit.proxy();
        let broker = connect(proxy.url()).await;
        let publisher = broker.publisher().with_destination(Destination::queue("q"));
        publisher.send(None, Message::text("first")).await.unwrap();
        rabbit.purge("q").await;
        proxy.clear_frames();
        Self { rabbit, proxy, broker, publisher }
    }

    fn spawn_send(&self, message: Message) -> JoinHandle<Sent> {
        let publisher = self.publisher.clone();
        tokio::spawn(async move { publisher.send(None, message).await })
    }

    fn published(&self) -> usize {
        self.proxy.sent("basic.publish").len()
    }

    async fn until_published(&self, count: usize) {
        eventually("the messages are written", || async { self.published() >= count }).await;
    }
}
