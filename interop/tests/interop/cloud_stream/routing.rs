//! Our sender and Spring's choose the same partition.

use std::collections::{BTreeMap, BTreeSet};

use harness::Rabbit;
use rabbit_listener::{Broker, ListenerContainer, Message, Partitioned, Partitions};

use super::producer::{GROUP, Producer, connect};
use crate::peer::Inbox;

/// With a power of two, most ways to treat `Integer.MIN_VALUE` would agree.
const DESTINATIONS: [(&str, u16); 3] = [("one", 1), ("seven", 7), ("twelve", 12)];

fn keys() -> Vec<String> {
    let special = [
        "",
        " ",
        "\0",
        "\u{ffff}",
        "\u{10ffff}",
        // Their hash is `Integer.MIN_VALUE`.
        "polygenelubricants",
        "GydZG_",
        // Its hash is -1,581,185,528.
        "customer-7",
    ];
    // Short numbers have positive hashes. The others overflow, to either sign.
    let series = (0..75).flat_map(|n| {
        let emoji = char::from_u32(0x1f400 + n).unwrap();
        let id = format!("{:08x}", n.wrapping_mul(0x9e37_79b9));
        [n.to_string(), format!("order-{id}"), format!("Zoë 注文 {n}"), format!("{emoji}{id}𝄞")]
    });
    special.map(String::from).into_iter().chain(series).collect()
}

/// Takes `total` messages. Gives the queue and the routing key of each body.
async fn routes(
    broker: &Broker,
    group: Partitions,
    total: usize,
) -> BTreeMap<String, (String, String)> {
    let mut inbox = Inbox::of(ListenerContainer::builder(broker).partitions(group)).await;
    let mut routes = BTreeMap::new();
    for _ in 0..total {
        let delivery = inbox.next().await;
        let route = (delivery.queue().to_owned(), delivery.routing_key().to_owned());
        routes.insert(String::from_utf8(delivery.body().to_vec()).unwrap(), route);
    }
    routes
}

#[tokio::test]
async fn both_senders_give_each_key_the_same_queue_and_routing_key() {
    let (rabbit, keys) = (Rabbit::shared().await, keys());
    let mut spring = Producer::start(&rabbit, "routing", &DESTINATIONS).await;
    let broker = connect(&rabbit).await;

    for (name, count) in DESTINATIONS {
        let partitioned = Partitioned::spring_cloud_stream(name, count);
        for (number, key) in keys.iter().enumerate() {
            spring.send(name, key, &format!("spring {number}"));
        }
        let ours = keys.iter().enumerate();
        let ours = ours.map(|(number, key)| Message::text(format!("rust {number}")).with_key(key));
        for sent in broker.publisher().send_all(partitioned.destination(), ours).await {
            sent.unwrap();
        }

        let routes = routes(&broker, partitioned.group(GROUP), 2 * keys.len()).await;
        let used: BTreeSet<_> = routes.values().collect();
        assert_eq!(used.len(), usize::from(count), "every partition has keys: {used:?}");
        for (number, key) in keys.iter().enumerate() {
            let of = |sender| &routes[&format!("{sender} {number}")];
            assert_eq!(of("rust"), of("spring"), "{key:?} in {count} partitions");
        }
    }
}
