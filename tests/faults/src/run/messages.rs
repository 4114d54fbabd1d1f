//! Faults that come as messages: large bodies and killers.

use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;

use super::Run;
use crate::{
    fleet::SURVIVOR,
    programs::{Instruction, Notice},
    record::Record,
    traffic::{self, BUSY, Fate, KEYS, ORDERED, SERIAL},
    wait::until,
};

/// Together they are well over what a replica may hold.
const LARGE_BODIES: usize = 36;
/// A killer that has neither killed nor been parked for this long is lost or stuck.
const KILLER_GONE: Duration = Duration::from_secs(15);

impl Run<'_> {
    /// They go to a single active consumer, so that one replica meets them all.
    pub(super) async fn send_large_bodies(&self, rng: &mut Rng) -> Result<(), String> {
        let handled = || self.fleet.times_heard(Notice::HandledLargeBody).iter().sum::<usize>();
        let (before, queue) = (handled(), if rng.bool() { ORDERED } else { SERIAL });
        self.send(queue, Fate::IsLarge, LARGE_BODIES, rng);
        until("large bodies are not handled", async || handled() >= before + LARGE_BODIES).await
    }

    /// Sends one to each busy queue in turn, while a pause keeps the survivor out of their way.
    pub(super) async fn send_killers(&mut self, rng: &mut Rng) -> Result<(), String> {
        let mut queues = BUSY;
        rng.shuffle(&mut queues);
        let paused = self.pause(SURVIVOR);
        let outcome = async {
            for queue in queues {
                self.fleet.settle().await?;
                self.send_killer(queue, rng).await?;
            }
            Ok(())
        };
        let outcome = outcome.await;
        self.resume(SURVIVOR, paused);
        outcome
    }

    async fn send_killer(&mut self, queue: &str, rng: &mut Rng) -> Result<(), String> {
        let parked = |record: &Record| {
            record.parked.iter().filter(|label| label.fate == Fate::Kills).count()
        };
        let before = parked(&self.record);
        self.send(queue, Fate::Kills, 1, rng);
        let (mut started, mut last_crash) = (self.fleet.started(), Instant::now());
        until(&format!("the killer in {queue} still kills"), async || {
            if self.fleet.started() > started {
                (started, last_crash) = (self.fleet.started(), Instant::now());
            }
            self.collect_parked().await;
            parked(&self.record) > before || last_crash.elapsed() > KILLER_GONE
        })
        .await?;
        // The run goes on, since the other faults can still tell something.
        if parked(&self.record) == before {
            let incident = format!("the killer in {queue} was idle for {KILLER_GONE:?}, unparked");
            self.record.incidents.push(incident);
        }
        Ok(())
    }

    fn send(&self, queue: &str, fate: Fate, count: usize, rng: &mut Rng) {
        let keys: Vec<_> = (0..KEYS).filter(|&key| traffic::queue(key) == queue).collect();
        let key = rng.choice(keys).expect("a busy queue");
        self.fleet.tell(self.fleet.publisher(), Instruction::Send { key, fate, count });
    }
}
