//! The health of a service that only sends.

use harness::{Rabbit, eventually};
use rabbit_listener::{Destination, Message};

use crate::support::{connect, ms};

#[tokio::test]
async fn a_sender_is_unready_through_an_outage_and_ready_again_though_it_sends_nothing() {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let broker = connect(proxy.url()).await;
    assert!(broker.health().is_ready() && broker.health().last_error.is_none());

    proxy.refuse_new();
    proxy.cut();
    eventually("it has the cause", || async { broker.health().last_error.is_some() }).await;
    let health = broker.health();
    assert!(!health.is_ready() && health.is_live());
    assert!(health.last_error.unwrap().error.contains("cannot connect"));

    proxy.accept_new();
    eventually("it is ready", || async { broker.health().is_ready() }).await;

    broker.close().await;
    assert!(!broker.health().is_ready() && !broker.health().is_live());
    eventually("nothing is left open", || async { proxy.open_connections() == 0 }).await;
}

#[tokio::test]
async fn a_sender_is_unready_while_an_alarm_blocks_it() {
    let rabbit = Rabbit::exclusive().await;
    let broker = connect(rabbit.url()).await;
    let publisher = broker.publisher().with_timeout(ms(200));
    rabbit.memory_alarm(true).await;

    eventually("a send meets the alarm", || async {
        let _ = publisher.send(Destination::topic("t"), Message::text("")).await;
        broker.health().publishing_blocked.is_some()
    })
    .await;
    assert!(!broker.health().is_ready());

    rabbit.memory_alarm(false).await;
    eventually("it is ready", || async { broker.health().is_ready() }).await;
}
