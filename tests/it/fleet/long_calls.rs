//! Calls that take long are reported and left to run, and no reply of the broker makes them longer.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use harness::{PATIENCE, eventually, eventually_within, throughout};
use rabbit_listener::{Delivery, Failure, ListenerContainer, Queue};
use tokio::time::timeout;

use super::{audit::*, replica::Program};
use crate::{
    container::script::*,
    support::{ms, setup},
};

#[tokio::test]
async fn a_call_far_longer_than_usual_shows_in_the_log_and_in_health_and_is_not_aborted() {
    let (rabbit, broker) = setup().await;
    let bodies = [numbered("n", 0..50), vec!["hold".into()]].concat();
    fill(&rabbit, &broker, Queue::quorum("q"), &bodies).await;
    let replica = Program::default().spawn(&rabbit.url());
    replica.until_printed(PATIENCE, "begin hold").await;

    assert_mentions(replica.until_printed(ms(60_000), "health Stalled").await, "call");
    let warns = |line: &String| line.contains(" WARN ") && line.contains("call");
    eventually("a warning is logged", || async { replica.lines().iter().any(warns) }).await;

    replica.release();
    until_all_handled(&rabbit, &bodies, || replica.handled()).await;
    assert_eq!(replica.printed("begin"), bodies);
    eventually("it is healthy again", || async {
        replica.printed("health").last().is_some_and(|health| health.starts_with("Consuming"))
    })
    .await;
}

#[tokio::test]
async fn a_listener_whose_calls_are_always_long_stays_ready() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    // One has no call to compare with, and the other's long call is under ten times its usual ones.
    fill(&rabbit, &broker, Queue::quorum("first"), ["hold"]).await;
    fill(&rabbit, &broker, Queue::quorum("q"), ["take 5000", "hold"]).await;
    let containers = [script.start(&broker, "first").await, script.start(&broker, "q").await];
    script.calls.at_least(3).await;

    throughout(ms(33_000), "both are ready", || async {
        containers.iter().all(|container| container.health().is_ready())
    })
    .await;

    script.release();
    assert_eq!(script.handled.at_least(3).await, ["take 5000", "hold", "hold"]);
}

/// On RabbitMQ 4.3 the timeout does not count towards the delivery limit, so the broker would never
/// end this.
#[tokio::test]
async fn a_call_that_outlasts_the_consumer_timeout_three_times_is_parked() {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let queue = Queue::quorum("q").argument("x-consumer-timeout", 2000);
    fill(&rabbit, &broker, queue.clone(), ["linger", "tea"]).await;
    let _container = script.start(&broker, queue).await;

    eventually_within(2 * PATIENCE, "it is parked", || async {
        let calls = script.called().iter().filter(|body| *body == "linger").count();
        assert!(calls <= 3, "it has had {calls} calls");
        rabbit.ready("q.dlq").await > 0
    })
    .await;

    script.until_handled("tea").await;
    assert_eq!(rabbit.drain_text("q.dlq").await, ["linger"]);
}

#[tokio::test]
async fn a_message_that_waits_out_an_outage_is_not_parked_for_the_consumer_timeout() {
    static TIMEOUTS: AtomicU32 = AtomicU32::new(0);
    async fn connect(delivery: Delivery) -> Result<(), Failure> {
        if timeout(ms(800), delivery.cancelled()).await.is_ok() {
            TIMEOUTS.fetch_add(1, Relaxed);
        }
        Err(Failure::unavailable("the database is down"))
    }
    let (rabbit, broker) = setup().await;
    let queue = Queue::quorum("q").argument("x-consumer-timeout", 2000);
    fill(&rabbit, &broker, queue.clone(), ["tea"]).await;
    let builder = ListenerContainer::builder(&broker).queue(queue);
    let _container = builder.handler(connect).start().await.unwrap();

    eventually_within(3 * PATIENCE, "four calls have met the timeout", || async {
        assert_none_parked(&rabbit, "q").await;
        TIMEOUTS.load(Relaxed) >= 4
    })
    .await;
}

async fn a_call_ends_without(reply: &str, prefetch: Option<u16>) {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let first = if prefetch.is_some() { "take 1000" } else { "take 20" };
    let bodies = [vec![first.to_owned()], numbered("take 20", 0..20)].concat();
    let mut builder = script.on(&broker, Queue::quorum("q"));
    if let Some(prefetch) = prefetch {
        builder = builder.prefetch(prefetch);
    }
    let _container = builder.start().await.unwrap();
    let held = proxy.stall_before_receiving(reply);
    rabbit.publish_many("q", &bodies).await;

    // A worker need not change its prefetch at all.
    let done = || script.handled.len() == bodies.len();
    eventually("the reply is held, or all are done", || async { held.has_fired() || done() }).await;
    let what = format!("the running call ends without {reply}");
    eventually_within(PROMPT, &what, || async { script.handled.len() == script.calls.len() }).await;

    proxy.resume();
    until_all_handled(&rabbit, &bodies, || script.handled.all()).await;
}

#[tokio::test]
async fn a_running_call_goes_on_while_the_broker_is_slow_to_change_the_prefetch() {
    for reply in ["basic.cancel-ok", "basic.consume-ok", "basic.qos-ok"] {
        a_call_ends_without(reply, Some(20)).await;
        a_call_ends_without(reply, None).await;
    }
}
