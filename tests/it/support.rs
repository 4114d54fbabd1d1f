//! What most tests need.

use std::{
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use harness::{Rabbit, eventually};
use rabbit_listener::{Broker, ContainerBuilder, ListenerContainer, QueueHealth, QueueState};

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A fresh virtual host on the shared broker, and a connection to it.
pub(crate) async fn setup() -> (Rabbit, Broker) {
    let rabbit = Rabbit::shared().await;
    let broker = connect(rabbit.url()).await;
    (rabbit, broker)
}

/// Connects with a limit that a busy test machine can meet.
pub(crate) async fn connect(url: impl Into<rabbit_listener::BrokerSettings>) -> Broker {
    let mut settings = url.into();
    settings.connect_timeout = harness::PATIENCE;
    Broker::connect(settings).await.unwrap()
}

pub(crate) fn builder(broker: &Broker) -> ContainerBuilder {
    ListenerContainer::builder(broker)
}

/// Waits until the container's first queue is in `state`.
pub(crate) async fn until_state(container: &ListenerContainer, state: QueueState) -> QueueHealth {
    eventually(&format!("the queue is {state:?}"), || async {
        container.health().queues[0].state == state
    })
    .await;
    container.health().queues.remove(0)
}

/// What listeners have seen, in order.
#[derive(Clone, Debug)]
pub(crate) struct Seen<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Seen<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn push(&self, item: T) {
        self.0.lock().unwrap().push(item);
    }

    pub(crate) fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    /// Waits for at least `count` items, and returns all there are.
    pub(crate) async fn at_least(&self, count: usize) -> Vec<T> {
        eventually(&format!("{count} items have been seen"), || async { self.len() >= count })
            .await;
        self.all()
    }
}

/// A handler for a container whose state is a [`Seen`].
pub(crate) async fn record<T: Clone>(
    rabbit_listener::State(seen): rabbit_listener::State<Seen<T>>,
    item: T,
) {
    seen.push(item);
}

/// A program from `examples/`, which `cargo test` builds.
pub(crate) fn example(name: &str) -> Command {
    let profile: PathBuf = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().into();
    let program =
        profile.join("examples").join(name).with_extension(std::env::consts::EXE_EXTENSION);
    assert!(
        program.exists(),
        "{} is not built; run `cargo test` without `--test`",
        program.display()
    );
    Command::new(program)
}
