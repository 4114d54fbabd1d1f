//! Sends to the quiet queues. It goes round the proxies, so that a message can arrive while the
//! whole fleet is cut off.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use harness::Cluster;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    client::{Client, Failure},
    journal::{Outcome, Series, now},
    traffic::{self, FIRST_QUIET, Fate, Label, QUIET},
};

/// Sends until it is dropped.
pub struct QuietSender {
    wake: Arc<Notify>,
    _task: JoinSet<()>,
}

impl QuietSender {
    pub fn start(cluster: &Cluster, folder: &Path, seed: u64) -> Self {
        let (wake, mut task) = (Arc::new(Notify::new()), JoinSet::new());
        task.spawn(keep_sending(cluster.urls(), folder.to_owned(), seed, Arc::clone(&wake)));
        Self { wake, _task: task }
    }

    /// Sends the next message of each queue at once.
    pub fn send_now(&self) {
        self.wake.notify_one();
    }
}

async fn keep_sending(urls: Vec<String>, folder: PathBuf, seed: u64, wake: Arc<Notify>) {
    let (mut rng, mut urls) = (fastrand::Rng::with_seed(seed), urls.iter().cycle());
    for first in (FIRST_QUIET..).step_by(QUIET.len()) {
        for number in (first..).take(QUIET.len()) {
            let label = Label { number, fate: Fate::Succeeds };
            while send(urls.next().expect("a node"), label, &folder).await.is_err() {
                sleep(Duration::from_millis(200)).await;
            }
        }
        let _ = timeout(Duration::from_millis(rng.u64(2_000..10_000)), wake.notified()).await;
    }
}

async fn send(url: &str, label: Label, folder: &Path) -> Result<(), Failure> {
    let (client, queue) = (Client::connect(url).await?, traffic::queue(label.number));
    let began = now();
    let taken = client.send(queue, &label.body()).await.unwrap_or(false);
    // A later message waits for this one, so a failure costs it no place and is not journalled.
    if !taken {
        return Err("not confirmed".into());
    }
    Series::sends(queue).open(folder, None).note(label, began, Outcome::Done);
    Ok(())
}
