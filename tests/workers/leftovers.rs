//! Uses the library, ends that use at SIGTERM, and prints the tasks, threads and sockets that
//! remain.
//!
//! Its argument is the ending: `stop` the container, `close` the broker handle or `drop` them both.
//! It waits for nothing without a limit, so it cannot outlive its test for long.

use std::{error::Error, fmt, fs, pin::pin, time::Duration};

use futures::{FutureExt, StreamExt};
use rabbit_listener::{
    Broker, Destination, Event, Failure, ListenerContainer, Message, Queue, shutdown_signal,
};
use tokio::{
    runtime,
    time::{Instant, sleep, timeout},
};

const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq)]
struct Usage([usize; 3]);

impl Usage {
    const NONE: Self = Self([0; 3]);

    fn now() -> Self {
        let list = |folder| fs::read_dir(folder).expect("a /proc file system").flatten();
        let sockets = list("/proc/self/fd")
            .filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
            .filter(|target| target.to_string_lossy().starts_with("socket:"));
        let tasks = runtime::Handle::current().metrics().num_alive_tasks();
        Self([tasks, list("/proc/self/task").count(), sockets.count()])
    }

    fn added_since(before: Self) -> Self {
        let now = Self::now();
        Self([0, 1, 2].map(|kind| now.0[kind].saturating_sub(before.0[kind])))
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self([tasks, threads, sockets]) = self;
        write!(f, "{tasks} tasks, {threads} threads, {sockets} sockets")
    }
}

async fn listener(body: String) -> Result<(), Failure> {
    if body == "hang" { std::future::pending().await } else { Err(Failure::permanent(body)) }
}

async fn run(ending: &str) -> Result<(), Box<dyn Error>> {
    let mut signal = pin!(shutdown_signal());
    signal.as_mut().now_or_never();
    let before = Usage::now();

    let mut settings = rabbit_listener::BrokerSettings::from(std::env::var("AMQP_URL")?);
    settings.connect_timeout = PATIENCE;
    let broker = Broker::connect(settings).await?;
    let mut events = broker.events();
    let container = ListenerContainer::builder(&broker)
        .queue(Queue::classic("q"))
        .in_flight(2)
        .stop_timeout(Duration::from_millis(200))
        .handler(listener)
        .start()
        .await?;
    println!("started");
    while !matches!(events.next().await, Some(Event::ConsumerRecovered { .. })) {}
    // The broker handle outlives a stop, so that ending opens none of the handle's own connections.
    if ending != "stop" {
        for body in ["hang", "fail"] {
            broker.publisher().send(Destination::queue("q"), Message::text(body)).await?;
        }
        while !matches!(events.next().await, Some(Event::Parked { .. })) {}
    }
    println!("busy: {}", Usage::added_since(before));

    signal.await;
    match ending {
        "stop" => _ = container.stop().await,
        "close" => broker.close().await,
        _ => drop((container, broker)),
    }
    let deadline = Instant::now() + PATIENCE;
    while Usage::added_since(before) != Usage::NONE && Instant::now() < deadline {
        sleep(Duration::from_millis(20)).await;
    }
    println!("left: {}", Usage::added_since(before));
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let ending = std::env::args().nth(1).ok_or("name an ending")?;
    // tokio keeps idle blocking threads for a while, and they are not the library's.
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(Duration::from_millis(10))
        .build()?;
    runtime.block_on(async { timeout(3 * PATIENCE, run(&ending)).await })?
}
