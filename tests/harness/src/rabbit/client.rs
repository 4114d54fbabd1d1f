//! The harness's own AMQP connection, which outlasts broker restarts.

use std::time::Duration;

use lapin::{Channel, Connection, ConnectionProperties};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};

use crate::{PATIENCE, background::runtime};

/// Marks the harness's connections, so that listings can leave them out.
pub(crate) const CONNECTION_NAME: &str = "test harness";

#[derive(Debug)]
pub(super) struct Client {
    urls: Vec<String>,
    connection: Mutex<Option<Connection>>,
}

impl Client {
    pub(super) fn new(urls: Vec<String>) -> Self {
        Self { urls, connection: Mutex::new(None) }
    }

    /// A channel for one operation. Opening it proves that the connection lives, and an error on
    /// it harms no other operation.
    pub(super) async fn channel(&self) -> Channel {
        let mut connection = self.connection.lock().await;
        let deadline = Instant::now() + PATIENCE;
        let mut urls = self.urls.iter().cycle();
        loop {
            if let Some(open) = &*connection
                && let Ok(Ok(channel)) = timeout(PATIENCE, open.create_channel()).await
            {
                return channel;
            }
            let url = urls.next().expect("at least one URL");
            let attempt = connect(url.clone()).await;
            assert!(
                Instant::now() < deadline,
                "the harness cannot open a channel on {url}: {:?}",
                attempt.err()
            );
            *connection = attempt.ok();
            if connection.is_none() {
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn connect(url: String) -> Result<Connection, String> {
    // lapin stays on the runtime that it connects from.
    let task = runtime().spawn(async move {
        let properties =
            ConnectionProperties::default().with_connection_name(CONNECTION_NAME.into());
        match timeout(PATIENCE, Connection::connect(&url, properties)).await {
            Ok(outcome) => outcome.map_err(|error| error.to_string()),
            Err(_) => Err("the handshake timed out".to_owned()),
        }
    });
    task.await.expect("connecting does not panic")
}

/// Awaits a broker call, and panics with `what` if it fails or hangs.
pub(super) async fn expect<T>(what: &str, call: impl Future<Output = lapin::Result<T>>) -> T {
    match timeout(PATIENCE, call).await {
        Ok(Ok(value)) => value,
        Ok(Err(error)) => panic!("the harness cannot {what}: {error}"),
        Err(_) => panic!("the harness cannot {what}: no answer within {PATIENCE:?}"),
    }
}
