//! Finds out when the broker is able to serve.

use std::{convert::Infallible, path::Path, time::Duration};

use harness::Cluster;
use tokio::{task::JoinSet, time::sleep};

use crate::{
    client::{Client, Failure},
    journal::{Journal, Series, now},
    traffic::BUSY,
};

const PAUSE: Duration = Duration::from_millis(200);

/// Journals the time of each confirm that any node gives for each busy queue, until the result is
/// dropped.
pub fn start(cluster: &Cluster, folder: &Path) -> JoinSet<()> {
    let mut probes = JoinSet::new();
    for url in cluster.urls() {
        for queue in BUSY {
            let (url, journal) = (url.clone(), Series::probes(queue).open(folder, None));
            probes.spawn(async move {
                loop {
                    let _ = probe(&url, queue, &journal).await;
                    sleep(PAUSE).await;
                }
            });
        }
    }
    probes
}

/// Quorum queues elect their leaders apart, so only a send to the queue itself is evidence.
async fn probe(url: &str, queue: &str, journal: &Journal) -> Result<Infallible, Failure> {
    let client = Client::connect(url).await?;
    loop {
        if client.send(queue, b"probe").await? {
            journal.write(&now());
        }
        sleep(PAUSE).await;
    }
}
