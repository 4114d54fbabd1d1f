//! Listeners that call a service which limits them.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use harness::{Permissions, Rabbit, eventually, throughout};
use rabbit_listener::{
    ContainerBuilder, ContainerSettings, Delivery, ErrorKind, Failure, ListenerContainer, Queue,
    RateLimit, RetryPolicy, State,
};

use super::{distinct, numbers, text, until_ready};
use crate::support::{Seen, builder, connect, ms, setup};

const SECOND: Duration = ms(1000);
const HOUR: Duration = ms(3_600_000);

/// Allows 20 calls in any second, and bans its caller for 3 s after the fortieth.
#[derive(Default)]
struct Api {
    recent: VecDeque<Instant>,
    banned_until: Option<Instant>,
    served: Vec<String>,
    refusals: usize,
}

impl Api {
    /// Fails with its Retry-After.
    fn call(&mut self, request: String) -> Result<(), Duration> {
        let now = Instant::now();
        self.recent.retain(|&at| now - at < SECOND);
        let full = (self.recent.len() == 20).then(|| self.recent[0] + SECOND);
        if let Some(until) = self.banned_until.max(full).filter(|&until| until > now) {
            self.refusals += 1;
            return Err(until - now);
        }
        self.recent.push_back(now);
        self.served.push(request);
        if self.served.len() == 40 {
            self.banned_until = Some(now + 3 * SECOND);
        }
        Ok(())
    }
}

async fn call_api(State(api): State<Arc<Mutex<Api>>>, request: String) -> Result<(), Failure> {
    let answer = api.lock().unwrap().call(request);
    tokio::time::sleep(ms(30)).await;
    answer.map_err(|wait| Failure::throttled(wait, "429 Too Many Requests"))
}

#[tokio::test]
async fn a_rate_limit_and_a_throttle_get_every_message_through_an_api_that_limits_and_bans() {
    let (rabbit, broker) = setup().await;
    let api = Arc::new(Mutex::new(Api::default()));
    let container = builder(&broker).queue(Queue::quorum("orders")).in_flight(16);
    let container = container.rate_limit(RateLimit::per_second(20)).state(api.clone());
    let container = container.retry(RetryPolicy::no_retries()).handler(call_api);
    let container = container.start().await.unwrap();
    rabbit.publish_many("orders", numbers(0..150)).await;

    eventually("all are served", || async {
        assert!(container.health().is_ready());
        api.lock().unwrap().served.len() == 150
    })
    .await;

    let cause = container.health().queues.remove(0).last_error.unwrap().error;
    assert!(cause.contains("throttled") && cause.contains("429"), "{cause}");
    let api = api.lock().unwrap();
    assert_eq!(distinct(api.served.clone()).len(), 150);
    assert!((1..=20).contains(&api.refusals), "{} refusals", api.refusals);
}

type Calls = Seen<(String, Instant)>;

/// Its first call answers as its body asks: `throttled` or `retry_after`, and milliseconds.
async fn obey(State(calls): State<Calls>, delivery: Delivery) -> Result<(), Failure> {
    let body = text(&delivery);
    let first = calls.all().iter().all(|(earlier, _)| *earlier != body);
    calls.push((body.clone(), Instant::now()));
    match body.split_once(' ').filter(|_| first) {
        Some(("throttled", wait)) => Err(Failure::throttled(ms(wait.parse()?), "not now")),
        Some((_, wait)) => Err(Failure::retry_after(ms(wait.parse()?), "not now")),
        None => Ok(()),
    }
}

async fn start(container: ContainerBuilder, queue: &str, calls: &Calls) -> ListenerContainer {
    let container = container.queue(Queue::quorum(queue)).state(calls.clone());
    container.handler(obey).start().await.unwrap()
}

#[tokio::test]
async fn a_throttle_holds_every_worker_of_its_queue_and_no_other_queue_and_no_stop() {
    let ((rabbit, broker), calls) = (setup().await, Calls::new());
    let container = start(builder(&broker).consumers(3).in_flight(4), "orders", &calls).await;
    container.add_queue(Queue::classic("mail")).await.unwrap();
    rabbit.publish("orders", "throttled 3600000").await;
    eventually("it is throttled", || async { container.health().queues[0].last_error.is_some() })
        .await;

    rabbit.publish_many("orders", numbers(0..30)).await;
    rabbit.publish("mail", "letter").await;
    calls.at_least(2).await;
    throughout(ms(500), "orders wait", || async { calls.len() == 2 }).await;

    assert!(container.health().is_ready());
    assert!(container.stop_within(HOUR).await.is_clean());
    until_ready(&rabbit, "orders", 31).await;
}

#[tokio::test]
async fn a_throttled_message_keeps_its_place() {
    let ((rabbit, broker), calls) = (setup().await, Calls::new());
    let _container = start(builder(&broker), "orders", &calls).await;
    rabbit.publish_many("orders", ["1", "throttled 700", "2"]).await;

    let (order, times): (Vec<_>, Vec<_>) = calls.at_least(4).await.into_iter().unzip();
    assert_eq!(order, ["1", "throttled 700", "throttled 700", "2"]);
    assert!(times[2] - times[1] >= ms(700));
}

#[tokio::test]
async fn a_batch_that_has_had_to_wait_is_called_again_whole() {
    let ((rabbit, broker), batches) = (setup().await, Seen::new());
    broker.declare(Queue::quorum("orders")).await.unwrap();
    rabbit.publish_many("orders", numbers(0..20)).await;
    let answer = async |State(batches): State<Seen<Vec<String>>>, batch: Vec<String>| {
        batches.push(batch);
        match batches.len() {
            1 => Err(Failure::throttled(ms(100), "429")),
            2 => Err(Failure::unavailable("503")),
            _ => Ok(()),
        }
    };
    let container = builder(&broker).queue("orders").batch(10, HOUR).state(batches.clone());
    let _container = container.batch_handler(answer).start().await.unwrap();

    assert_eq!(batches.at_least(4).await, [0..10, 0..10, 0..10, 10..20].map(numbers));
}

#[tokio::test]
async fn containers_share_a_limit_which_retries_obey_and_which_can_change() {
    let ((rabbit, broker), calls) = (setup().await, Calls::new());
    let limit = RateLimit::new(1, HOUR);
    let limited = || builder(&broker).rate_limit(limit.clone()).call_timeout(ms(200));
    let _orders = start(limited(), "orders", &calls).await;
    let _refunds = start(limited(), "refunds", &calls).await;
    rabbit.publish("orders", "retry_after 0").await;
    calls.at_least(1).await;
    rabbit.publish_many("orders", numbers(0..10)).await;
    rabbit.publish_many("refunds", numbers(10..20)).await;
    throughout(ms(500), "one call is all", || async { calls.len() == 1 }).await;

    assert_eq!(limit.set(0, SECOND).unwrap_err().kind(), ErrorKind::InvalidSettings);
    let changed = Instant::now();
    limit.set(10, SECOND).unwrap();

    let calls = calls.at_least(22).await;
    assert!(calls[21].1 - changed >= 2 * SECOND, "more than 10 a second");
    assert!(calls[..12].iter().filter(|(body, _)| body.len() == 2).count() >= 2, "refunds starved");
}

#[tokio::test]
async fn waiting_for_a_permit_hoards_nothing_grows_no_pool_and_holds_up_no_stop() {
    let ((rabbit, broker), calls) = (setup().await, Calls::new());
    let settings = "consumers = '1-8'\nin_flight = 64\nrate_limit = '4/s'";
    let settings: ContainerSettings = toml::from_str(settings).unwrap();
    let limit = settings.rate_limit.clone().unwrap();
    let container = start(builder(&broker).settings(settings), "orders", &calls).await;
    rabbit.publish_many("orders", numbers(0..1000)).await;

    calls.at_least(8).await;
    assert!(rabbit.unacked().await <= 8);
    assert_eq!(container.health().queues[0].wanted_workers, 1);

    limit.set(1, HOUR).unwrap();
    assert!(container.stop_within(HOUR).await.is_clean());
    until_ready(&rabbit, "orders", 1000 - calls.len()).await;
}

#[tokio::test]
async fn an_asked_wait_far_below_the_policys_step_is_kept() {
    let ((rabbit, broker), calls) = (setup().await, Calls::new());
    let policy = RetryPolicy::default().delayed([HOUR]);
    let _container = start(builder(&broker).retry(policy), "orders", &calls).await;

    for (count, wait) in [(2, 300), (4, 1000)] {
        rabbit.publish("orders", format!("retry_after {wait}")).await;
        let calls = calls.at_least(count).await;
        // The broker's clock counts whole milliseconds.
        assert!(calls[count - 1].1 - calls[count - 2].1 >= ms(wait - 1));
    }
}

#[tokio::test]
async fn a_long_asked_wait_is_spent_on_the_broker_unless_order_is_kept() {
    let ((rabbit, broker), calls) = (setup().await, Calls::new());
    let _concurrent = start(builder(&broker).in_flight(2), "mail", &calls).await;
    let ordered = start(builder(&broker), "orders", &calls).await;

    rabbit.publish("mail", "retry_after 300000").await;
    rabbit.publish("orders", "retry_after 300001").await;

    until_ready(&rabbit, "mail.delay.320s", 1).await;
    eventually("health gives the wait", || async {
        let trouble = ordered.health().queues.remove(0).last_error;
        trouble.is_some_and(|trouble| trouble.error.contains("for 300.001s"))
    })
    .await;
}

#[tokio::test]
async fn an_asked_wait_is_spent_in_process_by_a_user_who_may_not_create_its_queue() {
    let (rabbit, calls) = (Rabbit::shared().await, Calls::new());
    let configure = r"^orders(\.dlq|\.delay\.3600s)?$";
    let user = rabbit.add_user("app", "pw", Permissions { configure, ..Permissions::ALL }).await;
    let container = builder(&connect(user.url).await).retry(RetryPolicy::default().delayed([HOUR]));
    let _container = start(container, "orders", &calls).await;

    rabbit.publish("orders", "retry_after 1000").await;

    let calls = calls.at_least(2).await;
    assert!(calls[1].1 - calls[0].1 >= SECOND);
}
