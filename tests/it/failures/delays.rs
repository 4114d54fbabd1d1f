//! Retries that wait on the broker.

use std::time::Instant;

use harness::{Permissions, Rabbit, eventually, json, lapin::BasicProperties, table};
use rabbit_listener::{Delivery, Destination, ErrorKind, Failure, Queue, RetryPolicy, State};

use super::{failing, listed, numbers, text, until_ready, worker};
use crate::support::{Seen, builder, connect, ms, setup};

const TEN_MINUTES: u64 = 600_000;

/// Asks for the delay in its body, in milliseconds, at the first attempt.
async fn wait_once(State(done): State<Seen<String>>, delivery: Delivery) -> Result<(), Failure> {
    match text(&delivery).parse() {
        Ok(millis) if delivery.attempt() == 1 => Err(Failure::retry_after(ms(millis), "not yet")),
        _ => {
            done.push(text(&delivery));
            Ok(())
        }
    }
}

#[tokio::test]
async fn delayed_retries_follow_those_in_process_and_keep_the_count_and_the_origin() {
    let (rabbit, broker) = setup().await;
    broker.declare(Queue::classic("orders").bind("amq.direct", "eu")).await.unwrap();
    let calls = Seen::new();
    let log = calls.clone();
    let _container = builder(&broker)
        .queue("orders")
        .retry(RetryPolicy::no_retries().in_process([ms(1)]).delayed([ms(200), ms(500)]))
        .handler(move |delivery: Delivery| {
            log.push((delivery.attempt(), delivery.destination().clone(), Instant::now()));
            async { Err::<(), _>(Failure::retry("down")) }
        })
        .start()
        .await
        .unwrap();

    rabbit.publish_with("amq.direct", "eu", "tea", BasicProperties::default()).await;

    until_ready(&rabbit, "orders.dlq", 1).await;
    let calls = calls.all();
    assert_eq!(calls.iter().map(|call| call.0).collect::<Vec<_>>(), [1, 2, 3, 4]);
    assert!(calls.iter().all(|call| call.1 == Destination::exchange("amq.direct", "eu")));
    assert!(calls[2].2 - calls[1].2 >= ms(195) && calls[3].2 - calls[2].2 >= ms(495));
    assert_eq!(listed(&broker.parked("orders")).await[0].attempts(), Some(4));
}

#[tokio::test]
async fn an_asked_delay_takes_a_step_only_if_that_is_near_and_a_short_one_overtakes_a_long_one() {
    let (rabbit, broker) = setup().await;
    let done = Seen::new();
    let policy = RetryPolicy::default().delayed([ms(100), ms(TEN_MINUTES), ms(2 * TEN_MINUTES)]);
    let container = builder(&broker).queue(Queue::quorum("orders")).retry(policy);
    let _container = container.state(done.clone()).handler(wait_once).start().await.unwrap();

    rabbit.publish_many("orders", ["590000", "99999999", "90"]).await;

    assert_eq!(done.at_least(1).await, ["90"]);
    assert_eq!(rabbit.drain_text("orders.delay.600s").await, ["590000"]);
    assert_eq!(rabbit.drain_text("orders.delay.114688s").await, ["99999999"]);
}

#[tokio::test]
async fn waiting_messages_are_not_held_and_hold_up_no_other() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("orders").await;
    rabbit.publish_many("orders", vec!["600000"; 2000]).await;
    rabbit.publish("orders", "normal").await;
    let done = Seen::new();
    let policy = RetryPolicy::default().delayed([ms(TEN_MINUTES)]);
    let container = builder(&broker).queue("orders").retry(policy).state(done.clone());
    let _container = container.handler(wait_once).start().await.unwrap();

    assert_eq!(done.at_least(1).await, ["normal"]);

    until_ready(&rabbit, "orders.delay.600s", 2000).await;
    eventually("nothing is held", || async { rabbit.unacked().await == 0 }).await;
    assert!(rabbit.list_consumers().await.iter().all(|consumer| consumer.prefetch <= 250));
}

#[tokio::test]
async fn a_malformed_count_cannot_cause_an_endless_loop() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    let (_container, seen) = failing(&broker, RetryPolicy::no_retries().delayed([ms(1); 2])).await;
    let counts =
        [json!(-5), json!("two"), json!(i64::MAX), json!(u32::MAX), json!(1.5), json!([1])];

    for count in &counts {
        let headers =
            json!({ "x-failed-queue": "orders", "retry-count": count, "x-delayed-retries": count });
        let properties = BasicProperties::default().with_headers(table(headers));
        rabbit.publish_with("", "orders", "tea", properties).await;
    }

    until_ready(&rabbit, "orders.dlq", counts.len()).await;
    assert!(seen.len() <= 3 * counts.len());
}

#[tokio::test]
async fn a_count_from_another_queue_uses_up_no_retries_here() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    let (_container, seen) = failing(&broker, RetryPolicy::no_retries().delayed([ms(1)])).await;
    let headers =
        table(json!({ "x-failed-queue": "quotes", "retry-count": 9, "x-delayed-retries": 9 }));

    rabbit
        .publish_with("", "orders", "tea", BasicProperties::default().with_headers(headers))
        .await;

    until_ready(&rabbit, "orders.dlq", 1).await;
    assert_eq!(seen.all().iter().map(Delivery::attempt).collect::<Vec<_>>(), [1, 2]);
}

#[tokio::test]
async fn a_short_expiry_does_not_cut_a_delay_short() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic("orders").await;
    let policy = RetryPolicy::no_retries().delayed([ms(TEN_MINUTES)]);
    let (_container, seen) = failing(&broker, policy).await;

    // An idle consumer gets a message that has no time to live at all.
    let expiring = BasicProperties::default().with_expiration("0".into());
    rabbit.publish_with("", "orders", "tea", expiring).await;

    until_ready(&rabbit, "orders.delay.600s", 1).await;
    harness::throughout(ms(300), "it waits", || async { seen.len() == 1 }).await;
}

#[tokio::test]
async fn a_delay_queue_that_was_deleted_is_declared_again() {
    let (rabbit, broker) = setup().await;
    rabbit.declare_quorum("orders").await;
    let (_container, seen) = failing(&broker, RetryPolicy::no_retries().delayed([ms(50)])).await;
    rabbit.delete_queue("orders.delay.50ms").await;

    rabbit.publish_many("orders", numbers(0..3)).await;

    until_ready(&rabbit, "orders.dlq", 3).await;
    assert_eq!(seen.len(), 6);
}

#[tokio::test]
async fn missing_permission_for_the_delay_queues_fails_the_start() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_quorum("orders").await;
    let no_declaring = Permissions { configure: "^orders$", ..Permissions::ALL };
    let no_publishing = Permissions { write: "^orders", ..Permissions::ALL };
    for (name, permissions) in [("a", no_declaring), ("b", no_publishing)] {
        let broker = connect(rabbit.add_user(name, "pw", permissions).await.url).await;
        let container =
            builder(&broker).queue("orders").retry(RetryPolicy::default().delayed([ms(5000)]));

        let error = container.handler(async |_: Delivery| {}).start().await.unwrap_err();

        assert_eq!(error.kind(), ErrorKind::AccessRefused, "{error}");
        assert!(error.to_string().contains("orders.delay.5s"), "{error}");
    }
}

#[tokio::test]
async fn the_count_travels_between_processes_with_messages_that_look_alike() {
    let rabbit = Rabbit::shared().await;
    rabbit.declare_quorum("orders").await;
    let settings = "retry = { in_process = [], delayed = ['1h', '2h'] }";
    rabbit.publish_many("orders", ["fail"; 4]).await;

    // Each attempt has two new processes, and the test ends each wait by moving the messages to a
    // delay queue that does not keep them.
    let expire_at_once = json!({
        "x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "orders",
    });
    for (attempt, next) in [(1, "orders.delay.3600s"), (2, "orders.delay.7200s"), (3, "orders.dlq")]
    {
        let mut replicas = [worker(&rabbit, settings), worker(&rabbit, settings)];
        until_ready(&rabbit, next, 4).await;
        eventually("all are acked", || async { rabbit.unacked().await == 0 }).await;
        let mut calls = Vec::new();
        for replica in &mut replicas {
            replica.kill();
            calls.extend(replica.remaining_lines().await);
        }
        assert_eq!(calls, vec![format!("fail {attempt}"); 4]);
        eventually("they are gone", || async { rabbit.consumers("orders").await == 0 }).await;
        let waiting = rabbit.drain(next).await.into_iter();
        rabbit.declare(&format!("{next}.end"), expire_at_once.clone()).await;
        let waiting = waiting.map(|got| (got.data, got.properties));
        rabbit.publish_many_with("", &format!("{next}.end"), waiting).await;
    }
}
