//! Queues that someone else routes to.

use harness::{NodeConfig, Rabbit, eventually, json};
use rabbit_listener::{Destination, Partitions};

use super::rig::Rig;
use crate::support::{builder, connect, ms};

#[tokio::test]
async fn the_queues_of_a_consistent_hash_exchange_are_balanced_with_one_call_each() {
    let config = NodeConfig::new().plugin("rabbitmq_consistent_hash_exchange");
    let rabbit = Rabbit::private(config).await;
    let broker = connect(rabbit.url()).await;
    let rig = Rig { rabbit, broker, ..Rig::new(4).await };
    rig.rabbit.declare_exchange("hashed", "x-consistent-hash").await;
    let names = ["h-0", "h-1", "h-2", "h-3"];
    for name in names {
        let arguments = json!({"x-queue-type": "quorum", "x-single-active-consumer": true});
        rig.rabbit.declare(name, arguments).await;
        rig.rabbit.bind(name, "hashed", "10").await;
    }
    let mut replicas = Vec::new();
    for name in 0..2 {
        let replica =
            builder(&rig.broker).partitions(Partitions::existing("h", names)).in_flight(8);
        replicas.push(rig.journal.listen(replica, name, ms(2)).start().await.unwrap());
    }

    let subscribed = || replicas[0].health().queues.iter().map(|it| it.workers).sum::<usize>();
    eventually("the first has let go", || async { subscribed() == 2 }).await;
    for key in 0..40 {
        rig.send_keys(Destination::exchange("hashed", key.to_string()), key..key + 1, 5).await;
    }

    assert_eq!(rig.until_handled().await, 0);
    let shares = || [0, 1].map(|name| rig.journal.served(name));
    eventually("each has two", || async { shares() == [[0, 1].into(), [2, 3].into()] }).await;
    assert!(rig.journal.read(|book| book.most_at_once) <= 4);
}
