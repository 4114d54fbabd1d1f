//! A listener that blocks its thread does not cost the connection.

use harness::Rabbit;
use rabbit_listener::{Queue, State};

use crate::support::{Seen, builder, connect, ms};

async fn listener(State(seen): State<Seen<String>>, body: String) {
    if seen.len() == 0 {
        // Five heartbeats. The broker gives up after three at the most.
        std::thread::sleep(ms(5000));
    }
    seen.push(body);
}

async fn the_connection_outlasts_a_blocked_listener() {
    let (rabbit, seen) = (Rabbit::shared().await, Seen::new());
    let proxy = rabbit.proxy();
    let broker = connect(format!("{}?heartbeat=1", proxy.url())).await;
    let container = builder(&broker).queue(Queue::classic("q")).state(seen.clone());
    let _container = container.handler(listener).start().await.unwrap();
    let connections = proxy.total_connections();

    rabbit.publish("q", "blocks").await;
    seen.at_least(1).await;
    rabbit.publish("q", "follows").await;
    assert_eq!(seen.at_least(2).await, ["blocks", "follows"]);
    assert_eq!((proxy.open_connections(), proxy.total_connections()), (connections, connections));
}

#[tokio::test]
async fn a_blocked_listener_keeps_its_connection_on_a_runtime_of_one_thread() {
    the_connection_outlasts_a_blocked_listener().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn a_blocked_listener_keeps_its_connection_on_a_runtime_of_eight_threads() {
    the_connection_outlasts_a_blocked_listener().await;
}
