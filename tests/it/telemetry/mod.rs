//! Events, spans, metrics and logs.

mod events;
mod lines;
mod logs;
mod meters;
pub(crate) mod process;
#[cfg(unix)]
mod service;
mod spans;
#[cfg(feature = "opentelemetry")]
mod traces;

use futures::StreamExt;
use harness::{PATIENCE, within};
use rabbit_listener::{Broker, Destination, Event, Message};

async fn send(broker: &Broker, message: Message) -> String {
    broker.publisher().send(Destination::queue("q"), message).await.unwrap()
}

/// Resolves once `count` more messages have been parked, counting from this call.
fn parked(broker: &Broker, count: usize) -> impl Future<Output = usize> + use<> {
    let parked = |event: &Event| std::future::ready(matches!(event, Event::Parked { .. }));
    within(PATIENCE, broker.events().filter(parked).take(count).count())
}

/// The value of one series in Prometheus's text format.
fn sample(exposition: &str, series: &str) -> Option<f64> {
    let series = format!("rabbit_listener_{series} ");
    exposition.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok())
}
