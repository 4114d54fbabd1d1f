//! Delayed retries, crashes, slow listeners, outages, and getting parked messages back.

mod breaker;
#[cfg(feature = "cli")]
pub(crate) mod command;
mod correcting;
mod crashes;
mod delays;
mod formats;
mod inherited_counts;
mod limits;
mod listing;
mod outages;
#[cfg(all(feature = "cli", any(feature = "postgres", feature = "sqlite")))]
mod outbox_command;
mod replay;
mod resting;
mod slow;
mod throttling;

use std::ops::Range;

use futures::TryStreamExt;
use harness::{Child, Rabbit, eventually, json, lapin::BasicProperties, table};
use rabbit_listener::{
    Broker, CircuitBreaker, Delivery, Failure, ListenerContainer, RetryPolicy, State,
    parked::{Parked, ParkedMessage},
};

use crate::support::{Seen, builder, example};

fn numbers(range: Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

fn text(delivery: &Delivery) -> String {
    delivery.to_text().unwrap().into_owned()
}

async fn note(State(seen): State<Seen<String>>, delivery: Delivery) {
    seen.push(text(&delivery));
}

async fn fail(State(seen): State<Seen<Delivery>>, delivery: Delivery) -> Result<(), Failure> {
    seen.push(delivery);
    Err(Failure::retry("out of stock"))
}

/// A container on `orders` whose every call fails, and which does not take that for an outage.
async fn failing(broker: &Broker, policy: RetryPolicy) -> (ListenerContainer, Seen<Delivery>) {
    let seen = Seen::new();
    let container = builder(broker).queue("orders").retry(policy).state(seen.clone());
    let container = container.circuit_breaker(CircuitBreaker::off()).handler(fail);
    (container.start().await.unwrap(), seen)
}

/// A process that consumes `orders`, with more settings in TOML.
fn worker(rabbit: &Rabbit, settings: &str) -> Child {
    Child::spawn(
        example("fragile-worker")
            .env("AMQP_URL", rabbit.url())
            .env("SETTINGS", format!("queues = ['orders']\n{settings}")),
    )
}

pub(crate) async fn until_ready(rabbit: &Rabbit, queue: &str, messages: usize) {
    let what = format!("{messages} messages wait in {queue}");
    eventually(&what, || async { rabbit.ready(queue).await as usize == messages }).await;
}

/// Declares `orders` and `orders.dlq`, and parks messages whose id and body are their number. The
/// error of each is `even` or `odd`.
async fn park(rabbit: &Rabbit, count: usize) {
    rabbit.declare_quorum("orders").await;
    rabbit.declare_quorum("orders.dlq").await;
    fill(rabbit, count).await;
}

/// Declares `orders.dlq` as release 0.1.0 does. Only such a quorum queue is read in wide pages on
/// every broker.
async fn declare_our_parking_queue(rabbit: &Rabbit) {
    let arguments = json!({ "x-queue-type": "quorum", "x-delivery-limit": 2_147_483_647 });
    rabbit.declare("orders.dlq", arguments).await;
}

async fn fill(rabbit: &Rabbit, count: usize) {
    let parked = (0..count).map(|number| {
        let error = if number % 2 == 0 { "even" } else { "odd" };
        let headers =
            json!({ "x-failed-queue": "orders", "x-exception-message": error, "retry-count": 4 });
        let properties = BasicProperties::default().with_message_id(number.to_string().into());
        (number.to_string(), properties.with_headers(table(headers)))
    });
    rabbit.publish_many_with("", "orders.dlq", parked).await;
}

async fn listed(parked: &Parked) -> Vec<ParkedMessage> {
    parked.list().try_collect().await.unwrap()
}

async fn bodies(parked: &Parked) -> Vec<String> {
    let body = |parked: &ParkedMessage| parked.message().to_text().unwrap().into_owned();
    listed(parked).await.iter().map(body).collect()
}

/// The distinct numbers among `bodies`, in order.
fn distinct(bodies: impl IntoIterator<Item = String>) -> Vec<String> {
    let numbers: std::collections::BTreeSet<usize> =
        bodies.into_iter().map(|body| body.parse().unwrap()).collect();
    numbers.iter().map(usize::to_string).collect()
}
