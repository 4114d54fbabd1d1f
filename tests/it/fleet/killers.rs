//! A message that kills its process is parked alone, and the rest go on at full speed.

use harness::{PATIENCE, Permissions, Rabbit, eventually, eventually_within};
use rabbit_listener::Queue;
use tokio::time::{Instant, sleep};

use super::{
    audit::*,
    delay_returns,
    replica::{Program, Replica},
};
use crate::{
    container::script::{PROMPT, assert_mentions, fill, numbered},
    support::{ms, setup},
};

/// Replicas that are replaced when they die, as an orchestrator would.
struct Fleet {
    url: String,
    program: Program,
    running: Vec<Replica>,
    dead: Vec<Replica>,
}

impl Fleet {
    fn start(url: String, program: Program, size: usize) -> Self {
        let running = (0..size).map(|_| program.spawn(&url)).collect();
        Self { url, program, running, dead: Vec::new() }
    }

    /// In order, as long as one replica consumes at a time.
    fn handled(&self) -> Vec<String> {
        self.dead.iter().chain(&self.running).flat_map(Replica::handled).collect()
    }

    async fn replace_the_dead(&mut self) {
        while let Some(index) = self.running.iter().position(Replica::has_died) {
            let mut replica = self.running.remove(index);
            replica.kill().await;
            let called = replica.printed("begin");
            let aborted = called.iter().any(|line| line.starts_with("abort"));
            assert!(aborted, "it died of something else: {called:?}");
            self.dead.push(replica);
            self.running.push(self.program.spawn(&self.url));
        }
        let crashes = self.dead.len();
        assert!(crashes <= 10, "it is not parked after {crashes} crashes");
    }

    /// Runs until the killer is parked and `innocents` are handled, and returns the killer's error.
    async fn outlast_the_killer(&mut self, rabbit: &Rabbit, innocents: &[String]) -> String {
        let (mut error, mut progress) = (None, (0, Instant::now()));
        loop {
            self.replace_the_dead().await;
            let handled = self.handled();
            let left = missing(innocents, &handled).len();
            assert_none_parked(rabbit, "neighbour").await;
            for (body, reason) in take_parked(rabbit, "q").await {
                assert!(body.starts_with("abort"), "an innocent is parked: {reason}");
                error = Some(reason);
            }
            if let (0, Some(error)) = (left, &error) {
                return error.clone();
            }
            if progress.0 != handled.len() + self.dead.len() {
                progress = (handled.len() + self.dead.len(), Instant::now());
            }
            assert!(progress.1.elapsed() < PATIENCE, "stuck with {left} left; parked: {error:?}");
            sleep(ms(50)).await;
        }
    }
}

async fn publish_with_a_killer(rabbit: &Rabbit, innocents: &[String]) {
    let mut bodies = innocents.to_vec();
    bodies.insert(innocents.len() / 3, "abort".to_owned());
    rabbit.publish_many("q", bodies).await;
}

/// Puts a killer among 249 others, and returns those and the order in which they were handled.
async fn is_parked_alone(
    rabbit: &Rabbit,
    program: Program,
    replicas: usize,
) -> (Vec<String>, Vec<String>) {
    let innocents = keyed(249, 8);
    publish_with_a_killer(rabbit, &innocents).await;
    let mut fleet = Fleet::start(rabbit.url(), program, replicas);

    assert_mentions(fleet.outlast_the_killer(rabbit, &innocents).await, "crash");

    for queue in rabbit.list_queues().await {
        let expires =
            queue.name.starts_with("q.crashes") && !queue.arguments["x-expires"].is_null();
        assert!(expires || ["q", "q.dlq"].contains(&&*queue.name), "{queue:?} is left for good");
    }
    (innocents, fleet.handled())
}

async fn with_queue(queue: Queue) -> Rabbit {
    let (rabbit, broker) = setup().await;
    broker.declare(queue).await.unwrap();
    rabbit
}

#[tokio::test]
async fn a_sole_consumer_of_a_quorum_queue_parks_a_killer_alone_and_keeps_order() {
    let rabbit = with_queue(Queue::quorum("q")).await;
    let (innocents, handled) = is_parked_alone(&rabbit, Program::default(), 1).await;
    assert_in_order(&innocents, &handled);
}

#[tokio::test]
async fn a_sole_consumer_of_a_classic_queue_parks_a_killer_alone_and_keeps_order() {
    let rabbit = with_queue(Queue::classic("q")).await;
    let (innocents, handled) = is_parked_alone(&rabbit, Program::default(), 1).await;
    assert_in_order(&innocents, &handled);
}

#[tokio::test]
async fn a_single_active_consumer_parks_a_killer_alone_and_keeps_the_order_of_keys() {
    let rabbit = with_queue(Queue::quorum("q").single_active_consumer()).await;
    let program = Program::with("in_flight = 8").shaped("keyed");
    let (innocents, handled) = is_parked_alone(&rabbit, program, 1).await;
    assert_in_key_order(&innocents, &handled);
}

#[tokio::test]
async fn three_replicas_park_a_killer_alone_from_a_quorum_queue() {
    is_parked_alone(&with_queue(Queue::quorum("q")).await, Program::default(), 3).await;
}

#[tokio::test]
async fn three_concurrent_replicas_park_a_killer_alone_from_a_quorum_queue() {
    is_parked_alone(&with_queue(Queue::quorum("q")).await, Program::with("in_flight = 8"), 3).await;
}

#[tokio::test]
async fn three_concurrent_replicas_park_a_killer_alone_from_a_classic_queue() {
    let rabbit = with_queue(Queue::classic("q")).await;
    is_parked_alone(&rabbit, Program::with("in_flight = 8"), 3).await;
}

#[tokio::test]
async fn a_killer_is_parked_alone_where_the_broker_delays_returns() {
    let rabbit = with_queue(Queue::quorum("q")).await;
    delay_returns(&rabbit).await;
    // Fresh messages overtake the delayed ones, and make each new process look safe to widen.
    let innocents = numbered("take 5", 0..1500);
    publish_with_a_killer(&rabbit, &innocents[..30]).await;
    rabbit.publish_many("q", &innocents[30..]).await;

    let mut fleet = Fleet::start(rabbit.url(), Program::with("prefetch = 100"), 1);

    assert_mentions(fleet.outlast_the_killer(&rabbit, &innocents).await, "crash");
}

#[tokio::test]
async fn another_container_in_the_process_is_not_blamed_for_a_killer() {
    let (rabbit, broker) = setup().await;
    let (beside, behind) = (numbered("take 2000", 0..2), numbered("n", 0..2));
    fill(&rabbit, &broker, Queue::quorum("neighbour"), &beside).await;
    broker.declare(Queue::quorum("q")).await.unwrap();
    publish_with_a_killer(&rabbit, &behind).await;

    let mut fleet = Fleet::start(rabbit.url(), Program::default().shaped("neighbour"), 1);

    assert_mentions(fleet.outlast_the_killer(&rabbit, &[beside, behind].concat()).await, "crash");
}

#[tokio::test]
async fn a_user_who_may_declare_nothing_parks_a_killer_alone_from_someone_elses_queue() {
    let (rabbit, innocents) = (Rabbit::shared().await, numbered("n", 0..249));
    rabbit.declare_quorum("q").await;
    rabbit.declare_quorum("q.dlq").await;
    publish_with_a_killer(&rabbit, &innocents).await;
    let permissions = Permissions { configure: "^$", ..Permissions::ALL };
    let user = rabbit.add_user("service", "secret", permissions).await;

    let mut fleet = Fleet::start(user.url, Program::with("in_flight = 8"), 1);
    fleet.outlast_the_killer(&rabbit, &innocents).await;
}

#[tokio::test]
async fn a_user_who_may_not_make_marks_parks_a_killer_alone_by_its_count() {
    let (ours, theirs) = (Queue::quorum("q"), Queue::quorum("q").plain());
    for (queue, configure) in [(ours, r"^q(\.dlq)?$"), (theirs.single_active_consumer(), r"\.dlq$")]
    {
        let (rabbit, innocents) = (with_queue(queue).await, numbered("n", 0..249));
        publish_with_a_killer(&rabbit, &innocents).await;
        let permissions = Permissions { configure, ..Permissions::ALL };
        let user = rabbit.add_user("service", "secret", permissions).await;

        let mut fleet = Fleet::start(user.url, Program::default(), 1);
        fleet.outlast_the_killer(&rabbit, &innocents).await;

        assert_in_order(&innocents, &fleet.handled());
        let warns = |line: &String| line.contains(" WARN ") && line.contains("q.crashes");
        assert!(fleet.running[0].lines().iter().any(warns));
    }
}

#[tokio::test]
async fn a_user_who_may_not_publish_rejects_a_killer_alone_by_its_count() {
    let queue = Queue::quorum("q")
        .argument("x-dead-letter-exchange", "")
        .argument("x-dead-letter-routing-key", "q.dlq");
    let (rabbit, innocents) = (with_queue(queue).await, numbered("n", 0..20));
    rabbit.declare_quorum("q.dlq").await;
    publish_with_a_killer(&rabbit, &innocents).await;
    let permissions = Permissions { write: "^$", ..Permissions::ALL };
    let user = rabbit.add_user("service", "secret", permissions).await;

    let mut fleet = Fleet::start(user.url, Program::default().shaped("rejecting"), 1);

    let start = Instant::now();
    while !missing(&innocents, &fleet.handled()).is_empty() || rabbit.ready("q.dlq").await == 0 {
        assert!(start.elapsed() < 2 * PATIENCE, "the killer is still there");
        fleet.replace_the_dead().await;
        sleep(ms(50)).await;
    }
    assert_eq!(rabbit.drain_text("q.dlq").await, ["abort"]);
}

#[tokio::test]
async fn identical_messages_that_run_beside_a_killer_are_not_parked_and_no_mark_is_left() {
    let rabbit = with_queue(Queue::quorum("q")).await;
    rabbit.publish_many("q", [["take 300"; 6].as_slice(), &["abort"]].concat()).await;
    let mut fleet = Fleet::start(rabbit.url(), Program::with("in_flight = 8"), 1);

    fleet.outlast_the_killer(&rabbit, &[]).await;

    eventually("all six are handled", || async { fleet.handled().len() >= 6 }).await;
    assert_none_parked(&rabbit, "q").await;
    eventually("the marks are gone", || async { rabbit.list_queues().await.len() == 2 }).await;
}

#[tokio::test]
async fn a_message_that_kills_at_its_retry_or_in_the_key_function_is_parked_alone() {
    for (killer, program) in [
        ("abort on retry", Program::default()),
        ("abort on second call", Program::default()),
        ("abort in key", Program::with("in_flight = 8").shaped("keyed")),
    ] {
        let (rabbit, innocents) = (with_queue(Queue::quorum("q")).await, keyed(20, 4));
        rabbit
            .publish_many("q", [&innocents[..9], &[killer.into()], &innocents[9..]].concat())
            .await;
        let mut fleet = Fleet::start(rabbit.url(), program, 1);
        assert_mentions(fleet.outlast_the_killer(&rabbit, &innocents).await, "crash");
    }
}

#[tokio::test]
async fn a_suspect_that_hangs_alone_holds_up_its_process_only_until_it_is_overdue() {
    let (rabbit, program) =
        (with_queue(Queue::quorum("q")).await, Program::default().shaped("neighbour"));
    rabbit.declare_quorum("neighbour").await;
    rabbit.publish("q", "hold").await;
    for _ in 0..5 {
        let mut replica = program.spawn(&rabbit.url());
        replica.until_printed(PATIENCE, "begin hold").await;
        replica.kill().await;
    }
    let replica = program.spawn(&rabbit.url());
    replica.until_printed(PATIENCE, "begin hold").await;
    assert!(rabbit.list_queues().await.iter().any(|queue| queue.name.ends_with(".alone")));

    rabbit.publish("neighbour", "tea").await;

    replica.until_printed(2 * PATIENCE, "end tea").await;
}

/// One call at a time would need twice this wait to get through what was running at a crash.
async fn until_full_speed(replica: &Replica) {
    let what = "64 calls run at once";
    eventually_within(PROMPT, what, || async { replica.most_at_once() >= 64 }).await;
}

async fn full_speed_returns_after_a_killer(queue: Queue) {
    let rabbit = with_queue(queue).await;
    let bodies = [numbered("take 500", 0..2), vec!["abort".into()], numbered("take 500", 2..100)];
    rabbit.publish_many("q", bodies.concat()).await;
    let mut fleet = Fleet::start(rabbit.url(), Program::with("in_flight = 64"), 1);
    fleet.outlast_the_killer(&rabbit, &[]).await;
    fleet.replace_the_dead().await;

    rabbit.publish_many("q", numbered("hold", 0..64)).await;

    until_full_speed(&fleet.running[0]).await;
}

#[tokio::test]
async fn full_speed_returns_once_a_killer_is_parked_from_a_quorum_queue() {
    full_speed_returns_after_a_killer(Queue::quorum("q")).await;
}

#[tokio::test]
async fn full_speed_returns_once_a_killer_is_parked_from_a_classic_queue() {
    full_speed_returns_after_a_killer(Queue::classic("q")).await;
}

#[tokio::test]
async fn three_quick_kills_from_outside_do_not_slow_a_concurrent_listener() {
    let (rabbit, program) = (with_queue(Queue::quorum("q")).await, Program::with("in_flight = 64"));
    rabbit.publish_many("q", numbered("take 1000", 0..2000)).await;
    for _ in 0..3 {
        let mut replica = program.spawn(&rabbit.url());
        until_full_speed(&replica).await;
        replica.kill().await;
    }

    until_full_speed(&program.spawn(&rabbit.url())).await;

    assert_none_parked(&rabbit, "q").await;
}
