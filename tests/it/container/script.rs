//! A listener that does what each body says, and the audits that these tests share.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt};
use harness::{
    Fields, PATIENCE, Proxy, Rabbit, eventually,
    lapin::{self, types::AMQPValue},
    within,
};
use rabbit_listener::{
    Broker, BrokerSettings, ContainerBuilder, Delivery, Event, Failure, HasListener,
    ListenerContainer, MessageListener, Queue, RetryPolicy, StopReport, Trouble, async_trait,
};
use tokio::{sync::Semaphore, time::sleep};

use crate::support::{Seen, builder, connect, ms};

/// Well below the limits of 25 and 30 s that a hang would run into.
pub(crate) const PROMPT: Duration = Duration::from_secs(15);
pub(crate) const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(crate) body: String,
    pub(crate) redelivered: bool,
    pub(crate) attempt: u32,
    pub(crate) at: Instant,
}

/// Obeys the first word of each body, and succeeds if it does not know the word.
#[derive(Clone)]
pub(crate) struct Script {
    pub(crate) calls: Seen<Call>,
    /// The bodies of the calls that succeeded.
    pub(crate) handled: Seen<String>,
    gate: Arc<Semaphore>,
    pace: Arc<Mutex<Option<Duration>>>,
}

#[async_trait]
impl MessageListener for Script {
    async fn on_message(&self, delivery: &Delivery) -> Result<(), Failure> {
        let body = delivery.to_text()?.into_owned();
        let (redelivered, attempt) = (delivery.redelivered(), delivery.attempt());
        self.calls.push(Call { body: body.clone(), redelivered, attempt, at: Instant::now() });
        let pace = *self.pace.lock().unwrap();
        if let Some(pace) = pace {
            sleep(pace).await;
        }
        let mut words = body.split(' ');
        match words.next().unwrap_or_default() {
            "hold" => self.gate.acquire().await.map_or((), |permit| permit.forget()),
            "linger" => delivery.cancelled().await,
            "slow" => sleep(ms(5)).await,
            "take" => sleep(ms(words.next().unwrap().parse().unwrap())).await,
            "fail" => return Err(Failure::retry("it failed")),
            "flaky" if attempt == 1 => return Err(Failure::retry("it failed once")),
            "permanent" => return Err(Failure::permanent("it is hopeless")),
            "reject" => return Err(Failure::reject("it is unwanted")),
            "requeue" if !self.gate.is_closed() => return Err(Failure::requeue("not now")),
            "unavailable" if !self.gate.is_closed() => {
                return Err(Failure::unavailable("the store is down"));
            }
            "panic" => panic!("it blew up"),
            _ => {}
        }
        self.handled.push(body);
        Ok(())
    }
}

impl Script {
    pub(crate) fn new() -> Self {
        Self {
            calls: Seen::new(),
            handled: Seen::new(),
            gate: Arc::new(Semaphore::new(0)),
            pace: Arc::default(),
        }
    }

    /// A container for this listener.
    pub(crate) fn on(
        &self,
        broker: &Broker,
        queue: impl Into<Queue>,
    ) -> ContainerBuilder<HasListener> {
        builder(broker).queue(queue).listener(self.clone())
    }

    /// Starts a container with the default settings.
    pub(crate) async fn start(
        &self,
        broker: &Broker,
        queue: impl Into<Queue>,
    ) -> ListenerContainer {
        self.on(broker, queue).start().await.unwrap()
    }

    /// From now on every call takes this much longer.
    pub(crate) fn set_pace(&self, pace: impl Into<Option<Duration>>) {
        *self.pace.lock().unwrap() = pace.into();
    }

    /// Ends the oldest `hold`.
    pub(crate) fn release_one(&self) {
        self.gate.add_permits(1);
    }

    /// From now on `hold`, `requeue` and `unavailable` succeed.
    pub(crate) fn release(&self) {
        self.gate.close();
    }

    pub(crate) fn called(&self) -> Vec<String> {
        self.calls.all().into_iter().map(|call| call.body).collect()
    }

    /// Sends a message to `queue`, and waits until it has been handled.
    pub(crate) async fn expect_flow(&self, rabbit: &Rabbit, queue: &str) {
        let body = format!("probe {}", self.calls.len());
        rabbit.publish(queue, &body).await;
        self.until_handled(&body).await;
    }

    pub(crate) async fn until_handled(&self, body: &str) {
        let what = format!("{body:?} is handled");
        eventually(&what, || async { self.handled.all().iter().any(|seen| seen == body) }).await;
    }
}

/// Like [`setup`](crate::support::setup), through a proxy.
pub(crate) async fn proxied() -> (Rabbit, Proxy, Broker) {
    proxied_with(|_| {}).await
}

pub(crate) async fn proxied_with(
    adjust: impl FnOnce(&mut BrokerSettings),
) -> (Rabbit, Proxy, Broker) {
    let rabbit = Rabbit::shared().await;
    let proxy = rabbit.proxy();
    let mut settings = BrokerSettings::from(proxy.url());
    adjust(&mut settings);
    let broker = connect(settings).await;
    (rabbit, proxy, broker)
}

/// Declares a queue and fills it.
pub(crate) async fn fill(
    rabbit: &Rabbit,
    broker: &Broker,
    queue: Queue,
    bodies: impl IntoIterator<Item: AsRef<[u8]>>,
) {
    broker.declare(queue.clone()).await.unwrap();
    rabbit.publish_many(queue.name(), bodies).await;
}

pub(crate) fn numbered(word: &str, numbers: Range<usize>) -> Vec<String> {
    numbers.map(|number| format!("{word} {number}")).collect()
}

/// One retry with no wait to speak of, and then parking.
pub(crate) fn one_retry() -> RetryPolicy {
    RetryPolicy::default().in_process([ms(1)])
}

pub(crate) async fn stop_promptly(container: &ListenerContainer) -> StopReport {
    within(PROMPT, container.stop()).await
}

/// Finished, returned and abandoned.
pub(crate) fn counts(report: StopReport) -> (u64, u64, u64) {
    (report.finished, report.returned, report.abandoned)
}

/// How many messages a queue has once its consumers are gone.
pub(crate) async fn left(rabbit: &Rabbit, queue: &str) -> u32 {
    until_consumers(rabbit, queue, 0).await;
    rabbit.ready(queue).await
}

/// Stops the container, and counts what it has left in its first queue.
pub(crate) async fn left_by(rabbit: &Rabbit, container: &ListenerContainer) -> u32 {
    stop_promptly(container).await;
    left(rabbit, &container.health().queues[0].queue).await
}

pub(crate) async fn until_ready(rabbit: &Rabbit, queue: &str, count: u32) {
    let what = format!("{queue} has {count} messages");
    eventually(&what, || async { rabbit.ready(queue).await == count }).await;
}

pub(crate) async fn until_consumers(rabbit: &Rabbit, queue: &str, count: u32) {
    let what = format!("{queue} has {count} consumers");
    eventually(&what, || async { rabbit.consumers(queue).await == count }).await;
}

pub(crate) async fn until_sent(proxy: &Proxy, method: &str, count: usize) {
    let what = format!("{count} of {method} are sent");
    eventually(&what, || async { proxy.sent(method).len() >= count }).await;
}

/// The arguments of each frame of one method that the library has sent.
pub(crate) fn sent(proxy: &Proxy, method: &str) -> Vec<Fields> {
    proxy.sent(method).into_iter().map(|frame| frame.fields).collect()
}

/// Skips to the first event that `pick` takes.
pub(crate) async fn next_event<T>(
    events: &mut (impl Stream<Item = Event> + Unpin),
    pick: impl Fn(Event) -> Option<T>,
) -> T {
    let mut picked = events.filter_map(|event| std::future::ready(pick(event)));
    within(PATIENCE, picked.next()).await.expect("the stream goes on")
}

/// Waits until a worker has lost its subscription and has got another, and returns the cause.
pub(crate) async fn until_recovered(
    events: &mut (impl Stream<Item = Event> + Unpin),
) -> rabbit_listener::Error {
    let cause = next_event(events, |event| match event {
        Event::ConsumerFailed { error, .. } => Some(error),
        _ => None,
    })
    .await;
    next_event(events, |event| matches!(event, Event::ConsumerRecovered { .. }).then_some(()))
        .await;
    cause
}

pub(crate) fn header(message: &lapin::message::Delivery, name: &str) -> Option<AMQPValue> {
    message.properties.headers().as_ref()?.inner().get(name).cloned()
}

pub(crate) fn text_header(message: &lapin::message::Delivery, name: &str) -> String {
    match header(message, name) {
        Some(AMQPValue::LongString(text)) => String::from_utf8(text.as_bytes().to_vec()).unwrap(),
        other => panic!("header {name} is {other:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_mentions(text: impl std::fmt::Display, part: &str) {
    assert!(text.to_string().contains(part), "{part:?} is not in: {text}");
}

/// Waits until the last error of the container's first queue mentions `cause`.
pub(crate) async fn until_trouble(container: &ListenerContainer, cause: &str) -> Trouble {
    let trouble = || container.health().queues.remove(0).last_error;
    eventually(&format!("the last error mentions {cause:?}"), || async {
        trouble().is_some_and(|trouble| trouble.error.contains(cause))
    })
    .await;
    trouble().unwrap()
}
