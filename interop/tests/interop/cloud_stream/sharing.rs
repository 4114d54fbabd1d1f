//! Our replicas share the queues that Spring declares and routes to.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use harness::{PATIENCE, Rabbit, within};
use rabbit_listener::{Delivery, ListenerContainer, Partitioned, Partitions};
use tokio::sync::mpsc;

use super::producer::{GROUP, Producer, connect};

const COUNT: u16 = 6;
const KEYS: usize = 30;
/// How many messages each key gets in a round.
const EACH: usize = 5;

/// A call that has ended. Its body was the numbers of its key and of the message.
struct Call {
    replica: usize,
    queue: String,
    key: usize,
    number: usize,
}

async fn replica(
    rabbit: &Rabbit,
    group: Partitions,
    replica: usize,
    calls: mpsc::UnboundedSender<Call>,
) -> ListenerContainer {
    let listener = move |delivery: Delivery| {
        let text = delivery.to_text().unwrap();
        let (key, number) = text.split_once(' ').unwrap();
        let (key, number) = (key.parse().unwrap(), number.parse().unwrap());
        let call = Call { replica, queue: delivery.queue().to_owned(), key, number };
        let calls = calls.clone();
        async move {
            // A key's later messages are quicker, so they would overtake if they ran side by side.
            tokio::time::sleep(Duration::from_millis(2 * (EACH - number % EACH) as u64)).await;
            calls.send(call)
        }
    };
    let builder = ListenerContainer::builder(&connect(rabbit).await).partitions(group);
    builder.in_flight(16).handler(listener).start().await.unwrap()
}

#[tokio::test]
async fn two_replicas_share_springs_queues_and_each_key_keeps_its_order() {
    let rabbit = Rabbit::shared().await;
    let mut spring = Producer::start(&rabbit, "sharing", &[("orders", COUNT)]).await;
    let group = Partitioned::spring_cloud_stream("orders", COUNT).group(GROUP);
    let declared = rabbit.list_queues().await;
    let queues: BTreeSet<_> = group.queues().iter().map(|queue| queue.name().to_owned()).collect();
    assert_eq!(declared.iter().map(|queue| queue.name.clone()).collect::<BTreeSet<_>>(), queues);
    for queue in declared {
        assert_eq!(queue.kind, "quorum");
        assert_eq!(queue.arguments["x-single-active-consumer"], true);
    }

    let (sender, mut calls) = mpsc::unbounded_channel();
    let mut next = [0; KEYS];
    // Checks the order, and gives the queues that each replica served.
    let mut round = async || {
        for (key, &first) in next.iter().enumerate() {
            for number in first..first + EACH {
                spring.send("orders", &format!("customer-{key}"), &format!("{key} {number}"));
            }
        }
        let mut shares = [BTreeSet::new(), BTreeSet::new()];
        for _ in 0..KEYS * EACH {
            let call: Call = within(PATIENCE, calls.recv()).await.unwrap();
            assert_eq!(call.number, next[call.key], "key {} in {}", call.key, call.queue);
            next[call.key] += 1;
            shares[call.replica].insert(call.queue);
        }
        shares
    };

    let first = replica(&rabbit, group.clone(), 0, sender.clone()).await;
    assert_eq!(round().await, [queues.clone(), BTreeSet::new()]);

    let until_even = async {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let [a, b] = round().await;
            if a.len() == b.len() && a.is_disjoint(&b) {
                break [a, b];
            }
            assert!(Instant::now() < deadline, "the shares stay {a:?} and {b:?}");
        }
    };
    let (second, shares) = tokio::join!(replica(&rabbit, group, 1, sender), until_even);
    assert_eq!(&shares[0] | &shares[1], queues);
    assert_eq!(round().await, shares, "even shares stay as they are");

    first.stop().await;
    second.stop().await;
    assert!(calls.try_recv().is_err(), "nothing arrives twice");
    for queue in &queues {
        assert_eq!(rabbit.ready(queue).await, 0, "{queue}");
    }
}
