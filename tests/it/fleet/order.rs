//! A sole consumer keeps its queue's order through slow calls, restarts, cuts and crashes.

use harness::{PATIENCE, Rabbit};
use rabbit_listener::{Broker, Queue};

use super::{audit::*, delay_returns, replica::Program, slow_stretch};
use crate::{
    container::script::*,
    support::{ms, setup},
};

async fn slow_calls_move_no_message(rabbit: &Rabbit, broker: &Broker, queue: Queue) {
    let (script, bodies) = (Script::new(), slow_stretch());
    fill(rabbit, broker, queue.clone(), &bodies).await;

    let _container = script.start(broker, queue).await;

    until_all_handled(rabbit, &bodies, || script.handled.all()).await;
    assert_in_order(&bodies, &script.handled.all());
    let returned = script.calls.all().iter().filter(|call| call.redelivered).count();
    assert_eq!(returned, 0, "the buffer was handed back");
}

#[tokio::test]
async fn slow_calls_keep_the_order_of_a_quorum_queue() {
    let (rabbit, broker) = setup().await;
    slow_calls_move_no_message(&rabbit, &broker, Queue::quorum("q")).await;
}

#[tokio::test]
async fn slow_calls_keep_the_order_of_a_classic_queue() {
    let (rabbit, broker) = setup().await;
    slow_calls_move_no_message(&rabbit, &broker, Queue::classic("q")).await;
}

#[tokio::test]
async fn slow_calls_keep_order_where_the_broker_delays_returns() {
    let (rabbit, broker) = setup().await;
    delay_returns(&rabbit).await;
    slow_calls_move_no_message(&rabbit, &broker, Queue::quorum("q")).await;
}

/// Each round interrupts a fresh backlog twice, with more calls in between than the last round had.
async fn quick_interruptions_keep_order(pause: bool) {
    let ((rabbit, broker), script) = (setup().await, Script::new());
    let container = script.start(&broker, Queue::quorum("q")).await;
    let interrupt = async || {
        if pause {
            container.pause().await;
            container.resume().await;
        } else {
            stop_promptly(&container).await;
            container.start().await.unwrap();
        }
    };
    let bodies = numbered("n", 0..4 * 300);

    for (round, (backlog, calls)) in bodies.chunks(300).zip([0, 1, 5, 20]).enumerate() {
        let (before, end) = (round * 300, (round + 1) * 300);
        script.set_pace(ms(1));
        rabbit.publish_many("q", backlog).await;
        script.handled.at_least(before + 20).await;
        // A slower listener is tempted to take only a part of what came back, and returning that
        // part would put it behind the rest.
        script.set_pace(ms(10));
        interrupt().await;
        script.calls.at_least(end.min(script.calls.len() + calls)).await;
        script.set_pace(ms(100));
        interrupt().await;

        script.set_pace(None);
        until_all_handled(&rabbit, backlog, || script.handled.all()).await;
        assert_in_order(&bodies[..end], &script.handled.all());
    }
}

#[tokio::test]
async fn restarts_in_quick_succession_keep_order() {
    quick_interruptions_keep_order(false).await;
}

#[tokio::test]
async fn pauses_in_quick_succession_keep_order() {
    quick_interruptions_keep_order(true).await;
}

/// The call that waits has a full buffer behind it.
fn hold_in_a_backlog() -> Vec<String> {
    [numbered("n", 0..100), vec!["hold".into()], numbered("n", 100..400)].concat()
}

#[tokio::test]
async fn crashes_in_the_middle_of_a_redelivery_keep_order() {
    let ((rabbit, broker), bodies) = (setup().await, hold_in_a_backlog());
    fill(&rabbit, &broker, Queue::quorum("q"), &bodies).await;
    let mut handled = Vec::new();
    for _ in 0..3 {
        let mut replica = Program::default().spawn(&rabbit.url());
        replica.until_printed(PATIENCE, "begin hold").await;
        replica.kill().await;
        handled.extend(replica.handled());
        // Until the broker has dropped a dead consumer, later messages overtake what it holds.
        until_consumers(&rabbit, "q", 0).await;
    }

    let replica = Program::default().spawn(&rabbit.url());
    replica.release();

    let handled = || [handled.clone(), replica.handled()].concat();
    until_all_handled(&rabbit, &bodies, handled).await;
    assert_in_order(&bodies, &handled());
}

#[tokio::test]
async fn cuts_in_the_middle_of_a_redelivery_keep_order() {
    let ((rabbit, proxy, broker), script) = (proxied().await, Script::new());
    let bodies =
        [numbered("n", 0..100), vec!["unavailable".into()], numbered("n", 100..400)].concat();
    fill(&rabbit, &broker, Queue::quorum("q"), &bodies).await;
    let _container = script.start(&broker, "q").await;
    let failures = || script.called().iter().filter(|body| *body == "unavailable").count();

    for _ in 0..4 {
        let before = failures();
        until_with_none_parked(&rabbit, "the call fails", || failures() > before).await;
        let mut events = broker.events();
        proxy.refuse_new();
        proxy.cut();
        until_consumers(&rabbit, "q", 0).await;
        proxy.accept_new();
        until_recovered(&mut events).await;
    }

    script.release();
    until_all_handled(&rabbit, &bodies, || script.handled.all()).await;
    assert_in_order(&bodies, &script.handled.all());
}
