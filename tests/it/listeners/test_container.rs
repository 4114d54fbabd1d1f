use std::time::Duration;

use rabbit_listener::{
    Delivery, Destination, Exhausted, Failure, MessageListener, Publisher, RetryPolicy, testing,
};

use super::*;
use crate::support::ms;

struct Fails(Failure);

#[rabbit_listener::async_trait]
impl MessageListener for Fails {
    async fn on_message(&self, _: &Delivery) -> Result<(), Failure> {
        Err(self.0.clone())
    }
}

async fn failing(failure: Failure, policy: RetryPolicy) -> Report {
    let builder = testing::builder().queue(QUEUE).retry(policy).listener(Fails(failure));
    deliver(builder, Message::text("body")).await
}

#[tokio::test(start_paused = true)]
async fn hours_of_retries_run_on_the_paused_clock_and_end_in_the_parked_copy() {
    let hour = Duration::from_secs(3600);
    let report =
        failing(Failure::retry("down"), RetryPolicy::default().delayed([hour, hour])).await;
    assert_parked(&report, 6, "down");
    assert_eq!(report.elapsed, 2 * hour + ms(2100));
    let copy = report.parked.unwrap();
    assert_eq!(copy.body(), b"body");
    assert_eq!(copy.headers().get_str("x-exception-message"), Some("down"));
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_failure_is_reported_with_its_fate() {
    let discard = RetryPolicy::no_retries().then(Exhausted::Discard);
    let cases = [
        (Failure::permanent("no"), RetryPolicy::default(), Fate::Parked),
        (Failure::reject("no"), RetryPolicy::default(), Fate::Rejected),
        (Failure::requeue("no"), RetryPolicy::default(), Fate::Requeued),
        (Failure::unavailable("no"), RetryPolicy::default(), Fate::Waiting),
        (Failure::retry("no"), discard, Fate::Discarded),
    ];
    for (failure, policy, fate) in cases {
        let report = failing(failure, policy).await;
        assert_eq!((report.fate, report.error.as_deref()), (fate, Some("no")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_hangs_meets_the_call_timeout() {
    let builder = testing::builder().call_timeout(ms(30_000)).handler(std::future::pending::<()>);
    assert_parked(&deliver(builder, Message::default()).await, 4, "timed out");
}

#[tokio::test]
async fn the_builder_for_tests_cannot_be_started() {
    let started = Probe::new().attach(testing::builder().queue(QUEUE)).start().await;
    assert_eq!(started.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn on_the_normal_clock_the_waits_are_skipped() {
    let hour = Duration::from_secs(3600);
    let report = failing(Failure::retry("down"), RetryPolicy::default().delayed([hour])).await;
    assert_parked(&report, 5, "down");
    assert!(report.elapsed >= hour + ms(2100));
    let throttled = failing(Failure::throttled(ms(60_000), "no"), RetryPolicy::default()).await;
    assert_eq!(throttled.fate, Fate::Waiting);
}

#[tokio::test]
async fn what_a_listener_sends_is_kept_whichever_publisher_it_uses() {
    async fn both(State(own): State<Publisher>, given: Publisher) -> Result<(), Failure> {
        own.send(None, Message::text("first")).await?;
        given.send(Destination::topic("t"), Message::text("second")).await?;
        Ok(())
    }
    let broker = testing::TestBroker::new();
    let builder = builder(&broker).state(broker.publisher().with_destination("next"));
    let container = TestContainer::new(builder.handler(both)).unwrap();

    container.deliver(Message::default()).await;

    let sent = container.take_sent();
    let sent = Vec::from_iter(sent.iter().map(|it| (it.destination.clone(), it.message.body())));
    assert_eq!(sent, [("next".into(), &b"first"[..]), (Destination::topic("t"), b"second")]);
    assert!(broker.take_sent().is_empty());
}

#[tokio::test]
async fn a_test_broker_refuses_what_a_real_one_cannot_take_and_all_that_needs_one() {
    let broker = testing::TestBroker::new();
    let publisher = broker.publisher();
    let too_long = publisher.send("q".repeat(256), Message::default()).await;
    assert_eq!(too_long.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert!(broker.take_sent().is_empty());

    let request = publisher.request("q", Message::default()).await;
    assert_eq!((request.unwrap_err().kind(), broker.take_sent().len()), (ErrorKind::Timeout, 1));
    assert_eq!(broker.queue_info("q").await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(broker.parked("q").replay().await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_built_delivery_says_what_it_was_given() {
    let (broker, message) = (testing::TestBroker::new(), Message::text("one"));
    let plain = testing::delivery(message.clone()).build();
    assert_eq!((plain.routing_key(), plain.attempt(), plain.redelivered()), ("test", 1, false));
    assert!(plain.id().is_some() && !plain.is_cancelled());

    let built = testing::delivery(message.with_destination(Destination::topic("a.b")));
    let late = built.queue("q").attempt(3).delivery_count(2).cancelled().broker(&broker).build();
    assert_eq!((late.queue(), late.routing_key(), late.attempt()), ("q", "a.b", 3));
    assert!(late.redelivered() && late.delivery_count() == 2 && late.is_cancelled());
    late.publisher().send("next", late.message().clone()).await.unwrap();
    assert_eq!(broker.take_sent()[0].message.body(), b"one");
}

#[tokio::test]
async fn a_setter_wins_over_settings_before_it_or_after() {
    let file = || toml::from_str("queues = ['file']\nretry.in_process = ['1ms']").unwrap();
    let set = |builder: ContainerBuilder| builder.retry(RetryPolicy::no_retries());
    for builder in
        [set(testing::builder()).settings(file()), set(testing::builder().settings(file()))]
    {
        let name_queue = async |it: Delivery| Err::<(), _>(Failure::retry(it.queue().to_owned()));
        assert_parked(&deliver(builder.handler(name_queue), Message::default()).await, 1, "file");
    }
}
