//! A message that has failed comes to rest, and stays there.

use harness::{Permissions, Rabbit, eventually, json};
use rabbit_listener::{
    Delivery, Destination, ErrorKind, Exhausted, Failure, ListenerContainer, Queue, QueueState,
    RetryPolicy, State,
};

use super::{distinct, failing, numbers, until_ready};
use crate::support::{Seen, builder, connect, ms, setup, until_state};

async fn refuse(State(seen): State<Seen<Delivery>>, delivery: Delivery) -> Result<(), Failure> {
    seen.push(delivery);
    Err(Failure::permanent("no such product"))
}

#[tokio::test]
async fn a_policy_that_caps_every_queue_drops_no_parked_message() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("orders").await;
    rabbit.publish_many("orders", numbers(0..12)).await;
    rabbit.set_policy("cap", r"\.dlq$", json!({ "max-length": 5 })).await;
    let container = builder(&broker).queue("orders").prefetch(1).state(Seen::new());
    let container = container.handler(refuse).start().await.unwrap();

    until_state(&container, QueueState::Stalled).await;
    rabbit.clear_policy("cap").await;
    until_ready(&rabbit, "orders.dlq", 12).await;
    assert_eq!(distinct(rabbit.drain_text("orders.dlq").await).len(), 12);
}

#[tokio::test]
async fn a_parking_queue_of_the_first_release_is_used_as_it_is() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("orders").await;
    super::declare_our_parking_queue(&rabbit).await;
    let _running = failing(&broker, RetryPolicy::no_retries()).await;

    rabbit.publish("orders", "tea").await;

    until_ready(&rabbit, "orders.dlq", 1).await;
    assert_eq!(super::bodies(&broker.parked("orders")).await, ["tea"]);
}

async fn until_loop_is_named(container: &ListenerContainer, through: &str) {
    eventually("the loop is named", || async {
        let trouble = container.health().queues.remove(0).last_error;
        trouble.is_some_and(|it| it.error.contains("loop") && it.error.contains(through))
    })
    .await;
}

/// Sends each message back to `orders` after 10 ms.
fn bouncing(queue: Queue) -> Queue {
    queue.message_ttl(ms(10)).dead_letter_to(Destination::queue("orders"))
}

#[tokio::test]
async fn a_rejected_message_that_is_dead_lettered_back_is_called_on_every_lap() {
    for (orders, waiting) in [
        (Queue::quorum("orders"), Queue::quorum("waiting")),
        (Queue::quorum("orders").plain(), Queue::quorum("waiting").plain()),
        (Queue::quorum("orders").plain(), Queue::classic("waiting")),
    ] {
        let ((rabbit, broker), seen) = (setup().await, Seen::new());
        broker.declare(bouncing(waiting)).await.unwrap();
        let container =
            builder(&broker).queue(orders.dead_letter_to(Destination::queue("waiting")));
        let container = container.retry(RetryPolicy::default().then(Exhausted::Reject));
        let container = container.state(seen.clone()).handler(refuse).start().await.unwrap();

        rabbit.publish("orders", "tea").await;

        let laps = |delivery: &Delivery| {
            let latest = delivery.headers().get("x-death")?.as_array()?.first()?.as_table()?;
            latest.get_int::<usize>("count")
        };
        let calls = seen.at_least(30).await;
        assert!(calls.iter().map(|call| laps(call).unwrap_or(0)).eq(0..calls.len()));
        until_loop_is_named(&container, "\"waiting\"").await;
    }
}

#[tokio::test]
async fn a_parking_queue_that_dead_letters_back_is_named_and_every_lap_has_its_retries() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    broker.declare(bouncing(Queue::quorum("orders.dlq"))).await.unwrap();
    let (container, seen) = failing(&broker, RetryPolicy::no_retries().delayed([ms(1)])).await;

    rabbit.publish("orders", "tea").await;

    assert!(seen.at_least(6).await[..6].iter().map(Delivery::attempt).eq([1, 2, 1, 2, 1, 2]));
    until_loop_is_named(&container, "\"orders.dlq\"").await;
}

#[tokio::test]
async fn a_parked_message_that_another_tool_puts_back_gets_its_retries_afresh() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    let (_container, seen) = failing(&broker, RetryPolicy::no_retries().delayed([ms(1)])).await;
    rabbit.publish("orders", "tea").await;

    let parked = rabbit.receive("orders.dlq").await;
    rabbit.publish_with("", "orders", parked.data, parked.properties).await;

    until_ready(&rabbit, "orders.dlq", 1).await;
    assert_eq!(seen.all().iter().map(Delivery::attempt).collect::<Vec<_>>(), [1, 2, 1, 2]);
}

#[tokio::test]
async fn the_start_fails_where_parking_can_never_work_and_names_what_would() {
    let rabbit = Rabbit::shared().await;
    for queue in ["orders", "mail", "mail.dlq", "bücher"] {
        rabbit.declare_quorum(queue).await;
    }
    let only_reads = Permissions { configure: "^$", write: "^$", ..Permissions::ALL };
    let cannot_create = Permissions { configure: "^$", ..Permissions::ALL };
    let start = async |name, permissions, queue: &str, then| {
        let broker = connect(rabbit.add_user(name, "pw", permissions).await.url).await;
        let container = builder(&broker).queue(queue).retry(RetryPolicy::default().then(then));
        container.handler(async || {}).start().await.map(drop)
    };

    for (permissions, queue, kind, cause) in [
        (only_reads, "mail", ErrorKind::AccessRefused, "amq.default"),
        (cannot_create, "orders", ErrorKind::AccessRefused, "orders.dlq"),
        (cannot_create, "bücher", ErrorKind::AccessRefused, "bücher.dlq"),
        (Permissions::ALL, "amq.gen-1", ErrorKind::InvalidSettings, "amq."),
    ] {
        let error = start("app", permissions, queue, Exhausted::Park).await.unwrap_err();
        let text = error.to_string();
        assert_eq!(error.kind(), kind, "{text}");
        assert!(text.contains(cause) && text.contains("Exhausted::Reject"), "{text}");
    }

    start("reader", only_reads, "orders", Exhausted::Reject).await.unwrap();
    start("writer", cannot_create, "mail", Exhausted::Park).await.unwrap();
    start("owner", Permissions::ALL, "bücher", Exhausted::Park).await.unwrap();
    assert_eq!(rabbit.list_queues().await.len(), 4, "the check has created a queue");
}
