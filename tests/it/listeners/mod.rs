//! The forms of a listener, and how many of its calls run at once.

mod ack_modes;
mod batches;
mod blocking;
mod compile_errors;
mod concurrency;
mod errors;
mod examples;
mod extractors;
mod groups;
mod keys;
mod middleware;
mod replies;
mod routing;
mod running;
mod scaling;
mod settings;
mod single_active;
mod test_container;
#[cfg(feature = "tower")]
mod tower;
mod typed;

use std::ops::Range;

use harness::{Rabbit, eventually};
use rabbit_listener::{
    Broker, ContainerBuilder, ErrorKind, HasListener, Json, ListenerContainer, Message, State,
    testing::{Fate, Report, TestContainer},
};
use tokio_util::sync::CancellationToken;

use crate::support::{Seen, builder, setup};

/// The queue that [`with_queue`] declares.
const QUEUE: &str = "jobs";
const PARKED: &str = "jobs.dlq";

/// A broker with a classic queue that holds `numbers`.
async fn with_queue(numbers: Range<u32>) -> (Rabbit, Broker) {
    let (rabbit, broker) = setup().await;
    rabbit.declare_classic(QUEUE).await;
    publish(&rabbit, numbers).await;
    (rabbit, broker)
}

async fn publish(rabbit: &Rabbit, numbers: Range<u32>) {
    rabbit.publish_many(QUEUE, numbers.map(|number| number.to_string())).await;
}

fn on_queue(broker: &Broker) -> ContainerBuilder {
    builder(broker).queue(QUEUE)
}

fn numbered(numbers: Range<u32>) -> impl Iterator<Item = Message> {
    numbers.map(|number| Message::text(number.to_string()))
}

fn all(numbers: Range<u32>) -> Vec<u32> {
    numbers.collect()
}

fn sorted(mut numbers: Vec<u32>) -> Vec<u32> {
    numbers.sort_unstable();
    numbers
}

/// Holds calls until the test lets them go on.
#[derive(Clone, Default)]
struct Gate(CancellationToken);

impl Gate {
    fn open(&self) {
        self.0.cancel();
    }

    async fn pass(&self) {
        self.0.cancelled().await;
    }
}

/// The state of [`Probe::handle`], which notes each call and holds some of them at a gate.
#[derive(Clone)]
struct Probe {
    begun: Seen<u32>,
    done: Seen<u32>,
    held: Range<u32>,
    gate: Gate,
}

impl Probe {
    fn new() -> Self {
        Self::holding(0..0)
    }

    fn holding(held: Range<u32>) -> Self {
        Self { begun: Seen::new(), done: Seen::new(), held, gate: Gate::default() }
    }

    async fn handle(State(probe): State<Self>, Json(number): Json<u32>) {
        probe.begun.push(number);
        if probe.held.contains(&number) {
            probe.gate.pass().await;
        }
        probe.done.push(number);
    }

    fn attach(&self, builder: ContainerBuilder) -> ContainerBuilder<HasListener> {
        builder.state(self.clone()).handler(Self::handle)
    }

    async fn start(&self, builder: ContainerBuilder) -> ListenerContainer {
        self.attach(builder).start().await.unwrap()
    }
}

/// Waits until the broker has that many messages in [`QUEUE`], and that many deliveries out.
async fn until_counts(rabbit: &Rabbit, ready: u32, unacked: u64) {
    eventually(&format!("{ready} messages are ready and {unacked} unacked"), || async {
        rabbit.ready(QUEUE).await == ready && rabbit.unacked().await == unacked
    })
    .await;
}

async fn until_consumers(rabbit: &Rabbit, count: u32) {
    eventually(&format!("{count} consumers"), || async { rabbit.consumers(QUEUE).await == count })
        .await;
}

/// Runs one message through a listener, with no broker.
async fn deliver(builder: ContainerBuilder<HasListener>, message: Message) -> Report {
    TestContainer::new(builder).unwrap().deliver(message).await
}

/// A message that can be replied to.
fn asking(message: Message) -> Message {
    message.with_reply_to(rabbit_listener::Destination::queue("answers"))
}

#[track_caller]
fn reply_text(report: Report) -> String {
    let reply = report.reply.unwrap_or_else(|| panic!("no reply: {:?}", report.error));
    reply.to_text().unwrap().into_owned()
}

#[track_caller]
fn assert_parked(report: &Report, attempts: u32, error: &str) {
    assert_eq!((report.fate, report.attempts), (Fate::Parked, attempts), "{report:?}");
    assert!(report.error.as_ref().unwrap().contains(error), "no {error:?} in {report:?}");
}

#[track_caller]
fn assert_refused(builder: ContainerBuilder<HasListener>, names: &[&str]) {
    let error = TestContainer::new(builder).expect_err("the settings were accepted");
    assert_eq!(error.kind(), ErrorKind::InvalidSettings, "{error}");
    assert!(names.iter().all(|name| error.to_string().contains(name)), "{names:?}: {error}");
}
