//! A listener that is slow or stuck leaves the backlog to other replicas.

use std::time::Duration;

use harness::{Rabbit, eventually_within};
use rabbit_listener::{ListenerContainer, Queue};

use super::audit::*;
use crate::{
    container::script::*,
    support::{connect, ms},
};

const BACKLOG: usize = 200;
/// At a second for each call, a slow listener needs over three times this for the backlog.
const MINUTE: Duration = Duration::from_secs(60);

async fn replica(rabbit: &Rabbit, script: &Script, in_flight: usize) -> ListenerContainer {
    let broker = connect(rabbit.url()).await;
    script.on(&broker, Queue::quorum("q")).in_flight(in_flight).start().await.unwrap()
}

/// Quick calls earn a listener a wide prefetch.
async fn prove_fast(rabbit: &Rabbit, scripts: &[&Script]) {
    let bodies = numbered("quick", 0..400);
    rabbit.publish_many("q", &bodies).await;
    let handled = || scripts.iter().flat_map(|script| script.handled.all()).collect();
    until_all_handled(rabbit, &bodies, handled).await;
}

#[derive(Clone, Copy, PartialEq)]
enum Rival {
    FromTheStart,
    JoinsLater,
}

async fn the_rival_gets_most_of_the_backlog(rival: Rival, fast_at_first: bool) {
    let (rabbit, slow, fast) = (Rabbit::shared().await, Script::new(), Script::new());
    let mut running = vec![replica(&rabbit, &slow, 1).await];
    if rival == Rival::FromTheStart {
        running.push(replica(&rabbit, &fast, 1).await);
    }
    if fast_at_first {
        prove_fast(&rabbit, &[&slow, &fast]).await;
    }
    let (bodies, before) = (numbered("n", 0..BACKLOG), slow.calls.len());

    slow.set_pace(ms(1000));
    rabbit.publish_many("q", &bodies).await;
    if rival == Rival::JoinsLater {
        slow.calls.at_least(before + 2).await;
        running.push(replica(&rabbit, &fast, 1).await);
    }

    let handled = || [slow.handled.all(), fast.handled.all()].concat();
    let done = || async { missing(&bodies, &handled()).is_empty() };
    eventually_within(MINUTE, "the backlog is handled", done).await;
    let kept = slow.calls.len() - before;
    assert!(kept <= BACKLOG / 5, "the slow listener kept {kept}");
}

#[tokio::test]
async fn a_slow_listener_leaves_the_backlog_to_its_rival() {
    the_rival_gets_most_of_the_backlog(Rival::FromTheStart, false).await;
}

#[tokio::test]
async fn a_slow_listener_leaves_the_backlog_to_a_rival_that_joins_later() {
    the_rival_gets_most_of_the_backlog(Rival::JoinsLater, false).await;
}

#[tokio::test]
async fn a_listener_that_turns_slow_leaves_the_backlog_to_its_rival() {
    the_rival_gets_most_of_the_backlog(Rival::FromTheStart, true).await;
}

#[tokio::test]
async fn a_listener_that_turns_slow_leaves_the_backlog_to_a_rival_that_joins_later() {
    the_rival_gets_most_of_the_backlog(Rival::JoinsLater, true).await;
}

async fn the_rival_gets_all_but_the_calls_that_hang(rival: Rival, in_flight: usize) {
    let (rabbit, stuck, free) = (Rabbit::shared().await, Script::new(), Script::new());
    free.release();
    let mut running = vec![replica(&rabbit, &stuck, in_flight).await];
    prove_fast(&rabbit, &[&stuck]).await;
    if rival == Rival::FromTheStart {
        running.push(replica(&rabbit, &free, in_flight).await);
    }
    let (bodies, before) = (numbered("hold", 0..BACKLOG), stuck.calls.len());

    rabbit.publish_many("q", &bodies).await;
    stuck.calls.at_least(before + in_flight).await;
    if rival == Rival::JoinsLater {
        running.push(replica(&rabbit, &free, in_flight).await);
    }

    let (hanging, rest) = (stuck.called().split_off(before), missing(&bodies, &stuck.called()));
    let shared = || async { missing(&rest, &free.handled.all()).is_empty() };
    eventually_within(MINUTE, "the rival has handled the rest", shared).await;
    assert_eq!(missing(&hanging, &free.called()), hanging, "a running message went back");
    stuck.release();
    until_all_handled(&rabbit, &hanging, || stuck.handled.all()).await;
}

#[tokio::test]
async fn a_call_that_hangs_leaves_everything_else_to_a_rival() {
    the_rival_gets_all_but_the_calls_that_hang(Rival::FromTheStart, 1).await;
}

#[tokio::test]
async fn a_call_that_hangs_leaves_everything_else_to_a_rival_that_joins_later() {
    the_rival_gets_all_but_the_calls_that_hang(Rival::JoinsLater, 1).await;
}

#[tokio::test]
async fn concurrent_calls_that_hang_leave_everything_else_to_a_rival_that_joins_later() {
    the_rival_gets_all_but_the_calls_that_hang(Rival::JoinsLater, 4).await;
}
