//! Users spawn the library's futures, so each must be `Send`. This only has to compile.

use rabbit_listener::*;

#[allow(dead_code)]
fn every_public_future_can_be_spawned(builders: [ContainerBuilder<HasListener>; 2]) {
    let [one, another] = builders;
    tokio::spawn(async move {
        let broker = Broker::connect("").await?;
        broker.declare(Queue::quorum("q")).await?;
        broker.unbind(Binding::queue("q", "x")).await?;
        broker.queue_info("q").await?;
        broker.purge_queue("q").await?;
        broker.delete_queue("q").await?;
        broker.delete_exchange("x").await?;
        broker.parked("q").replay().await?;
        broker.parked("q").purge().await?;

        let publisher = broker.publisher();
        publisher.send(None, Message::default()).await?;
        let _ = publisher.send_all(None, [Message::default()]).await;
        publisher.request(None, Message::default()).await?;

        let container = one.start().await?;
        container.pause().await;
        container.resume().await;
        container.add_queue("q").await?;
        container.remove_queue("q").await?;
        container.run_until(shutdown_signal()).await?;
        container.start().await?;
        ContainerGroup::start([another]).await?.run_until(shutdown_signal()).await?;
        broker.close().await;
        Ok::<_, Error>(())
    });
}

#[cfg(feature = "postgres")]
#[allow(dead_code)]
fn the_inbox_can_be_kept_from_a_task(inbox: idempotency::Inbox<idempotency::sqlx::Postgres>) {
    tokio::spawn(async move {
        inbox.set_up().await?;
        inbox.prune().await
    });
}
