//! One replica of a service on `q`, which obeys the first line of each body.
//!
//! | line | the call |
//! |---|---|
//! | `abort` | kills the process |
//! | `abort on retry` | fails at its first attempt, and kills the process at the next |
//! | `abort on second call` | fails the first time in a process, and kills it the next |
//! | `abort in key` | never comes, if the key function kills the process first |
//! | `hold …` | waits until a line has come on the process's input |
//! | `take <ms> …` | sleeps |
//!
//! It prints `begin <line>` and `end <line>` round each call, `health <state> <last error>` at each
//! change, and its warnings.
//!
//! `SETTINGS` holds its container's settings as TOML. `SHAPE` may be `keyed`, which orders by the
//! last word of the line, `batch`, `rejecting`, or `neighbour`, which adds a container on that queue.

use std::{
    env, io,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use rabbit_listener::{
    Broker, BrokerSettings, Delivery, Exhausted, Failure, ListenerContainer, RetryPolicy,
};
use tokio::{sync::Semaphore, time::sleep};

static CALLED: AtomicBool = AtomicBool::new(false);
static GATE: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(0));

fn first_line(delivery: &Delivery) -> String {
    let line = delivery.body().split(|&byte| byte == b'\n').next().unwrap_or_default();
    String::from_utf8_lossy(line).into_owned()
}

async fn handle(delivery: Delivery) -> Result<(), Failure> {
    let line = first_line(&delivery);
    println!("begin {line}");
    let mut words = line.split(' ');
    match words.next().unwrap_or_default() {
        "abort" if line == "abort on retry" && delivery.attempt() == 1 => {
            return Err(Failure::retry("not yet"));
        }
        "abort" if line == "abort on second call" && !CALLED.swap(true, Relaxed) => {
            return Err(Failure::retry("not yet"));
        }
        "abort" => std::process::abort(),
        "hold" => _ = GATE.acquire().await,
        "take" => sleep(Duration::from_millis(words.next().unwrap().parse().unwrap())).await,
        _ => {}
    }
    println!("end {line}");
    Ok(())
}

fn key(delivery: &Delivery) -> Option<String> {
    let line = first_line(delivery);
    if line == "abort in key" {
        println!("begin {line}");
        std::process::abort();
    }
    line.rsplit(' ').next().map(str::to_owned)
}

async fn handle_batch(deliveries: Vec<Delivery>) -> Result<(), Failure> {
    for delivery in deliveries {
        handle(delivery).await?;
    }
    Ok(())
}

async fn print_health(container: &ListenerContainer) {
    let mut printed = String::new();
    loop {
        let queue = container.health().queues.remove(0);
        let error = queue.last_error.map(|trouble| trouble.error).unwrap_or_default();
        let line = format!("health {:?} {error}", queue.state);
        if line != printed {
            println!("{line}");
            printed = line;
        }
        sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_ansi(false).with_max_level(tracing::Level::WARN).init();
    let mut settings = BrokerSettings::from(env::var("AMQP_URL")?);
    settings.connect_timeout = harness::PATIENCE;
    let broker = Broker::connect(settings).await?;
    let builder = || ListenerContainer::builder(&broker);

    let shape = env::var("SHAPE")?;
    let _neighbour = match shape.as_str() {
        "neighbour" => Some(builder().queue("neighbour").handler(handle).start().await?),
        _ => None,
    };
    let builder = builder().settings(toml::from_str(&env::var("SETTINGS")?)?).queue("q");
    let builder = match shape.as_str() {
        "keyed" => builder.order_by(key).handler(handle),
        "batch" => builder.batch_handler(handle_batch),
        "rejecting" => {
            builder.retry(RetryPolicy::default().then(Exhausted::Reject)).handler(handle)
        }
        _ => builder.handler(handle),
    };
    let container = builder.start().await?;

    // The end of its input means that its test is gone.
    let input = tokio::task::spawn_blocking(|| io::stdin().lines().for_each(|_| GATE.close()));
    tokio::select! {
        report = container.run_until(input) => { report?; }
        () = print_health(&container) => {}
    }
    Ok(())
}
