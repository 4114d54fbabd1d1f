//! Finds out when the broker is able to serve, with plain lapin and no proxy in the way.

use std::{convert::Infallible, error::Error, path::Path, time::Duration};

use harness::{
    Cluster, PATIENCE,
    lapin::{BasicProperties, Confirmation, Connection, options::BasicPublishOptions},
};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    journal::{Journal, Outcome, Series, now},
    traffic::QUEUES,
};

const PAUSE: Duration = Duration::from_millis(200);

/// Journals each confirm that any node gives for each queue, until the result is dropped.
pub fn start(cluster: &Cluster, folder: &Path) -> JoinSet<()> {
    let mut probes = JoinSet::new();
    for url in cluster.urls() {
        for queue in QUEUES {
            let (url, journal) = (url.clone(), Series::probes(queue).open(folder));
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
async fn probe(url: &str, queue: &str, journal: &Journal) -> Result<Infallible, Box<dyn Error>> {
    let connection = timeout(PATIENCE, Connection::connect(url, Default::default())).await??;
    let channel = timeout(PATIENCE, connection.create_channel()).await??;
    timeout(PATIENCE, channel.confirm_select(Default::default())).await??;
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    loop {
        let began = now();
        let send = async {
            let properties = BasicProperties::default();
            channel
                .basic_publish("".into(), queue.into(), options, b"probe", properties)
                .await?
                .await
        };
        if let Confirmation::Ack(None) = timeout(PATIENCE, send).await?? {
            journal.note(0, began, Outcome::Done);
        }
        sleep(PAUSE).await;
    }
}
