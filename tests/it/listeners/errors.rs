//! Errors keep their meaning through `anyhow`, `thiserror` and boxes, in every form of listener.

use anyhow::Context;
use rabbit_listener::{
    AckHandle, AckMode, Delivery, Failure, FailureKind, MarkFailure, MessageListener, Next,
    QueueState, RetryPolicy, async_trait, blocking, classify, testing,
};

use super::*;
use crate::support::{ms, until_state};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
enum OrderError {
    #[error("no such product")]
    UnknownProduct,
    #[error("out of stock")]
    OutOfStock,
    #[error("the depot is closed")]
    Closed,
    #[error(transparent)]
    Body(#[from] rabbit_listener::Error),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

fn meaning(error: &OrderError) -> Option<FailureKind> {
    match error {
        OrderError::UnknownProduct => Some(FailureKind::Permanent),
        OrderError::Closed => Some(FailureKind::Unavailable),
        _ => None,
    }
}

/// Fails in the way that the body names.
fn work(delivery: &Delivery) -> anyhow::Result<()> {
    let decode = || delivery.to_json::<u32>().map(drop);
    match &*delivery.to_text()? {
        "bare" => decode()?,
        "context" => decode().context("reading the order")?,
        "transparent" => decode().map_err(OrderError::Body)?,
        "failure" => Err(Failure::permanent("too late"))?,
        "marked" => "x".parse::<u32>().map(drop).permanent().context("counting")?,
        "nested" => Err(OrderError::Other(Failure::permanent("too late").into()))?,
        "unknown" => Err(OrderError::UnknownProduct).context("shipping")?,
        "stock" => Err(OrderError::OutOfStock)?,
        "closed" => Err(OrderError::Closed)?,
        "overruled" => Err(Failure::retry(OrderError::UnknownProduct))?,
        _ => {}
    }
    Ok(())
}

const PERMANENT: [&str; 7] =
    ["bare", "context", "transparent", "failure", "marked", "nested", "unknown"];

struct Listener;

#[async_trait]
impl MessageListener for Listener {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        Ok(work(delivery)?)
    }
}

type Form = fn(ContainerBuilder) -> ContainerBuilder<HasListener>;

const FORMS: &[Form] = &[
    |to| to.handler(async |delivery: Delivery| work(&delivery)),
    |to| to.handler(async |delivery: Delivery| work(&delivery).map_err(BoxError::from)),
    |to| to.handler(blocking(|delivery: Delivery| work(&delivery))),
    |to| to.listener(Listener),
    |to| to.batch_handler(async |all: Vec<Delivery>| all.iter().map(work).collect::<Vec<_>>()),
    |to| {
        to.ack_mode(AckMode::Manual).handler(async |delivery: Delivery, handle: AckHandle| {
            tokio::spawn(async move { handle.fail(work(&delivery).unwrap_err()) });
        })
    },
    #[cfg(feature = "tower")]
    |to| {
        let service = ::tower::ServiceBuilder::new().timeout(harness::PATIENCE);
        to.listener(rabbit_listener::TowerListener(
            service.service_fn(async |delivery: Delivery| work(&delivery)),
        ))
    },
];

#[tokio::test]
async fn permanent_errors_skip_the_retries_in_every_form_of_listener() {
    let (rabbit, broker) = with_queue(0..0).await;
    // A message that was retried would not be parked before the test gives up.
    let retry = RetryPolicy::no_retries().in_process([2 * harness::PATIENCE]);
    for form in FORMS {
        rabbit.publish_many(QUEUE, PERMANENT).await;
        let builder = on_queue(&broker).retry(retry.clone()).middleware(classify(meaning));
        let container = form(builder).start().await.unwrap();
        eventually("all are parked", || async {
            rabbit.exists(PARKED).await && rabbit.ready(PARKED).await == PERMANENT.len() as u32
        })
        .await;
        container.stop().await;
        rabbit.purge(PARKED).await;
    }
}

#[tokio::test]
async fn an_unavailable_failure_waits_through_anyhow_and_stalls_the_queue() {
    let (rabbit, broker) = with_queue(0..1).await;
    let down = async || -> anyhow::Result<()> {
        let asked: anyhow::Result<()> = Err(Failure::unavailable("the bank is down").into());
        asked.context("charging")
    };
    let builder = on_queue(&broker).retry(RetryPolicy::no_retries());
    let container = builder.handler(down).start().await.unwrap();
    let health = until_state(&container, QueueState::Stalled).await;
    assert_eq!(health.last_error.unwrap().error, "charging: the bank is down");
    until_counts(&rabbit, 0, 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_rule_decides_only_the_variants_that_it_names_and_never_overrules_the_listener() {
    let run = |body| {
        let builder = testing::builder().middleware(classify(meaning)).listener(Listener);
        deliver(builder, Message::text(body))
    };
    assert_parked(&run("unknown").await, 1, "shipping: no such product");
    assert_parked(&run("stock").await, 4, "out of stock");
    assert_parked(&run("overruled").await, 4, "no such product");
    assert_eq!(run("closed").await.fate, Fate::Waiting);
}

#[tokio::test(start_paused = true)]
async fn a_rule_does_not_park_a_whole_batch_for_one_item() {
    let whole = async |all: Vec<Delivery>| all.iter().try_for_each(work);
    let builder = testing::builder().middleware(classify(meaning)).batch(3, ms(10));
    let container = TestContainer::new(builder.batch_handler(whole)).unwrap();
    let reports = container.deliver_all(["good", "unknown", "good"].map(Message::text)).await;
    let fates: Vec<_> = reports.iter().map(|report| (report.fate, report.attempts)).collect();
    assert_eq!(fates, [(Fate::Acked, 2), (Fate::Parked, 2), (Fate::Acked, 2)]);
}

#[tokio::test(start_paused = true)]
async fn middleware_can_downcast_an_error_that_came_through_anyhow() {
    let forgive = async |delivery: Delivery, next: Next| match next.run(&delivery).await {
        Err(failure) if failure.error().is::<OrderError>() => Ok(()),
        other => other,
    };
    let builder = testing::builder().middleware(forgive).listener(Listener);
    assert_eq!(deliver(builder, Message::text("stock")).await.fate, Fate::Acked);
}

#[test]
fn strings_are_still_errors() {
    fn fail(why: &str) -> Result<(), Failure> {
        match why {
            "literal" => Err("literal")?,
            "owned" => Err(why.to_owned())?,
            _ => Err(Failure::retry(why)),
        }
    }
    for why in ["literal", "owned", "borrowed"] {
        let failure = fail(why).unwrap_err();
        assert_eq!((failure.kind(), &*failure.to_string()), (FailureKind::Retry, why));
    }
}

#[tokio::test]
async fn an_error_prints_its_cause_once_alone_or_in_a_chain() {
    let error = Broker::connect(harness::refused_url()).await.unwrap_err();
    let cause = error.find::<std::io::Error>().expect("the socket's error").to_string();
    let (alone, chain) = (error.to_string(), anyhow::Error::new(error).context("starting"));
    for text in [alone, format!("{chain:#}"), format!("{chain:?}")] {
        assert_eq!(text.matches(&cause).count(), 1, "{text}");
    }
}
